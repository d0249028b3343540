package verify

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const pollInterval = 250 * time.Millisecond

// A state says how far a pipeline has delivered.
type state struct {
	*metadata.Survey
	// phase is the stored state, corrected for a detector that was terminated.
	phase metadata.PipelineState
	// queues are the keys' by hash. tableQueues and heldTables are by table.
	queues, tableQueues, heldTables map[string]metadata.KeyStatus
	// read is the time through which every change is delivered or queued.
	read time.Time
}

func (r *run) readState(ctx context.Context) (state, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	survey, err := r.Store.Survey(ctx, r.Pipeline)
	if err != nil {
		return state{}, fmt.Errorf("read the pipeline's state: %w", err)
	}
	s := newState(survey)
	if !s.atRest() {
		running, err := r.Detector.Owns(ctx, survey.Pipeline.Term)
		if err != nil {
			return s, fmt.Errorf("ask Temporal whether the pipeline runs: %w", err)
		} else if !running {
			s.phase = metadata.Stopped
		}
	}
	return s, nil
}

func newState(survey *metadata.Survey) state {
	p := survey.Pipeline
	s := state{
		Survey: survey, phase: p.State, read: p.ReadSpan.End, heldTables: metadata.HeldTables(survey.Keys),
		queues: make(map[string]metadata.KeyStatus), tableQueues: make(map[string]metadata.KeyStatus),
	}
	if position := survey.Position(); !position.IsZero() && !p.ReadSpan.EndsBefore(position) {
		s.read = position.Add(-time.Nanosecond)
	}
	for _, key := range survey.Keys {
		if key.IsTable() {
			s.tableQueues[key.Table] = key
		} else {
			s.queues[key.Hash] = key
		}
	}
	return s
}

func (s state) atRest() bool { return s.phase == metadata.Stopped || s.phase == metadata.Completed }

func (s state) snapshotting() bool {
	return slices.ContainsFunc(s.Partitions, metadata.PartitionStatus.IsUnfinishedSnapshot)
}

// delivered is the watermark as it would be without held keys and tables, which
// could keep it back for ever.
func (s state) delivered() time.Time {
	through := s.read
	for _, key := range s.Keys {
		if _, tableHeld := s.heldTables[key.Table]; !key.Held && !tableHeld && !key.Oldest.After(through) {
			through = key.Oldest.Add(-time.Nanosecond)
		}
	}
	return through
}

// compareTime returns the time to compare at: the latest that the pipeline will reach.
func (s state) compareTime(now time.Time) time.Time {
	p := s.Pipeline
	switch {
	case s.atRest() && s.delivered().Before(p.SnapshotAt):
		// After a rewind to the snapshot, which a replica cannot go back behind.
		return p.SnapshotAt
	case s.atRest():
		return s.delivered()
	case (stream.Span{End: p.End}).EndsBefore(now):
		return p.End
	default:
		return now
	}
}

// obstacle says why a key's changes through t are not all delivered, and
// whether waiting can help. It returns no reason if they are.
func (s state) obstacle(table, hash string, t time.Time) (reason string, passing bool) {
	queue, own := s.queues[hash]
	own = own && !queue.Oldest.After(t)
	// A table's queue may have changes of any of its keys.
	shared, queued := s.tableQueues[table]
	queued = own || queued && !shared.Oldest.After(t)
	refusal, tableHeld := s.heldTables[table]
	switch {
	case queued && tableHeld:
		return "its table is held: " + refusal.Hint, false
	case own && queue.Held:
		return "its key is held: " + queue.Hint, false
	case s.snapshotting():
		return "the snapshot is under way", s.phase == metadata.Running
	case !queued && (s.atRest() || !s.read.Before(t)):
		return "", false
	case s.atRest():
		return "the pipeline stopped with changes of this key queued", false
	case s.phase == metadata.Paused:
		return "the pipeline is paused", false
	case queued:
		return "timed out with changes of this key still queued", true
	default:
		return "timed out with the pipeline at " + s.read.UTC().Format(time.RFC3339), true
	}
}

// await waits until the suspects' changes are delivered through the present.
// It returns that time, and for each suspect the reason if they are not.
func (r *run) await(ctx context.Context, suspects []suspect) (t time.Time, reasons []string, err error) {
	now, err := r.Source.Now(ctx)
	if err != nil {
		return t, nil, err
	}
	reasons = make([]string, len(suspects))
	var hashes []string
	err = r.poll(ctx, now, "rows in flight", func(s state) (left int) {
		for _, suspect := range suspects[len(hashes):] {
			hashes = append(hashes, s.Pipeline.KeyHash(suspect.id))
		}
		t = s.compareTime(now)
		for i, hash := range hashes {
			var passing bool
			reasons[i], passing = s.obstacle(suspects[i].table.Name, hash, t)
			if passing {
				left++
			}
		}
		return left
	})
	return t, reasons, err
}

// awaitSnapshot saves suspecting every row that is not copied yet.
func (r *run) awaitSnapshot(ctx context.Context) error {
	now, err := r.Source.Now(ctx)
	if err != nil {
		return err
	}
	return r.poll(ctx, now, "snapshot chunks", func(s state) (left int) {
		for _, p := range s.Partitions {
			if s.phase == metadata.Running && p.IsUnfinishedSnapshot() {
				left++
			}
		}
		return left
	})
}

// poll looks at the pipeline until nothing is left, or until what is left has
// not shrunk for the job's Patience.
func (r *run) poll(ctx context.Context, now time.Time, what string, count func(state) (left int)) error {
	var most, previous int
	deadline := time.Now().Add(r.Patience)
	for {
		s, err := r.readState(ctx)
		if err != nil {
			return err
		}
		left := count(s)
		if left < previous {
			deadline = time.Now().Add(r.Patience)
		}
		switch {
		case left == 0 || !r.overdue.IsZero() && s.delivered().Before(r.overdue):
			return nil
		case time.Now().After(deadline):
			r.overdue = s.compareTime(now)
			return nil
		}
		most, previous = max(most, left), left
		r.progress("waiting for "+what, int64(most-left), int64(most))
		if err := wait.Sleep(ctx, pollInterval); err != nil {
			return err
		}
	}
}
