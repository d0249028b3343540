// Package reader reads one partition under one lease, and hands its changes
// over in order.
package reader

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/changestream"
	"github.com/tideline-cdc/tideline/internal/delivery"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/telemetry"
)

// DrainTimeout is how long a reader that is told to stop goes on writing what
// it has read. Anything left is read again, and may then repeat.
const DrainTimeout = 10 * time.Second

// segmentQueue lets decoding run a little ahead of sequencing. The buffer, not
// this, bounds memory.
const segmentQueue = 64

// A Pipeline is what a worker's readers share of one pipeline.
type Pipeline struct {
	*metadata.Pipeline
	Store   *metadata.Store
	Stream  *changestream.Client
	Source  *source.Database
	Hub     *delivery.Hub
	Metrics telemetry.Pipeline
	// Copying bounds the snapshot chunks that are read at once.
	Copying *semaphore.Weighted
}

// A Host is the reader's view of the workflow and the worker that run it.
type Host interface {
	// Admit has a workflow started for each key.
	Admit(ctx context.Context, keys []protocol.Key) error
	// WakeDetector says that there are new partitions.
	WakeDetector(ctx context.Context)
	// Yield is closed when the reader should make way, for another partition or
	// for its workflow to continue as new.
	Yield() <-chan struct{}
}

// An interruption ends a lease before its partition ends, and is no failure of
// the activity.
type interruption struct {
	outcome protocol.Outcome
	metadata.Problem
}

func (i *interruption) Error() string { return i.Hint }

func waiting(format string, args ...any) error {
	return &interruption{protocol.Waiting, metadata.Problem{Hint: fmt.Sprintf(format, args...)}}
}

// blocked reports something that only an operator can fix. Spanner's errors of
// reads name tables and columns but no rows, so their text may be in the hint.
func blocked(format string, args ...any) error {
	return &interruption{protocol.Blocked, metadata.Problem{Hint: fmt.Sprintf(format, args...)}}
}

var errYield = &interruption{outcome: protocol.Again}

// A lease is one attempt at a partition.
type lease struct {
	*Pipeline
	host      Host
	partition metadata.Partition
	ledger    *delivery.Ledger
	buffer    *delivery.Buffer
	segments  chan *delivery.Segment
	// mark is how far reading has come, which is ahead of the ledger's.
	mark delivery.Mark
}

// Read reads a partition until it ends, must wait, or ctx ends. In the last
// case it first finishes what it has begun, and its outcome is Again.
func Read(ctx context.Context, p *Pipeline, host Host, id string) (protocol.PartitionResult, error) {
	partition, err := p.Store.Partition(ctx, p.Pipeline.Pipeline, id)
	if errors.Is(err, metadata.ErrNotFound) || partition.State == metadata.Finished {
		return protocol.PartitionResult{Outcome: protocol.Finished, Watermark: partition.Watermark, Changes: partition.Changes}, nil
	} else if err != nil {
		return protocol.PartitionResult{}, err
	}
	l := &lease{Pipeline: p, host: host, partition: partition, buffer: p.Hub.NewBuffer(), segments: make(chan *delivery.Segment, segmentQueue)}
	err = l.attempt(ctx)

	result := protocol.PartitionResult{Outcome: protocol.Finished, Watermark: partition.Watermark, Changes: partition.Changes}
	if l.ledger != nil {
		mark := l.ledger.Mark()
		result.Watermark, result.Changes, result.Wake = mark.Position.Time, mark.Changes, l.toWake()
		result.Follows = err == nil && l.ledger.Follows()
	}
	if stop, ok := errors.AsType[*interruption](err); ok {
		result.Outcome, result.Detail, result.Wake, err = stop.outcome, stop.Hint, nil, nil
	} else if err != nil && ctx.Err() != nil || errors.Is(err, metadata.ErrLeaseLost) {
		result.Outcome, result.Wake, err = protocol.Again, nil, nil
	}
	return result, err
}

// toWake names the partitions whose gates may have been waiting for this one.
func (l *lease) toWake() []string {
	// The others find the gate open at their next look.
	const most = 100
	if l.partition.SnapshotTable != "" {
		return []string{metadata.RootID}
	}
	known := l.ledger.Known()
	return known[:min(len(known), most)]
}

func (l *lease) attempt(ctx context.Context) error {
	produce, express := l.follow, l.Settings.Sequencing == tideline.SequencingExpress
	if l.partition.SnapshotTable != "" {
		if err := l.waitForCopySlot(ctx); err != nil {
			return err
		}
		defer l.Copying.Release(1)
		produce, express = l.copy, true
	} else if err := l.passStartGate(ctx); err != nil {
		return err
	}
	partition, id, err := l.Store.Lease(ctx, l.Term, l.partition.ID)
	if err != nil || partition.State == metadata.Finished {
		return err
	}
	if !partition.RunningAt.Valid && partition.SnapshotTable == "" && partition.ID != metadata.RootID {
		l.Metrics.Started(ctx, len(metadata.PartitionIDs(partition.ParentTokens)), partition.CreatedAt, partition.ScheduledAt.Time)
	}
	defer l.Metrics.Reading(ctx)()
	l.partition, l.mark = partition, delivery.Mark{Position: partition.Position(), Changes: partition.Changes}
	l.ledger = l.Hub.NewLedger(partition.ID, id, l.mark)

	err = l.run(ctx, produce, express)
	if err == nil && partition.SnapshotTable != "" { // others wait for its slot
		return l.ledger.Commit(delivery.FinishPartition)
	} else if err == nil {
		return l.ledger.FinishInCompany()
	}
	if stop, ok := errors.AsType[*interruption](err); !ok {
		l.ledger.SetProblem(metadata.Problem{Hint: "handing changes over failed, and is being retried: " + err.Error()})
	} else if stop.outcome == protocol.Blocked {
		l.ledger.SetProblem(stop.Problem)
	}
	if !errors.Is(err, metadata.ErrLeaseLost) && !errors.Is(err, metadata.ErrSuperseded) {
		if released := l.ledger.Commit(delivery.ReleaseLease); released != nil {
			return released
		}
	}
	return err
}

// run runs produce, the lane that hands its segments over, and the ledger's
// commits. It returns nil if the partition has ended and all is handed over.
func (l *lease) run(ctx context.Context, produce func(context.Context) error, express bool) error {
	// Express has written changes that its position does not cover yet, so it
	// gets time to catch up after reading stops. A failure stops everything.
	handing, stopHanding := context.WithCancel(context.WithoutCancel(ctx))
	defer stopHanding()
	group, handing := errgroup.WithContext(handing)
	reading, stopReading := context.WithCancelCause(ctx)
	defer stopReading(nil)

	lane, drainTimeout := l.ledger.QueueAll, time.Duration(0)
	if express {
		lane, drainTimeout = l.ledger.Express, DrainTimeout
	}
	group.Go(func() error { return l.ledger.Keep(handing) })
	group.Go(func() error {
		err := lane(handing, l.segments, l.host.Admit)
		if handing.Err() != nil {
			return nil //nolint:nilerr // the lane was stopped, and whatever stopped it has the cause
		}
		if err == nil {
			stopHanding()
		}
		return err
	})
	defer context.AfterFunc(handing, func() { stopReading(errYield) })()
	if l.partition.SnapshotTable == "" { // a chunk cannot resume in its middle
		from := l.mark
		go func() {
			l.awaitEndOfTurn(reading, from)
			stopReading(errYield)
		}()
	}

	produced := produce(reading)
	if produced != nil && reading.Err() != nil {
		produced = errYield
	}
	close(l.segments)
	defer time.AfterFunc(drainTimeout, stopHanding).Stop()
	failed := group.Wait()
	for unread := range l.segments {
		unread.Free()
	}
	if failed != nil {
		return failed
	}
	return produced
}

// push sends changes, which reach up to the present mark, to the lane.
func (l *lease) push(ctx context.Context, segment *delivery.Segment) error {
	l.mark.Changes += int64(len(segment.Changes))
	segment.Mark = l.mark
	// Once one segment is dropped no later one may pass, as its mark would
	// cover the dropped changes. A select alone could choose to send it.
	if ctx.Err() == nil {
		select {
		case l.segments <- segment:
			return nil
		case <-ctx.Done():
		}
	}
	segment.Free()
	return context.Cause(ctx)
}

// flush waits until all that was read is handed over.
func (l *lease) flush(ctx context.Context) error {
	handed := make(chan struct{})
	if err := l.push(ctx, &delivery.Segment{Handed: handed}); err != nil {
		return err
	}
	select {
	case <-handed:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// publish lets other partitions see that all that was read is handed over.
func (l *lease) publish(ctx context.Context) error {
	if err := l.flush(ctx); err != nil {
		return err
	}
	return l.ledger.Commit(delivery.KeepLease)
}
