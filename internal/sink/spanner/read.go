package spanner

import (
	"context"
	"encoding/json"
	"errors"
	"iter"
	"slices"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
)

// A reader is a transaction of either kind.
type reader interface {
	Read(ctx context.Context, table string, keys spanner.KeySet, columns []string) *spanner.RowIterator
}

func readVersions(
	ctx context.Context, tx reader, digests []replica.Digest,
) (map[replica.Digest]replica.Version, error) {
	keys := make([]spanner.Key, len(digests))
	for i := range digests {
		keys[i] = spanner.Key{digests[i][:]}
	}
	stored := make(map[replica.Digest]replica.Version, len(digests))
	err := tx.Read(ctx, schema.VersionsTable, spanner.KeySetFromKeys(keys...), versionColumns[:2]).
		Do(func(row *spanner.Row) error {
			var digest []byte
			var text string
			err := row.Columns(&digest, &text)
			if err == nil {
				stored[replica.Digest(digest)], err = replica.ParseVersion(text)
			}
			return err
		})
	return stored, err
}

// readRows returns the rows that exist and are not marked as deleted, by encoded
// key, with their key columns and the extra ones.
func (s *Sink) readRows(
	ctx context.Context, tx reader, table *catalog.Table, keys []tideline.Key, extra []string,
) (map[string]*spanner.Row, error) {
	var wanted []spanner.Key
	for _, key := range keys {
		values, err := encodeKey(table, key)
		if err == nil {
			wanted = append(wanted, keyOf(values))
		} else if !sink.IsBadChange(err) { // a key that the target cannot hold is not there
			return nil, err
		}
	}
	rows := make(map[string]*spanner.Row, len(wanted))
	if len(wanted) == 0 {
		return rows, nil
	}
	columns := make([]tideline.Column, len(keys[0]))
	for i, part := range keys[0] {
		columns[i] = part.Column
	}
	err := tx.Read(ctx, table.Stored, spanner.KeySetFromKeys(wanted...), s.withKey(table, extra)).
		Do(func(row *spanner.Row) error {
			if s.isMarked(table, row) {
				return nil
			}
			path, err := replica.EncodeKey(keyIn(table, row, columns))
			rows[path] = row
			return err
		})
	return rows, err
}

// withKey returns the columns to read, of which there must be at least one.
func (s *Sink) withKey(table *catalog.Table, extra []string) []string {
	names := slices.Concat(table.KeyOrder, extra)
	if mark := table.Column(replica.DeletedAt.Name); s.softDelete && mark != nil && !slices.Contains(names, mark.Name) {
		names = append(names, mark.Name)
	}
	if len(names) == 0 {
		return []string{table.Columns[0].Name}
	}
	return names
}

func (s *Sink) isMarked(table *catalog.Table, row *spanner.Row) bool {
	return s.softDelete && !replica.IsNull(valueIn(table, row, replica.DeletedAt))
}

func keyIn(table *catalog.Table, row *spanner.Row, columns []tideline.Column) tideline.Key {
	key := make(tideline.Key, len(columns))
	for i, column := range columns {
		key[i] = replica.Cell{Column: column, Value: valueIn(table, row, column)}
	}
	return key
}

func valueIn(table *catalog.Table, row *spanner.Row, source tideline.Column) json.RawMessage {
	if column := table.Column(source.Name); column != nil {
		if i, err := row.ColumnIndex(column.Name); err == nil {
			return decode(source.Type, row.ColumnValue(i))
		}
	}
	return replica.Null
}

// Equal implements [sink.Replica].
func (*Sink) Equal(t tideline.Type, source, stored json.RawMessage) bool {
	return replica.Equal(t, source, stored, time.Nanosecond)
}

// Lookup implements [sink.Replica].
func (s *Sink) Lookup(ctx context.Context, table schema.Table, keys []tideline.Key) ([]sink.Row, error) {
	found, err := s.lookup(ctx, table, keys)
	return found, s.database.ClassifyCheck(err)
}

func (s *Sink) lookup(ctx context.Context, table schema.Table, keys []tideline.Key) ([]sink.Row, error) {
	name := s.rename.Target(table.Name)
	paths, err := replica.Paths(keys)
	if err != nil || len(keys) == 0 {
		return nil, err
	}
	found := make([]sink.Row, len(keys))
	target, targetErr := s.catalog.Describe(ctx, name)
	versions, versionsErr := s.catalog.Describe(ctx, schema.VersionsTable)
	if err := errors.Join(targetErr, versionsErr); err != nil || target == nil && versions == nil {
		return found, err
	}
	c, err := s.database.connect(ctx)
	if err != nil {
		return nil, err
	}
	// Two reads at one timestamp, since the emulator fails a read-only
	// transaction if others begin meanwhile.
	tx := c.Single()
	if versions != nil {
		digests := make([]replica.Digest, len(paths))
		for i, path := range paths {
			digests[i] = replica.DigestOf(s.env.Pipeline, name, path)
		}
		stored, err := readVersions(ctx, tx, digests)
		if err != nil {
			return nil, err
		}
		for i, digest := range digests {
			found[i].Version = stored[digest].Time
		}
		at, err := tx.Timestamp()
		if err != nil {
			return nil, err
		}
		tx = c.Single().WithTimestampBound(spanner.ReadTimestamp(at))
	}
	if target == nil {
		return found, nil
	}
	return found, s.fillRows(ctx, tx, table, target, keys, paths, found)
}

func (s *Sink) fillRows(
	ctx context.Context,
	tx reader,
	table schema.Table,
	target *catalog.Table,
	keys []tideline.Key,
	paths []string,
	found []sink.Row,
) error {
	var extra []string
	for _, source := range table.Columns {
		if column := target.Column(source.Name); column != nil && !column.Key {
			extra = append(extra, column.Name)
		}
	}
	rows, err := s.readRows(ctx, tx, target, keys, extra)
	for i, path := range paths {
		if row := rows[path]; row != nil {
			found[i].Found = true
			found[i].Values = replica.ValuesOf(table, func(column tideline.Column) json.RawMessage {
				return valueIn(target, row, column)
			})
		}
	}
	return err
}

// Keys implements [sink.Replica].
func (s *Sink) Keys(ctx context.Context, table schema.Table) iter.Seq2[tideline.Key, error] {
	return func(yield func(tideline.Key, error) bool) {
		target, err := s.catalog.Describe(ctx, s.rename.Target(table.Name))
		columns := table.KeyColumns()
		for from := spanner.AllKeys(); err == nil && target != nil && from != nil; {
			var page []*spanner.Row
			page, from, err = s.readPage(ctx, target, from)
			for _, row := range page {
				if !s.isMarked(target, row) && !yield(keyIn(target, row, columns), nil) {
					return
				}
			}
		}
		if err != nil {
			yield(nil, s.database.ClassifyCheck(err))
		}
	}
}

// readPage returns the first rows of a range, and the rest of the range if there
// may be more. One read of a whole table would outlast its timestamp, which
// Spanner keeps for an hour by default.
func (s *Sink) readPage(
	ctx context.Context, table *catalog.Table, from spanner.KeySet,
) (page []*spanner.Row, rest spanner.KeySet, err error) {
	c, err := s.database.connect(ctx)
	if err != nil {
		return nil, nil, err
	}
	err = c.Single().ReadWithOptions(ctx, table.Stored, from,
		s.withKey(table, nil), &spanner.ReadOptions{Limit: replica.KeysPerPage}).
		Do(func(row *spanner.Row) error {
			page = append(page, row)
			return nil
		})
	if err != nil || len(page) < replica.KeysPerPage {
		return page, nil, err
	}
	last := make([]*structpb.Value, len(table.KeyOrder))
	for i := range last {
		last[i] = page[len(page)-1].ColumnValue(i)
	}
	return page, spanner.KeyRange{Start: keyOf(last), End: spanner.Key{}, Kind: spanner.OpenClosed}, nil
}
