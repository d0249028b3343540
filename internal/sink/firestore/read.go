package firestore

import (
	"context"
	"encoding/json"
	"iter"
	"path"
	"slices"
	"time"

	"cloud.google.com/go/firestore/apiv1/firestorepb"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
)

// Equal implements [sink.Replica].
func (*Sink) Equal(t tideline.Type, source, stored json.RawMessage) bool {
	return replica.Equal(t, source, stored, time.Microsecond)
}

// Lookup implements [sink.Replica].
func (s *Sink) Lookup(ctx context.Context, table schema.Table, keys []tideline.Key) ([]sink.Row, error) {
	target := s.rename.Target(table.Name)
	ids, err := replica.Paths(keys)
	if err != nil {
		return nil, err
	}
	found := make([]sink.Row, 0, len(keys))
	for run := range slices.Chunk(ids, rowsPerRead) {
		var names []string
		for _, id := range run {
			names = append(names, s.versionName(target, id))
			if fits(target, id) {
				names = append(names, s.documentName(target, id))
			}
		}
		slices.Sort(names)
		stored, err := s.get(ctx, slices.Compact(names))
		if err != nil {
			return nil, s.resource.ClassifyCheck(err)
		}
		for _, id := range run {
			version, err := versionIn(stored[s.versionName(target, id)])
			if err != nil {
				return nil, err
			}
			row := sink.Row{Version: version.Time}
			if document := stored[s.documentName(target, id)]; s.exists(document) {
				row.Found = true
				row.Values = replica.ValuesOf(table, func(c tideline.Column) json.RawMessage {
					return decode(c.Type, document.Fields[c.Name])
				})
			}
			found = append(found, row)
		}
	}
	return found, nil
}

// Keys implements [sink.Replica].
func (s *Sink) Keys(ctx context.Context, table schema.Table) iter.Seq2[tideline.Key, error] {
	return func(yield func(tideline.Key, error) bool) {
		columns := table.KeyColumns()
		var last *firestorepb.Value
		for {
			documents, err := s.query(ctx, s.rename.Target(table.Name), page(nameField, last))
			if err != nil {
				yield(nil, s.resource.ClassifyCheck(err))
				return
			}
			for _, document := range documents {
				if s.exists(document) && !yield(replica.DecodeKey(columns, path.Base(document.Name))) {
					return
				}
			}
			if len(documents) < pageSize {
				return
			}
			last = &firestorepb.Value{
				ValueType: &firestorepb.Value_ReferenceValue{ReferenceValue: documents[pageSize-1].Name},
			}
		}
	}
}
