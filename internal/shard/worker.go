package shard

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/session"
)

// This file spreads shards over workers. Temporal gives a shard's activity to
// whichever worker asks first, so one that has more than its share gives a shard
// up, and turns it away until another has taken it.

const (
	// balanceInterval is how often a worker looks for others that have fewer shards.
	balanceInterval = 2 * time.Second
	// A shard that has been turned away this often, or for this long, has found
	// nobody else, and is taken back.
	mostRefusals = 8
	refusalTime  = 5 * time.Second
)

// A Worker runs one worker's shards, of all pipelines.
type Worker struct {
	// slots is nil unless the user has bounded the partitions that are read at
	// once. queued counts those that wait for one.
	slots  *semaphore.Weighted
	queued atomic.Int64
	peers  peers

	mu      sync.Mutex
	running map[*session.Session][]*shard
	givenUp map[place]*handover
	looked  map[*session.Session]time.Time
	// Temporal lists a dead worker for minutes. After a sign that one has died,
	// only those count that have polled since trustFrom.
	trustFrom time.Time
}

type place struct {
	term   metadata.Term
	number int64
}

type handover struct {
	at       time.Time
	refusals int
}

// NewWorker returns a worker that reads at most slots partitions at once, or any
// number if that is zero.
func NewWorker(slots int) *Worker {
	w := &Worker{running: make(map[*session.Session][]*shard), givenUp: make(map[place]*handover), looked: make(map[*session.Session]time.Time)}
	w.peers.queues = make(map[string]*look)
	if slots > 0 {
		w.slots = semaphore.NewWeighted(int64(slots))
	}
	return w
}

func (sh *shard) place() place { return place{sh.session.Pipeline.Term, sh.number} }

// join reports whether the worker takes the shard.
func (w *Worker) join(sh *shard) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	maps.DeleteFunc(w.givenUp, func(_ place, h *handover) bool { return time.Since(h.at) > refusalTime })
	if h := w.givenUp[sh.place()]; h != nil {
		if h.refusals++; h.refusals <= mostRefusals {
			return false
		}
		w.trustFrom = time.Now()
		delete(w.givenUp, sh.place())
	}
	w.running[sh.session] = append(w.running[sh.session], sh)
	return true
}

func (w *Worker) leave(sh *shard) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if h := w.givenUp[sh.place()]; h != nil {
		h.at = time.Now() // closing may have taken a while
	}
	s := sh.session
	if w.running[s] = slices.DeleteFunc(w.running[s], func(other *shard) bool { return other == sh }); len(w.running[s]) == 0 {
		delete(w.running, s)
		delete(w.looked, s)
	}
}

func (w *Worker) distrust() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.trustFrom = time.Now()
}

// finishedOne wakes the detector if a partition may have been the pipeline's last.
func (w *Worker) finishedOne(s *session.Session) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !s.Pipeline.ReadSpan.End.IsZero() && !slices.ContainsFunc(w.running[s], func(sh *shard) bool { return sh.reading.Load() > 0 }) {
		s.WakeDetector()
	}
}

// shouldGiveUp spares a shard that is copying, as its chunks would begin again.
func (w *Worker) shouldGiveUp(sh *shard, survey *metadata.Survey) bool {
	s := sh.session
	w.mu.Lock()
	own, trustFrom := len(w.running[s]), w.trustFrom
	due := own > 1 && time.Since(w.looked[s]) >= balanceInterval && sh.reading.Load() > 0 && !sh.tasks.busy()
	if due {
		w.looked[s] = time.Now()
	}
	w.mu.Unlock()
	if !due {
		return false
	}
	others := w.peers.of(sh.ctx, s.Workflows.Pollers, protocol.ShardQueue(s.TaskQueue), trustFrom)
	if !hasFewer(others, s.Worker, own, survey.Shards) {
		return false
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.givenUp[sh.place()] = &handover{at: time.Now().Add(time.Minute)}
	return true
}

// hasFewer reports whether one of the workers has at least two shards less than own.
func hasFewer(workers []string, self string, own int, shards []metadata.Shard) bool {
	counts := make(map[string]int)
	for _, shard := range shards {
		if shard.Lease != 0 && shard.Number != metadata.DrainerShard {
			counts[shard.Worker]++
		}
	}
	return slices.ContainsFunc(workers, func(worker string) bool { return worker != self && counts[worker] < own-1 })
}
