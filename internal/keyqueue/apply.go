package keyqueue

import (
	"context"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/rowcodec"
	"github.com/tideline-cdc/tideline/internal/wait"
	"github.com/tideline-cdc/tideline/internal/writer"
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

	// A key's workflow waits this long in its activity for the drainer to let go.
	claimPatience = 5 * time.Second
	claimPoll     = 100 * time.Millisecond
	// claimTimeouts is how many times sink.timeout a claim lasts: the search for a
	// key that hangs takes several.
	claimTimeouts = 6
)

// claim returns the key, or else a result with an outcome. Under `workflow` there
// is no drainer of keys to keep away, and the workflow's ID is claim enough.
func (q *Queues) claim(ctx context.Context, in protocol.ApplyInput) (metadata.Key, protocol.KeyResult, error) {
	hashes, finished := []string{in.Key.Hash}, protocol.KeyResult{Outcome: protocol.Finished}
	if !q.Pipeline.IsSharded() {
		keys, err := q.Store.KeysOf(ctx, q.Pipeline.Term, hashes)
		if err != nil {
			return metadata.Key{}, protocol.KeyResult{}, err
		} else if len(keys) == 0 {
			return metadata.Key{}, finished, nil
		}
		return keys[0], protocol.KeyResult{}, nil
	}
	for began, tries := time.Now(), 1; time.Since(began) < claimPatience; tries++ {
		keys, err := q.Store.ClaimKeys(ctx, q.Pipeline.Term, hashes, q.claimBy(metadata.KeyWorkflow, in.Ordered))
		switch {
		case err != nil:
			return metadata.Key{}, protocol.KeyResult{}, err
		case len(keys) == 0:
			return metadata.Key{}, finished, nil
		case keys[0].Busy.IsZero():
			return keys[0].Key, protocol.KeyResult{}, nil
		case keys[0].RetryAfter:
			key := keys[0]
			return key.Key, blocked(key.KeyStatus, metadata.Failure{
				Problem: metadata.Problem{Hint: key.Hint}, Class: key.ErrorClass, Held: key.Held, Count: max(key.Failures, 1), NotBefore: key.Busy,
			}), nil
		}
		if err := wait.Sleep(ctx, wait.Backoff(tries, claimPoll, time.Second)); err != nil {
			return metadata.Key{}, protocol.KeyResult{}, err
		}
	}
	return metadata.Key{}, protocol.KeyResult{Outcome: protocol.Again}, nil
}

func (q *Queues) claimBy(by metadata.Claimant, ordered bool) metadata.Claim {
	return metadata.Claim{By: by, Until: time.Now().Add(claimTimeouts*q.timeout() + claimPatience), Ordered: ordered}
}

func blocked(key metadata.KeyStatus, f metadata.Failure) protocol.KeyResult {
	result := protocol.KeyResult{
		Outcome: protocol.Blocked, Detail: f.Hint, Class: f.Class, Held: f.Held || f.Class == metadata.TableRefused,
		Head: key.Head, Queued: key.Depth(), Oldest: key.Oldest, Failures: f.Count,
	}
	if !f.NotBefore.IsZero() {
		result.RetryAfter = tideline.Duration(max(time.Until(f.NotBefore), 0))
	}
	return result
}

// applyOne makes the head a dead letter instead, if it is skip and has failed.
func (q *Queues) applyOne(ctx context.Context, key metadata.Key, skip int64) (protocol.KeyResult, error) {
	a := &attempt{key: key, skip: skip == key.Head && isFailing(key.KeyStatus)}
	emptied, err := q.apply(ctx, []*attempt{a})
	var result protocol.KeyResult
	switch {
	case err != nil:
		return result, err
	case len(emptied) > 0:
		result.Outcome = protocol.Finished
	case a.Failure.Class != "":
		key.Head += int64(len(a.Done))
		result = blocked(key.KeyStatus, a.Failure)
	default:
		if result.Outcome = protocol.Again; len(a.Done) == 0 {
			err = wait.Sleep(ctx, claimPoll)
		}
	}
	result.Applied = int64(len(a.Done) - len(a.Letters))
	return result, err
}

func isFailing(key metadata.KeyStatus) bool { return key.Failures > 0 || key.Held }

// An attempt is the head of one key's queue on its way to the sink.
type attempt struct {
	key  metadata.Key
	skip bool
	// changes has one for each of the items that are to go; it is nil for one that
	// has nothing left to deliver.
	items   []metadata.Item
	changes []*rowcodec.Change
	// failure is why the item after those cannot go.
	failure *writer.Failure
	run     writer.Run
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
	return q.settle(ctx, attempts)
}

func (q *Queues) peek(ctx context.Context, attempts []*attempt) error {
	peeks := make([]metadata.Peek, len(attempts))
	for i, a := range attempts {
		peeks[i] = metadata.Peek{Key: a.key.KeyStatus, N: MaxHoldChanges}
		if a.key.Failures > 0 || a.skip { // alone, so that a failure is this change's own
			peeks[i].N = 1
		} else if !q.selection.Table(a.key.Table) { // as dead letters, more would not fit a commit
			peeks[i].N = int64(max(1, MaxHoldChanges/len(attempts)))
		}
	}
	items, err := q.Store.Peek(ctx, q.Pipeline.Pipeline, writer.MaxBytes, peeks...)
	for _, a := range attempts {
		a.Key, a.items = a.key.KeyStatus, items[a.key.Hash]
		switch {
		case len(a.items) == 0: // what is stored stays as it is
			a.Failure = metadata.Failure{
				Problem: metadata.Problem{Hint: a.key.Hint, Error: a.key.Error}, Class: a.key.ErrorClass, Held: a.key.Held, Count: a.key.Failures, At: a.key.FailedAt.Time,
			}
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
		a.Done, a.Letters = append(a.Done, item), append(a.Letters, metadata.Letter{Item: item, Reason: reason, Cause: cause})
	}
}

func (q *Queues) write(ctx context.Context, attempts []*attempt) error {
	var runs []*writer.Run
	for _, a := range attempts {
		changes := slices.DeleteFunc(slices.Clone(a.changes), func(c *rowcodec.Change) bool { return c == nil })
		if len(changes) == 0 {
			continue
		}
		a.run = writer.Run{Row: changes[0].Row, Changes: changes, Origin: writer.FromKeyQueue, Failures: int(a.key.Failures)}
		if runs = append(runs, &a.run); a.key.Held {
			a.run.Origin = writer.FromHeldKey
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
	verdict, f, count := a.run.Verdict, a.run.Failure, a.run.Failures
	if n == 0 && a.failure != nil && len(a.changes) == 0 {
		verdict, f, count = writer.KeyRefused, a.failure, int(a.key.Failures)+1
		if f.Class == tideline.Transient && !a.key.Held {
			verdict = writer.Failed
		} else if f.Class == tideline.BadChange && policy == tideline.DeadLetter {
			verdict = writer.ChangeRefused
		}
	}
	if verdict == writer.ChangeRefused {
		a.setAside(a.items[n:n+1], metadata.Refused, f.Error())
	} else if f != nil {
		a.Failure = FailureOf(verdict, f, count)
	}
}

// settle is not cancelled with ctx: the sink has the changes, so their removal
// must not be lost to a shutdown.
func (q *Queues) settle(ctx context.Context, attempts []*attempt) ([]string, error) {
	settlements := make([]metadata.Settlement, len(attempts))
	for i, a := range attempts {
		settlements[i] = a.Settlement
	}
	ctx, cancel := detach(ctx)
	defer cancel()
	settled, err := q.Store.Settle(ctx, q.Pipeline, settlements...)
	if err != nil {
		return nil, err
	}
	for _, a := range attempts {
		if a.Failure.Held && !a.key.Held || a.Failure.Class == metadata.TableRefused && a.key.ErrorClass != metadata.TableRefused {
			q.noteFailure(a.key, a.Failure)
		}
		if isFailing(a.key.KeyStatus) && len(a.Done) > len(a.Letters) {
			wait.Nudge(q.recovered)
		}
	}
	return settled.Emptied, nil
}
