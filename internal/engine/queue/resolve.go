package queue

import (
	"context"
	"slices"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/engine/write"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// This file turns queued items into changes. A repair's is its row as the source
// has it now.

// decode returns nil for an item of which the present filters leave nothing.
func decode(item metadata.Item) (*rowcodec.Change, error) {
	change, err := item.Change()
	if err != nil {
		return nil, sink.NeedsOperator(err, "a change in the metadata database is damaged")
	}
	if shape.IsWithdrawn(&change) && !item.Repair {
		return nil, nil
	}
	return &rowcodec.Change{Change: change, Row: rowcodec.RowOf(change.Table, change.Key.String())}, nil
}

// resolve gives each attempt the changes of its leading items, as far as they can be had.
func (q *Queues) resolve(ctx context.Context, attempts []*attempt) {
	for _, a := range attempts {
		for _, item := range a.items {
			change, err := decode(item)
			if err != nil {
				a.failure = &write.Failure{SinkError: sink.Classify(err)}
				break
			}
			a.changes = append(a.changes, change)
		}
	}
	for table, repairing := range repairsByTable(attempts, func(a *attempt) int { return len(a.changes) }) {
		var rows []tideline.Change
		f := q.Writer.Use(ctx, func(ctx context.Context, _ tideline.Sink) (err error) {
			rows, err = q.Source.ReadRows(ctx, table, KeysOf(changesOf(repairing)))
			if err == nil && q.Pipeline.IsTransactional() {
				err = q.Store.NoteReadAhead(ctx, q.Pipeline.Term, rows[0].CommitTime)
			}
			return err
		})
		for i, r := range repairing {
			if f != nil {
				r.changes, r.failure = r.changes[:r.first], f
				continue
			}
			for j, item := range r.items[:len(r.changes)] {
				if item.Repair {
					r.changes[j].Change = rows[i]
				}
			}
		}
	}
}

// A repair is an attempt with the place of its first item that is one.
type repair struct {
	*attempt
	first int
}

// repairsByTable looks at each attempt's first n items.
func repairsByTable(attempts []*attempt, n func(*attempt) int) map[string][]repair {
	repairs := make(map[string][]repair)
	for _, a := range attempts {
		if i := slices.IndexFunc(a.items[:n(a)], func(item metadata.Item) bool { return item.Repair }); i >= 0 {
			repairs[a.key.Table] = append(repairs[a.key.Table], repair{a, i})
		}
	}
	return repairs
}

func changesOf(repairs []repair) (changes []*rowcodec.Change) {
	for _, r := range repairs {
		changes = append(changes, r.changes[r.first])
	}
	return changes
}

// KeysOf returns each change's key.
func KeysOf(changes []*rowcodec.Change) []tideline.Key {
	keys := make([]tideline.Key, len(changes))
	for i, change := range changes {
		keys[i] = change.Key
	}
	return keys
}

// QueueRepairs has rows written again through their keys' queues.
func (q *Queues) QueueRepairs(ctx context.Context, rows []*rowcodec.Change) error {
	// A queue's head must be no later than the changes behind it, or they would count as delivered.
	p, err := q.Store.Pipeline(ctx, q.Pipeline.Pipeline)
	if err != nil {
		return err
	}
	for page := range slices.Chunk(rows, commitChanges) {
		entries := make([]metadata.Entry, len(page))
		for i, row := range page {
			entries[i] = q.entryOf(Write{Change: row})
			item := metadata.ItemOf(&tideline.Change{
				ID: "repair-" + entries[i].Hash, Table: row.Table, Key: row.Key, Columns: row.Columns,
				Op: tideline.Update, Partial: true, New: tideline.Values("{}"), CommitTime: p.Watermark,
			})
			item.Repair = true
			entries[i].Items = []metadata.Item{item}
		}
		if err := q.Store.EnqueueRepairs(ctx, p.Pipeline, entries); err != nil {
			return err
		}
	}
	_, err = q.Recount(ctx)
	return err
}

// Overtaken reports, for each row that was read from one table, whether a replica
// has a later change of it.
func (q *Queues) Overtaken(ctx context.Context, read []*rowcodec.Change) ([]bool, *write.Failure) {
	table := schema.Table{Name: read[0].Table, Columns: read[0].Columns}
	for _, part := range read[0].Key {
		table.PrimaryKey = append(table.PrimaryKey, part.Name)
	}
	overtaken := make([]bool, len(read))
	return overtaken, q.Writer.Use(ctx, func(ctx context.Context, opened tideline.Sink) error {
		replica, ok := opened.(sink.Replica)
		if !ok {
			return nil
		}
		stored, err := replica.Lookup(ctx, table, KeysOf(read))
		for i, row := range stored {
			overtaken[i] = row.Version.After(read[i].CommitTime)
		}
		return err
	})
}

// undoOvertaken keeps in its queue a repair that a later change may have got
// ahead of, since the sink then ignored the repair as stale. That happens until
// a reader has noticed the key's queue.
func (q *Queues) undoOvertaken(ctx context.Context, attempts []*attempt) {
	delivered := func(a *attempt) int { return min(max(len(a.Done)-len(a.Letters), 0), len(a.changes)) }
	for _, repaired := range repairsByTable(attempts, delivered) {
		overtaken, f := q.Overtaken(ctx, changesOf(repaired))
		for i, r := range repaired {
			if f != nil {
				r.Done = r.Done[:r.first]
				r.Letters = nil
				r.Failure = FailureOf(write.Failed, f, int(r.key.Failures)+1)
			} else if overtaken[i] {
				r.Done = r.Done[:r.first]
				r.Letters = nil
				r.Failure = metadata.Failure{}
			}
		}
	}
}
