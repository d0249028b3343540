package lane

import (
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/engine/queue"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// What Temporal should carry under `sequencing: auto`, on one worker. A dev server on two
// cores completes about 37 key workflows a second, and a round takes the detector a second.
const (
	calmChangesASecond    = 10
	calmChangesAtOnce     = 30
	calmPartitionsASecond = 1
	calmPartitionsAtOnce  = 100
	// calmLag is how old a change or a new partition may be, and be no backlog.
	calmLag = 20 * time.Second
	// signInterval is how often a sign of pressure is looked for while there are some.
	signInterval = time.Second
)

// The reasons to go in bulk, as status gives them.
const (
	tooFast   = "changes have come faster than ten a second"
	tooWide   = "partitions have come faster than one a second"
	tooLate   = "the pipeline has been more than 20 s behind"
	tooQueued = "keys have had to wait for their workflows"
)

// A Way answers the one question in which `auto`, `workflow` and `express` differ: does
// what is healthy pass through Temporal? A key that has a queue always goes behind it, so
// the answer may change at any moment. A nil Way always says no.
type Way struct {
	setting tideline.Sequencing
	queues  *queue.Queues
	notes   func() metadata.Notes

	changes, partitions *rate.Limiter
	// sign is this worker's last sign of pressure. The notes have any worker's.
	sign atomic.Pointer[metadata.Bulk]
	// calm is the answer, as of the last look.
	calm atomic.Bool
}

// NewWay returns the way of a pipeline on one worker. notes returns its present notes.
func NewWay(queues *queue.Queues, notes func() metadata.Notes) *Way {
	w := &Way{
		setting: queues.Pipeline.Settings.Sequencing, queues: queues, notes: notes,
		changes:    rate.NewLimiter(calmChangesASecond, calmChangesAtOnce),
		partitions: rate.NewLimiter(calmPartitionsASecond, calmPartitionsAtOnce),
	}
	w.sign.Store(new(metadata.Bulk))
	w.calm.Store(w.setting == tideline.SequencingWorkflow)
	return w
}

// Sign returns this worker's last reason to go in bulk, for the others and for status.
func (w *Way) Sign() metadata.Bulk { return *w.sign.Load() }

// ByDetector reports whether a new partition waits for the detector's claim.
func (w *Way) ByDetector() bool {
	w.look(func(time.Time) string { return "" })
	return w.calm.Load()
}

// byWorkflow reports whether a healthy key gets a queue and a workflow.
func (w *Way) byWorkflow() bool { return w != nil && w.calm.Load() }

// ObservePartitions takes note of partitions that begin at a time, before they are announced.
func (w *Way) ObservePartitions(n int, start time.Time) {
	w.look(func(now time.Time) string {
		switch {
		case !w.partitions.AllowN(now, n):
			return tooWide
		case now.Sub(start) > calmLag:
			return tooLate
		default:
			return ""
		}
	})
}

// observeChanges takes note of changes, before they are routed.
func (w *Way) observeChanges(changes []*rowcodec.Change) {
	if len(changes) == 0 {
		return
	}
	w.look(func(now time.Time) string {
		switch {
		case now.Sub(changes[0].CommitTime) > calmLag:
			return tooLate
		case !w.changes.AllowN(now, len(changes)):
			return tooFast
		case w.queues.Waiting(changes[0].Table) > calmChangesAtOnce:
			return tooQueued
		default:
			return ""
		}
	})
}

// look brings the answer up to date. pressure returns a reason to go in bulk, or "".
func (w *Way) look(pressure func(now time.Time) string) {
	if w == nil || w.setting != tideline.SequencingAuto {
		return
	}
	now := time.Now()
	if now.Sub(w.sign.Load().At) >= signInterval {
		if reason := pressure(now); reason != "" {
			w.sign.Store(&metadata.Bulk{Reason: reason, At: now})
		}
	} else if !w.calm.Load() {
		return
	}
	w.calm.Store(!w.sign.Load().Lasts(now) && !w.notes().Bulk.Lasts(now))
}
