package keyqueue

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/rowcodec"
	"github.com/tideline-cdc/tideline/internal/writer"
)

// This file is what the drainer does to queues, many changes to a commit.

// ReleaseAll is Release for a page of the leading keys, as far as no workflow is
// applying them. It returns how many keys it dealt with, and how many of those
// moved on. With ordered, it does not heed the sink's Retry-After.
func (q *Queues) ReleaseAll(ctx context.Context, keys []metadata.Key, ordered bool) (taken, moved int, err error) {
	var hashes []string
	for bytes := int64(0); taken < min(len(keys), MaxHoldChanges); taken++ {
		if bytes += keys[taken].QueuedBytes; taken > 0 && bytes > writer.MaxBytes {
			break
		}
		if _, busy := q.releasing.LoadOrStore(keys[taken].Hash, true); !busy {
			hashes = append(hashes, keys[taken].Hash)
		}
	}
	defer func() {
		for _, hash := range hashes {
			q.releasing.Delete(hash)
		}
	}()
	claiming, cancel := detach(ctx)
	defer cancel()
	claimed, err := q.Store.ClaimKeys(claiming, q.Pipeline.Term, hashes, q.claimBy(metadata.Drainer, ordered))
	var attempts []*attempt
	for _, key := range claimed {
		if key.Busy.IsZero() {
			attempts = append(attempts, &attempt{key: key.Key})
		}
	}
	if err != nil || len(attempts) == 0 {
		return taken, 0, err
	}
	if _, err := q.apply(ctx, attempts); err != nil {
		return taken, 0, err
	}
	return taken, len(slices.DeleteFunc(attempts, func(a *attempt) bool { return len(a.Done) == 0 })), nil
}

// Retries has a value after an operator's order to try all that is held again.
func (q *Queues) Retries() <-chan struct{} { return q.retries }

// Recovered has a value after a key that was failing has gone through.
func (q *Queues) Recovered() <-chan struct{} { return q.recovered }

// A Page is the head of a table's queue.
type Page struct {
	Queue   metadata.Key
	Changes []*rowcodec.Change
	items   []metadata.Item
	letters []metadata.Letter
}

// ErrEmpty reports that a table has no queue.
var ErrEmpty = errors.New("the table has no queue")

// Head returns the first changes of a table's queue: n of them, or a few more,
// or as many as fill maxBytes.
func (q *Queues) Head(ctx context.Context, table string, n int64, maxBytes int) (*Page, error) {
	queues, err := q.Store.KeysOf(ctx, q.Pipeline.Term, []string{q.Pipeline.TableHash(table)})
	if err != nil {
		return nil, err
	} else if len(queues) == 0 {
		return nil, ErrEmpty
	}
	page := &Page{Queue: queues[0]}
	if !q.selection.Table(table) {
		n = 1 // as dead letters, more would not fit a commit
	}
	items, err := q.Store.Peek(ctx, q.Pipeline.Pipeline, maxBytes, metadata.Peek{Key: page.Queue.KeyStatus, N: n})
	page.items = items[page.Queue.Hash]
	for _, item := range page.items {
		for _, one := range item.Split() {
			change, err := q.decode(one)
			switch {
			case err != nil:
				return nil, err
			case !q.selection.Table(table):
				page.letters = append(page.letters, metadata.Letter{Item: one, Reason: metadata.Skipped, Cause: excluded})
			case change != nil:
				page.Changes = append(page.Changes, change)
			}
		}
	}
	return page, err
}

// Remove takes a page whose changes are handed over out of its queue.
func (q *Queues) Remove(ctx context.Context, page *Page) error {
	_, err := q.settlePage(ctx, metadata.Settlement{Key: page.Queue.KeyStatus, Done: page.items, Letters: page.letters})
	return err
}

// Deal moves a page's changes to their keys' queues, in one commit, and admits
// the keys that had none.
func (q *Queues) Deal(ctx context.Context, page *Page, parent Admit) error {
	var entries []metadata.Entry
	index := make(map[rowcodec.RowID]int)
	for _, change := range page.Changes {
		if _, ok := index[change.Row]; !ok {
			index[change.Row], entries = len(entries), append(entries, q.entryOf(Write{Change: change}))
		}
		entry := &entries[index[change.Row]]
		entry.Items = append(entry.Items, metadata.ItemOf(&change.Change))
	}
	settled, err := q.settlePage(ctx, metadata.Settlement{Key: page.Queue.KeyStatus, Done: page.items, Letters: page.letters, Moved: entries})
	if err == nil {
		q.TryAdmit(settled.Begun, parent)
	}
	return err
}

// MayDeal reports whether a table's keys have room for another page.
func (q *Queues) MayDeal(table string) bool {
	return q.Waiting(table) < MostWaiting/2 && !q.isTableHeld(table)
}

// MarkTable records why the sink refuses a table, or with nil, that it no longer does.
func (q *Queues) MarkTable(ctx context.Context, page *Page, f *writer.Failure) error {
	settlement := metadata.Settlement{Key: page.Queue.KeyStatus}
	if f != nil {
		page.Queue.Failures++
		settlement.Failure = FailureOf(writer.TableRefused, f, int(page.Queue.Failures))
	}
	_, err := q.settlePage(ctx, settlement)
	return err
}

func (q *Queues) settlePage(ctx context.Context, settlement metadata.Settlement) (metadata.Settled, error) {
	ctx, cancel := detach(ctx)
	defer cancel()
	settled, err := q.Store.Settle(ctx, q.Pipeline, settlement)
	if err == nil {
		q.note(settled.Touched, nil)
	}
	return settled, err
}

// Neglected returns the healthy keys that nothing has visited for a while, oldest first.
func Neglected(keys []metadata.Key, since time.Time) []metadata.Key {
	keys = slices.DeleteFunc(slices.Clone(keys), func(key metadata.Key) bool {
		return key.IsTable() || isFailing(key.KeyStatus) || key.VisitedAt.After(since)
	})
	slices.SortFunc(keys, func(a, b metadata.Key) int { return a.Oldest.Compare(b.Oldest) })
	return keys
}
