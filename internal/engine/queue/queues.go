// Package queue is a pipeline's stored queues: which exist, and who applies them.
//
// It is the durable form of package sequencer:
//
//   - Hold is an append to the key's queue, of which [Queues.Appended] is told.
//   - TryAdmit is starting a workflow under the key's ID. "Already started" means that
//     the key was active.
//   - [Queues.Release] applies a key's oldest changes and removes them. The next then
//     take their turn, or the key's workflow completes.
//   - Clear is [metadata.Store.Delete].
//
// A whole table can have a queue too, whose changes come after those in its keys' queues.
//
// Every commit that touches a queue tells the [Index], so no caller has to recount. A queue
// has one owner at a time: its key's workflow, or else the pipeline's one drainer. Lanes
// append, and the engine calls Release and [Queues.Drain] for those two workflows.
package queue

import (
	"context"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/engine/read/checkpoint"
	"github.com/tideline-cdc/tideline/internal/engine/write"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// drainerReminder is how often the detector is asked for a drainer that may not be running.
const drainerReminder = 3 * time.Second

// A Source reads rows for repairs.
type Source interface {
	// ReadRows returns each key's row as it is now, shaped: an insert, or a delete if there is none.
	ReadRows(ctx context.Context, table string, keys []tideline.Key) ([]tideline.Change, error)
}

// Config is what queues are made with.
type Config struct {
	Pipeline *metadata.Pipeline
	Store    *metadata.Store
	Source   Source
	Writer   *write.Writer
	// Admit has a running workflow start a child for each key.
	Admit func(ctx context.Context, parent string, keys []protocol.Key) error
	// WakeDetector asks for a pass soon, which starts the drainer if there is work for it.
	WakeDetector func()
	// Notes returns the pipeline's present notes.
	Notes func() metadata.Notes
}

// Queues are one pipeline's stored queues, as one worker uses them.
type Queues struct {
	Config
	*Index
	*admission
	// selection may have narrowed since a change was queued.
	selection schema.Selection
	// applying bounds the bytes that are taken from queues and not yet in the sink.
	applying *semaphore.Weighted
	reminder rate.Sometimes
}

// New returns queues that work until ctx ends.
func New(ctx context.Context, config Config) *Queues {
	q := &Queues{
		Config: config, Index: newIndex(config.Store, config.Pipeline),
		selection: schema.Select(config.Pipeline.Settings.Source),
		applying:  semaphore.NewWeighted(applyBuffer),
		reminder:  rate.Sometimes{Interval: drainerReminder},
	}
	q.admission = newAdmission(q)
	go q.keepCounting(ctx)
	go q.keepAdmitting(ctx)
	return q
}

// Appended must be told of each commit that has appended entries. It finds an owner for
// each new queue. One that was there needs no signal: its owner cannot find it empty
// without seeing the commit.
func (q *Queues) Appended(touched metadata.Touched, entries []metadata.Entry) {
	q.note(touched, entries)
	for _, key := range touched.Begun {
		if q.Pipeline.HasWorkflow(key.KeyStatus) {
			q.tryAdmit(key.KeyStatus)
		} else {
			q.reminder.Do(q.WakeDetector)
		}
	}
}

// Release applies the oldest changes of a key's queue and then removes them.
// Only the key's workflow may call it.
func (q *Queues) Release(ctx context.Context, in protocol.ApplyInput) (protocol.KeyResult, error) {
	keys, err := q.Store.KeysOf(ctx, q.Pipeline.Term, []string{in.Key.Hash})
	if err != nil {
		return protocol.KeyResult{}, err
	}
	result := protocol.KeyResult{Outcome: protocol.Finished}
	switch {
	case len(keys) == 0 || !q.Pipeline.HasWorkflow(keys[0].KeyStatus):
	case in.Skip == 0 && q.isOrderedInBulk(keys[0]):
		err = q.Store.GiveToDrainer(ctx, q.Pipeline.Term, keys[0])
		q.reminder.Do(q.WakeDetector)
	default:
		result, err = q.applyOne(ctx, keys[0], in)
	}
	if result.Outcome == protocol.Finished || makesWay(result.Held, result.Class) {
		q.leave(in.Key.Hash)
	}
	return result, err
}

// isOrderedInBulk reports whether a key is one of many that an operator wants tried again.
// The drainer writes those together.
func (q *Queues) isOrderedInBulk(key metadata.Key) bool {
	settings := q.Pipeline.Settings
	return key.Held && key.VisitedAt.Before(q.Notes().RetryAt) &&
		settings.Sequencing != tideline.SequencingWorkflow && q.HeldKeys(key.Table) > settings.Limits.KeysInFlight
}

// SetAside makes dead letters of changes that were never queued.
func (q *Queues) SetAside(ctx context.Context, letters []metadata.Letter) error {
	for len(letters) > 0 {
		n, bytes := 0, 0
		for n < min(len(letters), commitChanges) && bytes < commitBytes {
			bytes += len(letters[n].Item.Data)
			n++
		}
		committing, cancel := detach(ctx)
		err := q.Store.AddDeadLetters(committing, q.Pipeline.Term, letters[:n])
		cancel()
		if err != nil {
			return err
		}
		letters = letters[n:]
	}
	return nil
}

// Skip is an operator's order for a key that has no workflow to take it: the head that
// key shows becomes a dead letter, if it is still there.
func Skip(ctx context.Context, store *metadata.Store, p *metadata.Pipeline, key metadata.Key) error {
	heads, err := store.Peek(ctx, p.Pipeline, 1, metadata.Peek{Key: key.KeyStatus, N: 1})
	if err != nil || len(heads) == 0 {
		return err
	}
	a := attempt{Settlement: metadata.Settlement{Key: key.KeyStatus}}
	a.setAside(heads[key.Hash], metadata.Skipped, key.Error)
	_, err = store.Settle(ctx, p, a.Settlement)
	return err
}

// detach is for a commit that is not cancelled with its caller, who could then not tell
// whether it happened.
func detach(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), checkpoint.CommitTimeout)
}
