package stream

import (
	"context"
	"time"

	"github.com/tideline-cdc/tideline/internal/wait"
)

// An empty window costs the emulator more the more it stores, so idle partitions look less often.
const (
	busyWindow = 100 * time.Millisecond
	idleWindow = 400 * time.Millisecond
)

// MergeLag is the [Emulator.Lag] of a partition in a merge. A window can close past the
// end of a partition whose children the emulator is just then creating, and a frontier
// must not pass their start.
const MergeLag = 300 * time.Millisecond

// An Emulator has a follower read Google's emulator (1.5.28) in windows that are already
// past. A live query would lose a record that is committed on the edge of one of its 100 ms scans.
type Emulator struct {
	// Now reads the emulator's clock, which runs ahead of the host's.
	Now func(context.Context) (time.Time, error)
	// Lag is how far the windows stay behind that.
	Lag time.Duration

	// quiet counts the windows since the last data record.
	quiet    int
	previous time.Time
	// fromStart is true from a refused window until one succeeds. The one before may have
	// closed past the partition's end, and only a query from its start finds its children.
	fromStart bool
}

func (e *Emulator) window(ctx context.Context, q Query, partitionStart time.Time) (Query, error) {
	due := e.previous.Add(wait.Backoff(e.quiet, busyWindow, idleWindow))
	if err := wait.Sleep(ctx, time.Until(due)); err != nil {
		return q, err
	}
	e.previous = time.Now()
	e.quiet++
	if e.fromStart {
		q.Start = partitionStart
	}
	now, err := e.Now(ctx)
	q.End = now.Add(-e.Lag)
	if q.End.Before(q.Start) {
		q.End = q.Start
	}
	return q, err
}
