package lane

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/engine/queue"
	"github.com/tideline-cdc/tideline/internal/engine/read/checkpoint"
	"github.com/tideline-cdc/tideline/internal/engine/write"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// This file moves a keyed lane's runs to queues and to the dead letters, and brings
// their keys back.

const (
	// While a healthy queue drains, new changes wait in memory. Were they appended,
	// a busy key's or table's queue would never be empty, and it would never come
	// back. A queue that stands still this long gets them after all, and so does one
	// that is long: other keys need the room.
	drainPatience  = 2 * time.Second
	longKeyQueue   = 2000
	longTableQueue = 5000
	// spillPace makes a held key or table cost a commit for many changes, not for each.
	spillPace = 50 * time.Millisecond
)

// A spill is runs that do not go to the writer, sorted by what becomes of them.
type spill struct {
	// stored runs go to their queues, as writes. The first change of each of lettered is
	// a dead letter. The queues of returned have gone.
	stored, lettered, returned, waiting []*run
	writes                              []queue.Write
}

func (s *spill) store(r *run, like queue.Write) {
	s.stored = append(s.stored, r)
	for _, like.Change = range r.Changes[r.Sent:] {
		s.writes = append(s.writes, like)
	}
}

// isUrgent reports whether more is likely to be waiting.
func (s *spill) isUrgent() bool {
	return len(s.lettered) > 0 || len(s.stored) >= write.MaxChanges ||
		slices.ContainsFunc(s.stored, func(r *run) bool { return r.forWorkflow || len(r.Changes) == write.MaxChanges })
}

// A headWatch is when a queue's head was last seen to move.
type headWatch struct {
	head  int64
	since time.Time
}

func (e *Keyed) keepSpilling(ctx context.Context) {
	defer close(e.spillerDone)
	watches := make(map[string]headWatch)
	for await(ctx, e.spillDue) == nil {
		s, err := e.sort(ctx, e.takeBehind(), watches)
		if err == nil {
			err = e.commit(ctx, s)
		}
		if err != nil {
			if ctx.Err() == nil {
				e.Fail(err)
			}
			return
		}
		urgent := s.isUrgent()
		e.finishSpill(s)
		if !urgent {
			_ = wait.Sleep(ctx, spillPace) // the loop sees a stop
		}
	}
}

// takeBehind returns runs that are sealed and occupy their keys, and so need no lock.
func (e *Keyed) takeBehind() []*run {
	e.mu.Lock()
	defer e.mu.Unlock()
	runs := e.behind
	e.behind = nil
	for _, r := range runs {
		e.seal(r)
	}
	return runs
}

func (e *Keyed) finishSpill(s *spill) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, r := range s.stored {
		e.handOver(r, len(r.Changes))
	}
	for _, r := range s.lettered {
		r.Failures = 0
		if !e.handOver(r, r.Sent+1) {
			e.route(r, false)
		}
	}
	for _, r := range s.returned {
		e.route(r, false)
	}
	e.behind = append(e.behind, s.waiting...)
	if len(e.behind) > 0 {
		wait.Nudge(e.spillDue)
	}
	e.submit()
}

func (e *Keyed) sort(ctx context.Context, runs []*run, watches map[string]headWatch) (*spill, error) {
	s := new(spill)
	following := make(map[string][]*run)
	forWorkflows := make(map[string][]*run)
	for _, r := range runs {
		table := r.Changes[0].Table
		switch {
		case r.forWorkflow:
			forWorkflows[table] = append(forWorkflows[table], r)
		case r.Verdict == write.ChangeRefused:
			s.lettered = append(s.lettered, r)
		case r.Verdict == write.TableRefused:
			s.store(r, queue.Write{Route: metadata.ToTable, Failure: new(queue.FailureOf(r.Verdict, r.Failure, 1))})
		case r.Failure != nil:
			s.store(r,
				queue.Write{Route: metadata.ToKey, Failure: new(queue.FailureOf(r.Verdict, r.Failure, r.Failures))})
		case e.queueBefore(r) == tableQueue:
			hash := e.Queues.Pipeline.TableHash(table)
			following[hash] = append(following[hash], r)
		default:
			following[e.Queues.Pipeline.KeyHash(r.Row)] = []*run{r}
		}
	}
	for table, runs := range forWorkflows {
		like := queue.Write{Route: metadata.ToKeyBehindTable, ForWorkflow: true}
		// A burst costs a few rows in its table's queue, and keeps no other table waiting.
		if e.Queues.Waiting(table)+len(runs) > queue.MostWaiting {
			like = queue.Write{Route: metadata.ToTable}
		}
		for _, r := range runs {
			s.store(r, like)
		}
	}
	return s, e.sortFollowing(ctx, s, following, watches)
}

// sortFollowing sorts runs by the state of the queue that they must follow, given by its hash.
func (e *Keyed) sortFollowing(
	ctx context.Context, s *spill, following map[string][]*run, watches map[string]headWatch,
) error {
	p := e.Queues.Pipeline
	queues, err := e.Queues.Store.KeyStatuses(ctx, p.Pipeline, slices.Collect(maps.Keys(following)))
	if err != nil {
		return err
	}
	maps.DeleteFunc(watches, func(_ string, w headWatch) bool { return time.Since(w.since) > time.Minute })
	for hash, runs := range following {
		ahead, exists := queues[hash]
		switch {
		case !exists:
			s.returned = append(s.returned, runs...)
			if table := runs[0].Changes[0].Table; hash == p.TableHash(table) {
				e.Queues.Writer.ReleaseTable(table) // the drainer may be another worker's
			}
		case isDraining(ahead, watches):
			s.waiting = append(s.waiting, runs...)
		case ahead.IsTable():
			for _, r := range runs {
				s.store(r, queue.Write{Route: metadata.ToTable})
			}
		default:
			s.store(runs[0], queue.Write{Route: metadata.ToKey})
		}
	}
	if len(s.returned) > 0 {
		_, err = e.Queues.Recount(ctx)
	}
	return err
}

// A queueKind says which queue a run must follow.
type queueKind int

const (
	noQueue queueKind = iota
	keyQueue
	tableQueue
)

func (e *Keyed) queueBefore(r *run) queueKind {
	switch table, key := e.Queues.Behind(r.Changes[0]); {
	case table && e.origin == write.FromStream:
		return tableQueue
	case key:
		return keyQueue
	default:
		return noQueue
	}
}

func isDraining(ahead metadata.KeyStatus, watches map[string]headWatch) bool {
	isLong := ahead.Depth() > longTableQueue || !ahead.IsTable() && ahead.Depth() > longKeyQueue
	if ahead.ErrorClass != "" || isLong {
		return false
	}
	if watches[ahead.Hash].head != ahead.Head {
		watches[ahead.Hash] = headWatch{ahead.Head, time.Now()}
	}
	return time.Since(watches[ahead.Hash].since) < drainPatience
}

// commit stores a spill. Its last commit also moves the positions past it, so a crash
// does not have it read and queued again.
func (e *Keyed) commit(ctx context.Context, s *spill) error {
	if len(s.writes) > 0 { // another worker may deliver them, and must not pass what this one's sink still keeps
		if err := e.lastReceipt().Wait(ctx); err != nil {
			return err
		}
	}
	for entries, last := range e.Queues.Commits(s.writes) {
		var marks map[*checkpoint.Ledger]checkpoint.Mark
		if last {
			marks = e.marksAfter(s.stored)
		}
		if err := e.Append(entries, marks); err != nil {
			return err
		}
	}
	letters := make([]metadata.Letter, len(s.lettered))
	for i, r := range s.lettered {
		item := metadata.ItemOf(&r.Changes[r.Sent].Change)
		letters[i] = metadata.Letter{Item: item, Reason: metadata.Refused, Cause: r.Failure.Error()}
	}
	return e.Queues.SetAside(ctx, letters)
}

// marksAfter returns how far the ledgers will be once the runs are handed over.
func (e *Keyed) marksAfter(runs []*run) map[*checkpoint.Ledger]checkpoint.Mark {
	e.mu.Lock()
	defer e.mu.Unlock()
	leaving := make(map[*segment]int)
	for _, r := range runs {
		for _, s := range r.segments[r.handed:] {
			leaving[s]++
		}
	}
	marks := make(map[*checkpoint.Ledger]checkpoint.Mark)
	for f := range e.busy {
		if !f.receipt.IsStored() {
			continue
		}
		for _, s := range f.segments {
			if s.pending > leaving[s] {
				break
			}
			marks[f.ledger] = s.mark
		}
	}
	return marks
}
