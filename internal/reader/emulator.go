package reader

import (
	"context"
	"time"

	"github.com/tideline-cdc/tideline/internal/changestream"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// This file is all that reading does for the sake of Google's emulator (1.5.28).

// IsEmulator recognises the emulator by its resume token, which never varies.
func IsEmulator(resumeToken string) bool {
	return resumeToken == "dummy_resume_token_for_change_streams_on_emulator"
}

// startedBefore is the emulator's wider gate. It sends all data to one live
// partition, and moves that role between unrelated lineages; all its partitions
// end together, so waiting for every earlier one restores the order.
func startedBefore(t time.Time) func(metadata.PartitionStatus) bool {
	return func(p metadata.PartitionStatus) bool { return p.StartTimestamp.Before(t) }
}

// An empty window costs the emulator more the more it stores, so idle
// partitions look less often.
const (
	busyWindow = 100 * time.Millisecond
	idleWindow = 400 * time.Millisecond
)

// An emulator reads in windows that are already past. A live query would lose
// a record that is committed on the edge of one of its 100 ms scans.
type emulator struct {
	source *source.Database
	// quiet counts the windows since the last data record.
	quiet    int
	previous time.Time
	// fromStart is true from a refused window until one succeeds.
	fromStart bool
}

func (e *emulator) window(ctx context.Context, q *changestream.Query, partitionStart time.Time) error {
	if err := wait.Sleep(ctx, time.Until(e.previous.Add(wait.Backoff(e.quiet, busyWindow, idleWindow)))); err != nil {
		return err
	}
	e.previous = time.Now()
	e.quiet++
	if e.fromStart {
		q.Start = partitionStart
	}
	var err error
	q.End, err = e.source.Now(ctx) // its clock runs ahead of the host's
	return err
}

// closeWindow returns the heartbeat that a window's clean close stands for.
// Unlike the service, the emulator never closes a query early.
func (e *emulator) closeWindow(q changestream.Query) changestream.Record {
	e.fromStart = false
	return changestream.Record{Kind: changestream.Heartbeat, Time: q.End}
}

func (e *emulator) sawData() {
	if e != nil {
		e.quiet = 0
	}
}

// stepBack reports whether OUT_OF_RANGE is worth one more query, from the
// partition's start. A window can close past the end of a partition whose
// children the emulator was just then creating.
func (e *emulator) stepBack() bool {
	if e == nil || e.fromStart {
		return false
	}
	e.fromStart = true
	return true
}
