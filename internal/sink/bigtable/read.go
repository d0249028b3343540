package bigtable

import (
	"context"
	"encoding/json"
	"iter"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/bigtable"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
)

// maxReadBytes of row keys keep a request under Bigtable's 512 KiB for a read.
const maxReadBytes = 256 << 10

// read returns the rows that exist, by key.
func (s *Sink) read(ctx context.Context, keys []string, filter bigtable.Filter) (map[string]bigtable.Row, error) {
	rows := make(map[string]bigtable.Row, len(keys))
	for _, run := range replica.Split(keys, maxReadBytes, func(key string) int { return len(key) + 3 }) {
		err := s.table.ReadRows(ctx, bigtable.RowList(run), func(row bigtable.Row) bool {
			rows[row.Key()] = row
			return true
		}, bigtable.RowFilter(filter))
		if err != nil {
			return nil, err
		}
	}
	return rows, nil
}

// versionIn returns the row's version and the cell that spells it, if any.
func versionIn(row bigtable.Row) (replica.Version, []byte, error) {
	cells := slices.Concat(row[liveFamily], row[deletedFamily])
	if len(cells) == 0 {
		return replica.Version{}, nil, nil
	}
	version, err := replica.ParseVersion(string(cells[0].Value))
	return version, cells[0].Value, err
}

// Equal implements [sink.Replica].
func (*Sink) Equal(t tideline.Type, source, stored json.RawMessage) bool {
	return replica.Equal(t, source, stored, time.Nanosecond)
}

// Lookup implements [sink.Replica].
func (s *Sink) Lookup(ctx context.Context, table schema.Table, keys []tideline.Key) ([]sink.Row, error) {
	paths, err := replica.Paths(keys)
	if err != nil {
		return nil, err
	}
	for i, path := range paths {
		paths[i] = prefix(s.rename.Target(table.Name)) + path
	}
	possible := slices.DeleteFunc(slices.Clone(paths), func(key string) bool { return len(key) > maxKeyBytes })
	stored, err := s.read(ctx, possible, bigtable.LatestNFilter(1))
	if err != nil && status.Code(err) != codes.NotFound {
		return nil, s.resource.ClassifyCheck(err)
	}
	found := make([]sink.Row, len(keys))
	for i, path := range paths {
		version, _, err := versionIn(stored[path])
		if err != nil {
			return nil, err
		}
		cells := stored[path][dataFamily]
		found[i] = sink.Row{Found: s.exists(stored[path]), Version: version.Time}
		if found[i].Found {
			found[i].Values = replica.ValuesOf(table, func(column tideline.Column) json.RawMessage {
				j := slices.IndexFunc(cells, func(c bigtable.ReadItem) bool {
					return c.Column == dataFamily+":"+column.Name
				})
				if j >= 0 {
					return decode(column.Type, cells[j].Value)
				}
				return nil
			})
		}
	}
	return found, nil
}

// bounds returns the prefix of a table's row keys, and a key that all of them sort before.
func (s *Sink) bounds(table schema.Table) (start, end string) {
	start = prefix(s.rename.Target(table.Name))
	return start, strings.TrimSuffix(start, replica.Separator) + string(replica.Separator[0]+1)
}

// Keys implements [sink.Replica].
func (s *Sink) Keys(ctx context.Context, table schema.Table) iter.Seq2[tideline.Key, error] {
	return func(yield func(tideline.Key, error) bool) {
		start, end := s.bounds(table)
		columns := table.KeyColumns()
		for from := start; ; {
			var page []bigtable.Row
			err := s.table.ReadRows(ctx, bigtable.NewRange(from, end), func(row bigtable.Row) bool {
				page = append(page, row)
				return true
			}, bigtable.RowFilter(presence), bigtable.LimitRows(replica.KeysPerPage))
			if err != nil && status.Code(err) != codes.NotFound {
				yield(nil, s.resource.ClassifyCheck(err))
				return
			}
			for _, row := range page {
				if s.exists(row) && !yield(replica.DecodeKey(columns, strings.TrimPrefix(row.Key(), start))) {
					return
				}
			}
			if len(page) < replica.KeysPerPage {
				return
			}
			from = page[len(page)-1].Key() + "\x00"
		}
	}
}
