package metadata

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/tideline-cdc/tideline/internal/store/rowstore"
)

// This file replaces stored changes where they are. Each commit is made only while
// the fact on which its caller relies is unchanged.

// What one commit rewrites, unless a single item is larger. An item has at least
// 300 bytes and takes 9 of Spanner's 80,000 mutations; a dead letter takes 11.
const (
	rewriteBytes = 1 << 20
	rewriteRows  = 500
)

// ErrFactChanged reports that a fact is no longer what its reader saw.
var ErrFactChanged = errors.New("another worker or command has changed the pipeline meanwhile")

// A Fact is a named text that lasts until its pipeline is deleted. One that was
// never stored has no Value.
type Fact struct{ Name, Value string }

// Fact returns a pipeline's fact.
func (s *Store) Fact(ctx context.Context, pipeline, name string) (Fact, error) {
	value, _, err := readFact(ctx, s.db.Snapshot(), pipeline, name)
	return Fact{name, value}, err
}

// ReplaceFact gives a fact another value, or returns [ErrFactChanged].
func (s *Store) ReplaceFact(ctx context.Context, term Term, old Fact, value string) error {
	return s.relyingOn(ctx, term, old, func(_ context.Context, txn rowstore.Txn) error {
		return writeFact(txn, term.Pipeline, old.Name, value)
	})
}

func (s *Store) relyingOn(
	ctx context.Context, term Term, basis Fact, fn func(context.Context, rowstore.Txn) error,
) error {
	return s.fenced(ctx, term, func(ctx context.Context, txn rowstore.Txn) error {
		value, _, err := readFact(ctx, txn, term.Pipeline, basis.Name)
		if err != nil {
			return err
		} else if value != basis.Value {
			return ErrFactChanged
		}
		return fn(ctx, txn)
	})
}

// A Rewriter returns an item's new Data, which must have as many changes.
type Rewriter func(context.Context, Item) ([]byte, error)

// RewriteQueues passes what the keys' queues have through rewrite.
func (s *Store) RewriteQueues(ctx context.Context, term Term, basis Fact, keys []Key, rewrite Rewriter) error {
	for some := range slices.Chunk(keys, rewriteRows) {
		var rest []Peek
		for _, key := range some {
			rest = append(rest, Peek{Key: key.KeyStatus, N: key.Depth()})
		}
		for len(rest) > 0 {
			if err := s.rewriteHeads(ctx, term, basis, rest, rewrite); err != nil {
				return err
			}
			rest = slices.DeleteFunc(rest, func(p Peek) bool { return p.N <= 0 })
		}
	}
	return nil
}

// advance leaves out the first n changes.
func (p *Peek) advance(n int64) { p.Key.Head, p.N = p.Key.Head+n, p.N-n }

// A place is where an item is stored.
type place struct {
	KeyHash string
	Seq     int64
}

// rewriteHeads makes one commit, and advances the peeks past what that covers.
func (s *Store) rewriteHeads(ctx context.Context, term Term, basis Fact, peeks []Peek, rewrite Rewriter) error {
	items, err := s.Peek(ctx, term.Pipeline, rewriteBytes, peeks...)
	if err != nil {
		return err
	} else if len(items) == 0 {
		return s.followHeads(ctx, term.Pipeline, peeks)
	}
	changed := make(map[place]Item)
	for i := range peeks {
		peek := &peeks[i]
		for _, item := range items[peek.Key.Hash] {
			data, err := rewrite(ctx, item)
			if err != nil {
				return err
			}
			if !slices.Equal(data, item.Data) {
				item.Data = data
				changed[place{peek.Key.Hash, peek.Key.Head}] = item
			}
			peek.advance(item.Len())
		}
	}
	if len(changed) == 0 {
		return nil
	}
	return s.relyingOn(ctx, term, basis, func(ctx context.Context, txn rowstore.Txn) error {
		return replaceItems(ctx, txn, term.Pipeline, changed)
	})
}

// followHeads advances peeks past what has left their queues since they were listed.
func (s *Store) followHeads(ctx context.Context, pipeline string, peeks []Peek) error {
	var hashes []string
	for _, peek := range peeks {
		hashes = append(hashes, peek.Key.Hash)
	}
	now, err := s.KeyStatuses(ctx, pipeline, hashes)
	for i, peek := range peeks {
		if moved := now[peek.Key.Hash].Head - peek.Key.Head; moved > 0 {
			peeks[i].advance(moved)
		} else {
			peeks[i].N = 0
		}
	}
	return err
}

// replaceItems goes by the sizes that are stored now, since another worker may have done the same.
func replaceItems(ctx context.Context, txn rowstore.Txn, pipeline string, items map[place]Item) error {
	type piece struct {
		KeyHash string
		Seq     int64
		Data    []byte
	}
	var prefixes []rowstore.KeySet
	var hashes []string
	for at := range items {
		prefixes = append(prefixes, rowstore.Prefix{pipeline, at.KeyHash, at.Seq})
		hashes = append(hashes, at.KeyHash)
	}
	slices.Sort(hashes)
	queues, err := lockQueues(ctx, txn, pipeline, slices.Compact(hashes))
	if err != nil {
		return err
	}
	sizes := make(map[place]int)
	err = each(ctx, forUpdate{txn}, queueTable, rowstore.Union(prefixes), 0, func(p piece) error {
		sizes[place{p.KeyHash, p.Seq}] += len(p.Data)
		return nil
	})
	if err != nil {
		return err
	}
	var mutations []rowstore.Mutation
	growth := make(map[string]int64)
	for at, size := range sizes {
		mutations = append(mutations, rowstore.Delete(queueTable, rowstore.Prefix{pipeline, at.KeyHash, at.Seq}))
		// A queue that ends just before the item makes its rows.
		before := queue{KeyStatus: KeyStatus{Hash: at.KeyHash, Tail: at.Seq}}
		mutations = before.append(mutations, pipeline, items[at])
		growth[at.KeyHash] += int64(len(items[at].Data) - size)
	}
	for hash, bytes := range growth {
		mutations = append(mutations, updateKey(pipeline, hash, cells{"QueuedBytes": queues[hash].QueuedBytes + bytes}))
	}
	return txn.Write(mutations...)
}

// ForgetErrors leaves of each queue's error only the hint, which has no row data.
func (s *Store) ForgetErrors(ctx context.Context, term Term, basis Fact, keys []Key) error {
	keys = slices.DeleteFunc(slices.Clone(keys), func(key Key) bool { return key.Error == key.Hint })
	for some := range slices.Chunk(keys, rewriteRows) {
		err := s.relyingOn(ctx, term, basis, func(ctx context.Context, txn rowstore.Txn) error {
			queues, err := lockQueues(ctx, txn, term.Pipeline, HashesOf(some))
			if err != nil {
				return err
			}
			var mutations []rowstore.Mutation
			for hash, q := range queues {
				mutations = append(mutations, updateKey(term.Pipeline, hash, cells{"Error": q.Hint}))
			}
			return txn.Write(mutations...)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// RewriteDeadLetters passes the letters' changes through rewrite, and stores each
// with the description given. One for which rewrite returns nil is deleted.
func (s *Store) RewriteDeadLetters(
	ctx context.Context, term Term, basis Fact, letters []DeadLetter, rewrite Rewriter,
) error {
	for len(letters) > 0 {
		batch := make(map[string]storedLetter)
		for bytes := 0; len(letters) > 0 && len(batch) < rewriteRows && bytes < rewriteBytes; letters = letters[1:] {
			_, item, err := s.DeadLetter(ctx, term.Pipeline, letters[0].ID)
			if errors.Is(err, ErrNotFound) {
				continue
			} else if err != nil {
				return err
			}
			data, err := rewrite(ctx, item)
			if err != nil {
				return err
			}
			batch[letters[0].ID] = storedLetter{letters[0], data}
			bytes += len(data)
		}
		err := s.relyingOn(ctx, term, basis, func(ctx context.Context, txn rowstore.Txn) error {
			return replaceDeadLetters(ctx, txn, term.Pipeline, batch)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// replaceDeadLetters passes over those that have been redriven or purged meanwhile.
func replaceDeadLetters(ctx context.Context, txn rowstore.Txn, pipeline string, letters map[string]storedLetter) error {
	existing, err := existingDeadLetters(ctx, forUpdate{txn}, pipeline, slices.Collect(maps.Keys(letters)))
	if err != nil {
		return err
	}
	var mutations []rowstore.Mutation
	var deleted int64
	for _, id := range existing {
		mutations = letters[id].replace(mutations, pipeline)
		if letters[id].Data == nil {
			deleted++
		}
	}
	if err := countDeadLetters(ctx, txn, pipeline, -deleted); err != nil {
		return err
	}
	return txn.Write(mutations...)
}
