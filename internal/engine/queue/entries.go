package queue

import (
	"iter"
	"time"

	"github.com/tideline-cdc/tideline/internal/engine/write"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// What one commit appends to queues, unless a single change is larger. A change
// with a new key costs 30 of Spanner's 80,000 mutations; a table's go in pages.
const (
	commitChanges = 500
	commitBytes   = 4 << 20
)

// A Write is a change on its way to a queue.
type Write struct {
	*rowcodec.Change
	Route metadata.Route
	// Failure and ForWorkflow are as in [metadata.Entry].
	Failure     *metadata.Failure
	ForWorkflow bool
}

// Commits cuts writes into the entries of one commit each, and says which is the last.
func (q *Queues) Commits(writes []Write) iter.Seq2[[]metadata.Entry, bool] {
	return func(yield func([]metadata.Entry, bool) bool) {
		for len(writes) > 0 {
			var entries []metadata.Entry
			index := make(map[rowcodec.RowID]int)
			for n, bytes := 0, 0; len(writes) > 0 && n < commitChanges && bytes < commitBytes; writes = writes[1:] {
				w := writes[0]
				queue := rowcodec.RowOf(w.Table, "")
				if w.Route != metadata.ToTable {
					queue, n = w.Row, n+1
				}
				i, ok := index[queue]
				if !ok {
					i = len(entries)
					index[queue] = len(entries)
					entries = append(entries, q.entryOf(w))
				}
				entries[i].Items = append(entries[i].Items, metadata.ItemOf(&w.Change.Change))
				bytes = bytes + w.Size()
			}
			if !yield(entries, len(writes) == 0) {
				return
			}
		}
	}
}

func (q *Queues) entryOf(w Write) metadata.Entry {
	entry := metadata.Entry{Table: w.Table, Route: w.Route, ForWorkflow: w.ForWorkflow}
	if w.Route != metadata.ToTable {
		entry.Hash, entry.KeyJSON = q.Pipeline.KeyHash(w.Row), w.Key.String()
	}
	if w.Failure != nil {
		entry.Failure = *w.Failure
	}
	return entry
}

// FailureOf returns the state of a queue whose first change has had the verdict.
func FailureOf(verdict write.Verdict, f *write.Failure, count int) metadata.Failure {
	state := metadata.Failure{
		Problem: f.Problem(),
		Class:   f.Class,
		Held:    verdict == write.KeyRefused,
		Count:   max(int64(count), 1),
		At:      time.Now(),
	}
	switch {
	case verdict == write.TableRefused:
		state.Class = metadata.TableRefused
	case verdict == write.Suspected:
		state.Class = metadata.Suspected
	case f.RetryAfter > 0:
		state.NotBefore = state.At.Add(f.RetryAfter)
	}
	return state
}
