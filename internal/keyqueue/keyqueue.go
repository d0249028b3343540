// Package keyqueue is the durable per-key write sequencer. It has the operations
// of the one in memory, package sequencer, under the same names:
//
//   - [Queues.Hold] appends writes to their keys' stored queues.
//   - [Queues.TryAdmit] has a workflow started under each key's ID, which makes the
//     key active. "Already started" means that it was.
//   - [Queues.Release] applies a key's oldest writes and removes them. The next
//     then take their turn, or the key's workflow completes.
//   - [Clear] forgets everything.
//
// A whole table can have a queue too, which takes changes in bulk.
package keyqueue

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/checkpoint"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/wait"
	"github.com/tideline-cdc/tideline/internal/writer"
)

// An Admit has a workflow started for each key. The keys' queues are stored already.
type Admit func(context.Context, []protocol.Key) error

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
	Writer   *writer.Writer
	// Drain makes sure that the pipeline's drainer runs, and has it admit the keys, if any.
	Drain Admit
}

// Queues are one pipeline's stored queues, as one worker uses them.
type Queues struct {
	Config
	// selection may have narrowed since a change was queued.
	selection schema.Selection
	*Census
	admission *admission
	// applying bounds the bytes that are taken from queues and not yet in the sink.
	applying *semaphore.Weighted
	// releasing has the hashes that are in a [Queues.ReleaseAll]. The drainer's jobs
	// share one claim, and a key can be on the lists of two.
	releasing sync.Map
	// retries has an order to try all that is held again, and recovered the news
	// that a held key has gone through.
	retries, recovered chan struct{}
}

// New returns queues that work until ctx ends.
func New(ctx context.Context, config Config) *Queues {
	q := &Queues{
		Config: config, selection: schema.Select(config.Pipeline.Settings.Source), Census: newCensus(config.Store, config.Pipeline),
		applying: semaphore.NewWeighted(applyBuffer), retries: make(chan struct{}, 1), recovered: make(chan struct{}, 1),
	}
	q.admission = newAdmission(q)
	go q.keepCounting(ctx)
	go q.admission.run(ctx)
	return q
}

// Hold appends writes to their queues, behind the earlier ones. It is not
// cancelled with ctx, as the caller could then not tell whether it happened.
func (q *Queues) Hold(ctx context.Context, entries []metadata.Entry) error {
	ctx, cancel := detach(ctx)
	defer cancel()
	touched, err := q.Store.Hold(ctx, q.Pipeline, metadata.FromDrainer, entries)
	if err == nil {
		q.note(touched, entries)
		q.admission.callDrainer(touched.Begun)
	}
	return err
}

// HoldAt is Hold in the commit that moves a partition's position to mark, if that
// is not nil. It goes on to TryAdmit the keys that had no queue. One that had
// needs no signal: its workflow cannot find the queue empty without seeing this commit.
func (q *Queues) HoldAt(ctx context.Context, ledger *checkpoint.Ledger, mark *checkpoint.Mark, entries []metadata.Entry, parent Admit) error {
	touched, err := ledger.Enqueue(ctx, entries, mark)
	if err == nil {
		q.note(touched, entries)
		q.TryAdmit(touched.Begun, parent)
	}
	return err
}

// TryAdmit has a workflow started for each key that has just got a queue, as room
// allows. Tables take turns. The workflows are the children of parent while that
// lasts, and otherwise of the drainer.
func (q *Queues) TryAdmit(keys []metadata.Key, parent Admit) { q.admission.add(keys, parent, true) }

// Adopt is TryAdmit for healthy keys that an earlier attempt may not have admitted.
func (q *Queues) Adopt(keys []metadata.Key, parent Admit) { q.admission.add(keys, parent, false) }

// Release applies the oldest changes of a key's queue and then removes them.
// Only the key's workflow may call it.
func (q *Queues) Release(ctx context.Context, in protocol.ApplyInput) (protocol.KeyResult, error) {
	key, result, err := q.claim(ctx, in)
	if result.Outcome == "" && err == nil {
		result, err = q.applyOne(ctx, key, in.Skip)
	}
	if result.Outcome == protocol.Finished || result.Held {
		q.admission.leave(in.Key.Hash)
	}
	return result, err
}

// Clear forgets a pipeline's queues, with all else that is stored for it.
func Clear(ctx context.Context, store *metadata.Store, pipeline string) error {
	return store.Delete(ctx, pipeline)
}

// RetryNow obeys an operator's order to try all that is held again.
func (q *Queues) RetryNow() { wait.Nudge(q.retries) }

func detach(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), checkpoint.CommitTimeout)
}

func (q *Queues) timeout() time.Duration { return time.Duration(q.Pipeline.Settings.Sink.Timeout) }
