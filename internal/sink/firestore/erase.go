package firestore

import (
	"context"

	"cloud.google.com/go/firestore/apiv1/firestorepb"
	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline/internal/schema"
)

// eraseCalls is how many documents are erased at once. Each has a commit of its
// own, since only Firestore knows what its index entries add to a commit's size.
const eraseCalls = 16

// EraseDeleted implements [sink.Replica].
func (s *Sink) EraseDeleted(ctx context.Context, table schema.Table, columns []string) error {
	leftOut, err := s.rules.LeftOut(ctx, table)
	if err != nil || len(columns)+len(leftOut) == 0 {
		return err
	}
	nulls := make(fields)
	for _, name := range columns {
		nulls[name] = &firestorepb.Value{ValueType: &firestorepb.Value_NullValue{}}
	}
	for last := (*firestorepb.Value)(nil); ; {
		documents, err := s.query(ctx, s.rename.Target(table.Name), page(nameField, last))
		if err != nil {
			return s.resource.ClassifyCheck(err)
		}
		switch err := s.erase(ctx, documents, nulls, leftOut); {
		case lostRace(err): // the page is read again
		case err != nil || len(documents) < pageSize:
			return s.resource.Classify(err)
		default:
			last = &firestorepb.Value{
				ValueType: &firestorepb.Value_ReferenceValue{ReferenceValue: documents[pageSize-1].Name},
			}
		}
	}
}

// erase writes to the marked documents, unless they have changed since they were read.
func (s *Sink) erase(ctx context.Context, documents []*firestorepb.Document, nulls fields, removed []string) error {
	var calls errgroup.Group
	calls.SetLimit(eraseCalls)
	for _, document := range documents {
		if s.exists(document) {
			continue
		}
		write := ifUnchanged(put(document.Name, nulls), document)
		write.UpdateMask = maskOf(nulls, removed)
		calls.Go(func() error { return s.commit(ctx, []*firestorepb.Write{write}) })
	}
	return calls.Wait()
}
