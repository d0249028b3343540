package partition

import (
	"context"
	"time"

	"github.com/tideline-cdc/tideline/internal/changestream"
	"github.com/tideline-cdc/tideline/internal/gate"
	"github.com/tideline-cdc/tideline/internal/session"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// This file is all that reading does for the sake of Google's emulator (1.5.28).

// emulatorGate is the emulator's wider gate. It sends all data to one live
// partition, and moves that role between unrelated lineages, so a partition waits
// until every other has reached its start. They need not have finished: a newer
// emulator has one that never does.
func emulatorGate(start time.Time) gate.Gate {
	return gate.Gate{At: start, On: []string{gate.Everyone}, Until: gate.Finished}
}

// An empty window costs the emulator more the more it stores, so idle
// partitions look less often.
const (
	busyWindow = 100 * time.Millisecond
	idleWindow = 400 * time.Millisecond
	// A window can close past the end of a partition whose children the emulator
	// is just then creating. A frontier must not pass their start, so it stays behind.
	frontierLag = 300 * time.Millisecond
)

// An emulator reads in windows that are already past. A live query would lose
// a record that is committed on the edge of one of its 100 ms scans.
type emulator struct {
	source session.Source
	lag    time.Duration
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
	now, err := e.source.Now(ctx) // its clock runs ahead of the host's
	if q.End = now.Add(-e.lag); q.End.Before(q.Start) {
		q.End = q.Start
	}
	return err
}

// closeWindow reports whether a clean close stands for a heartbeat at the query's
// end. Unlike the service, the emulator never closes a query early.
func (e *emulator) closeWindow() bool {
	if e != nil {
		e.fromStart = false
	}
	return e != nil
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
