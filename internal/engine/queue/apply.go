package queue

import (
	"context"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/engine/write"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// This file applies the heads of keys' queues, for one key or for many.

const (
	applyBuffer = 32 << 20
	// A queue this small is applied without waiting for room in the buffer, so
	// that large keys that stall cannot block the small ones.
	smallQueue = 256 << 10
	// largestItem stands in for the size of a queue's first item, which only
	// reading it would tell: a full cell, with some to spare.
	largestItem = 12 << 20
)

func blocked(key metadata.KeyStatus, f metadata.Failure) protocol.KeyResult {
	result := protocol.KeyResult{
		Outcome: protocol.Blocked, Detail: f.Hint, Class: f.Class, Held: f.Held || f.Class == metadata.TableRefused,
		Head: key.Head, Queued: key.Depth(), Oldest: key.Oldest, Failures: f.Count,
		Pause: tideline.Duration(write.RetryDelay(f.Class, int(f.Count))),
	}
	if !f.NotBefore.IsZero() {
		result.RetryAfter = tideline.Duration(max(time.Until(f.NotBefore), 0))
	}
	return result
}

// storedFailure returns the state that a key's row has.
func storedFailure(key metadata.Key) metadata.Failure {
	return metadata.Failure{
		Problem: metadata.Problem{Hint: key.Hint, Error: key.Error}, Class: key.ErrorClass, Held: key.Held,
		Count: key.Failures, At: key.FailedAt.Time, NotBefore: key.NotBefore.Time,
	}
}

// applyOne makes the head a dead letter instead, if it is the one to skip and has failed.
func (q *Queues) applyOne(ctx context.Context, key metadata.Key, in protocol.ApplyInput) (protocol.KeyResult, error) {
	if !in.Ordered && !isDue(key) {
		return blocked(key.KeyStatus, storedFailure(key)), nil
	}
	a := &attempt{key: key, skip: in.Skip == key.Head && key.IsFailing()}
	emptied, err := q.apply(ctx, []*attempt{a})
	result := protocol.KeyResult{Outcome: protocol.Again}
	switch {
	case err != nil:
		return protocol.KeyResult{}, err
	case len(emptied) > 0:
		result.Outcome = protocol.Finished
	case a.Failure.Class != "":
		key.Head += int64(len(a.Done))
		result = blocked(key.KeyStatus, a.Failure)
	}
	result.Applied = int64(len(a.Done) - len(a.Letters))
	return result, nil
}

// An attempt is the head of one key's queue on its way to the sink.
type attempt struct {
	key  metadata.Key
	skip bool
	// changes has one for each of the items that are to go; it is nil for one that
	// has nothing left to deliver.
	items   []metadata.Item
	changes []*rowcodec.Change
	// failure is why the item after those cannot go.
	failure *write.Failure
	run     write.Run
	metadata.Settlement
}

// apply writes the oldest changes of the keys together, and settles them in one
// commit. It returns the hashes of the queues that are gone.
func (q *Queues) apply(ctx context.Context, attempts []*attempt) (emptied []string, err error) {
	var size int64
	for _, a := range attempts {
		size += a.key.QueuedBytes
	}
	if size > smallQueue {
		size = min(size, largestItem)
		if err := q.applying.Acquire(ctx, size); err != nil {
			return nil, err
		}
		defer q.applying.Release(size)
	}
	if err := q.peek(ctx, attempts); err != nil {
		return nil, err
	}
	q.resolve(ctx, attempts)
	if err := q.write(ctx, attempts); err != nil {
		return nil, err
	}
	q.undoOvertaken(ctx, attempts)

	settlements := make([]metadata.Settlement, len(attempts))
	for i, a := range attempts {
		settlements[i] = a.Settlement
	}
	emptied, err = q.settle(ctx, settlements...)
	if err != nil {
		return nil, err
	}
	var changed []metadata.Key
	for _, a := range attempts {
		if key := a.key; key.Held != a.Failure.Held || key.ErrorClass != a.Failure.Class {
			key.Held, key.ErrorClass = a.Failure.Held, a.Failure.Class
			changed = append(changed, key)
		}
	}
	q.note(metadata.Touched{Extended: changed}, nil)
	return emptied, nil
}

func (q *Queues) peek(ctx context.Context, attempts []*attempt) error {
	peeks := make([]metadata.Peek, len(attempts))
	for i, a := range attempts {
		peeks[i] = metadata.Peek{Key: a.key.KeyStatus, N: commitChanges}
		if a.key.Failures > 0 || a.skip { // alone, so that a failure is this change's own
			peeks[i].N = 1
		} else if !q.selection.Table(a.key.Table) { // as dead letters, more would not fit a commit
			peeks[i].N = int64(max(1, commitChanges/len(attempts)))
		}
	}
	items, err := q.Store.Peek(ctx, q.Pipeline.Pipeline, write.MaxBytes, peeks...)
	for _, a := range attempts {
		a.Key, a.items = a.key.KeyStatus, items[a.key.Hash]
		switch {
		case len(a.items) == 0: // what is stored stays as it is
			a.Failure = storedFailure(a.key)
		case !q.selection.Table(a.key.Table):
			a.setAside(a.items, metadata.Skipped, excluded)
			a.items = nil
		case a.skip:
			a.setAside(a.items, metadata.Skipped, a.key.Error)
			a.items = nil
		}
	}
	return err
}

const excluded = "source.tables now excludes its table"

func (a *attempt) setAside(items []metadata.Item, reason metadata.Reason, cause string) {
	for _, item := range items {
		a.Done = append(a.Done, item)
		a.Letters = append(a.Letters, metadata.Letter{Item: item, Reason: reason, Cause: cause})
	}
}

func (q *Queues) write(ctx context.Context, attempts []*attempt) error {
	var runs []*write.Run
	for _, a := range attempts {
		changes := slices.DeleteFunc(slices.Clone(a.changes), func(c *rowcodec.Change) bool { return c == nil })
		if len(changes) == 0 {
			continue
		}
		a.run = write.Run{
			Row:      changes[0].Row,
			Changes:  changes,
			Origin:   write.FromKeyQueue,
			Failures: int(a.key.Failures),
		}
		runs = append(runs, &a.run)
		if a.key.Held {
			a.run.Origin = write.FromHeldKey
		}
	}
	if err := q.Writer.Write(ctx, runs...); err != nil {
		return err
	}
	for _, a := range attempts {
		a.conclude(q.Pipeline.Settings.OnBadChange)
	}
	return nil
}

// conclude turns the writer's verdict into the settlement.
func (a *attempt) conclude(policy tideline.BadChangePolicy) {
	n := 0
	for sent := a.run.Sent; n < len(a.changes) && (sent > 0 || a.changes[n] == nil); n++ {
		if a.changes[n] != nil {
			sent--
		}
	}
	a.Done = append(a.Done, a.items[:n]...)
	verdict := a.run.Verdict
	f := a.run.Failure
	count := a.run.Failures
	if n == 0 && a.failure != nil && len(a.changes) == 0 {
		verdict = write.KeyRefused
		f = a.failure
		count = int(a.key.Failures) + 1
		if f.Class == tideline.Transient && !a.key.Held {
			verdict = write.Failed
		} else if f.Class == tideline.BadChange && policy == tideline.DeadLetter {
			verdict = write.ChangeRefused
		}
	}
	if verdict == write.ChangeRefused {
		a.setAside(a.items[n:n+1], metadata.Refused, f.Error())
	} else if f != nil {
		a.Failure = FailureOf(verdict, f, count)
	}
}

// settle returns the hashes of the queues that are gone. It is not cancelled with ctx:
// the sink has the changes, so their removal must not be lost to a shutdown.
func (q *Queues) settle(ctx context.Context, settlements ...metadata.Settlement) ([]string, error) {
	ctx, cancel := detach(ctx)
	defer cancel()
	settled, err := q.Store.Settle(ctx, q.Pipeline, settlements...)
	if err == nil {
		q.Appended(settled.Touched, nil)
	}
	return settled.Emptied, err
}
