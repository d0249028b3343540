package verify

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// These bound a run's memory.
const (
	// A batch is the rows that are compared at once.
	batchRows  = 512
	batchBytes = 4 << 20
	// Each page is a read of its own, so that a table of any size can be read
	// within version retention.
	pageRows = 5000
	// Suspects are gathered since deciding on any number of them takes one
	// wait for the pipeline. A page can add its rows on top.
	maxSuspects = 50_000
)

// weight is the share of batchBytes that a row takes.
func weight(size int) int { return max(size, batchBytes/batchRows) }

// A suspect is a row that did not match at first sight.
type suspect struct {
	table *schema.Table
	key   tideline.Key
	id    rowcodec.RowID
	size  int
}

func (r *run) suspect(table *schema.Table, key tideline.Key, size int) {
	if id := rowcodec.RowOf(table.Name, key.String()); !r.pending[id] {
		r.pending[id] = true
		r.suspects = append(r.suspects, suspect{table, key, id, size})
	}
}

func (r *run) settleIfFull(ctx context.Context) error {
	if len(r.suspects) < maxSuspects {
		return nil
	}
	return r.resolveSuspects(ctx)
}

// scanSource suspects the source's rows that the target lacks or holds
// otherwise, and returns how many rows it read.
func (r *run) scanSource(ctx context.Context, table schema.Table) (rows int64, err error) {
	var total int64
	if r.Progress != nil {
		total, err = r.Source.Count(ctx, table.Name)
		if err != nil {
			return 0, err
		}
	}
	var (
		batch []rowcodec.Change
		last  tideline.Key
		bytes int
	)
	if r.Audit != nil {
		last = r.Audit.After
	}
	flush := func() error {
		if err := r.pace(ctx, len(batch)); err != nil {
			return err
		}
		err := r.compareBatch(ctx, &table, batch)
		rows += int64(len(batch))
		r.progress(table.Name+": source", rows, max(rows, total))
		batch, bytes = nil, 0
		return err
	}
	for before := int64(-pageRows); rows-before == pageRows; {
		before = rows
		err := r.Source.Page(ctx, table, last, pageRows, r.summary.AsOf, func(row rowcodec.Change) error {
			batch = append(batch, row)
			last = row.Key
			bytes = bytes + weight(row.Size())
			if bytes < batchBytes {
				return nil
			}
			return flush()
		})
		if err == nil {
			err = flush()
		}
		if err == nil {
			err = r.settleIfFull(ctx)
		}
		if err == nil {
			err = r.checkpoint(ctx, last)
		}
		if err != nil {
			return rows, err
		}
	}
	return rows, nil
}

func (r *run) compareBatch(ctx context.Context, table *schema.Table, batch []rowcodec.Change) error {
	keys := make([]tideline.Key, len(batch))
	for i := range batch {
		keys[i] = batch[i].Key
	}
	stored, err := r.readTarget(ctx, table, keys)
	if err != nil {
		return err
	}
	for i, row := range batch {
		if row.New != nil { // or the pipeline's filter leaves the row out
			r.summary.Rows++
		}
		if kind, _ := r.compare(table, row.New, stored[i]); kind != "" || shape.IsUndecided(&row.Change) {
			r.suspect(table, row.Key, row.Size())
		}
	}
	return nil
}

// compare returns no kind for a row that is right. values is nil if the source
// has no such row, or the pipeline's filter leaves it out.
func (r *run) compare(table *schema.Table, values tideline.Values, stored sink.Row) (Kind, []string) {
	switch {
	case r.Audit != nil && r.Audit.OnlyWritten && stored.Version.IsZero():
		return "", nil
	case values == nil && stored.Found:
		return Extra, nil
	case values == nil:
		return "", nil
	case !stored.Found:
		return Missing, nil
	}
	want, got := maps.Collect(values.All()), maps.Collect(stored.Values.All())
	var columns []string
	for _, column := range table.Columns {
		if !table.IsKey(column.Name) &&
			!r.Target.Equal(column.Type, orNull(want[column.Name]), orNull(got[column.Name])) {
			columns = append(columns, column.Name)
		}
	}
	if columns == nil {
		return "", nil
	}
	return Differing, columns
}

func orNull(value json.RawMessage) json.RawMessage {
	if value == nil {
		return replica.Null
	}
	return value
}

// scanTarget suspects the target's rows that the source lacks.
func (r *run) scanTarget(ctx context.Context, table schema.Table, expected int64) error {
	var keys []tideline.Key
	var rows int64
	flush := func() error {
		if err := r.pace(ctx, len(keys)); err != nil {
			return err
		}
		err := r.suspectAbsent(ctx, &table, keys)
		rows, keys = rows+int64(len(keys)), nil
		r.progress(table.Name+": target", rows, max(rows, expected))
		if err != nil {
			return err
		}
		return r.settleIfFull(ctx)
	}
	for key, err := range r.Target.Keys(ctx, table) {
		if stray, ok := errors.AsType[*sink.StrayRow](err); ok {
			r.countForeign()
			err = r.report(Finding{
				Kind: Extra, Table: table.Name, Key: tideline.Values("{}"), ID: stray.ID,
				Reason: "its ID is no key of the table, so no repair reaches it; remove it yourself",
			})
		} else {
			keys = append(keys, key)
			if err == nil && len(keys) == batchRows {
				err = flush()
			}
		}
		if err != nil {
			return err
		}
	}
	return flush()
}

func (r *run) suspectAbsent(ctx context.Context, table *schema.Table, keys []tideline.Key) error {
	narrow := *table
	if len(table.PrimaryKey) > 0 { // a read needs a column
		narrow.Columns = table.KeyColumns()
	}
	rows, err := r.readSource(ctx, narrow, keys, r.summary.AsOf)
	for i, row := range rows {
		if row.New == nil {
			r.suspect(table, keys[i], 0)
		}
	}
	return err
}

// readSource returns each key's row, which has no New if the replica should lack it.
func (r *run) readSource(
	ctx context.Context, table schema.Table, keys []tideline.Key, at time.Time,
) ([]tideline.Change, error) {
	// A target may spell a key otherwise than the source; their paths agree.
	paths, err := replica.Paths(keys)
	if err != nil || len(keys) == 0 {
		return nil, err
	}
	found := make(map[string]tideline.Change, len(keys))
	_, err = r.Source.Lookup(ctx, table, keys, at, func(row rowcodec.Change) error {
		path, err := replica.EncodeKey(row.Key)
		found[path] = row.Change
		return err
	})
	if err != nil {
		return nil, err
	}
	rows := make([]tideline.Change, len(keys))
	for i, path := range paths {
		rows[i] = found[path]
	}
	return rows, nil
}

func (r *run) readTarget(ctx context.Context, table *schema.Table, keys []tideline.Key) ([]sink.Row, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	rows, err := r.Target.Lookup(ctx, *table, keys)
	if err != nil {
		return nil, fmt.Errorf("read the target: %w", err)
	}
	return rows, nil
}
