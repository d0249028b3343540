package metadata

import (
	"context"
	"database/sql"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/store/rowstore"
)

// Up to release ba82ea6, a restart with a later end let a worker finish partitions
// that it had not read. This file finds the rows that such a worker left. They are
// pruned ten minutes later, so what is found goes into the notes, and each pipeline
// is searched once.

// A Skip is the result of the search.
type Skip struct {
	Searched bool `json:"searched,omitempty"`
	// From is the earliest time from which a partition was left unread, or zero.
	From time.Time `json:"from,omitzero"`
}

type lineageRow struct {
	PartitionToken sql.NullString
	ParentTokens   []string
	SnapshotTable  string
	Watermark      time.Time
	EndedAt        sql.NullTime
	Seen           []byte
	MovedTo        []string
}

// findSkip completes a survey's notes. A pipeline's first term has only one span.
func (s *Survey) findSkip(ctx context.Context, txn rowstore.Reader) error {
	p := s.Pipeline
	if s.Notes.Skip.Searched || p.Epoch == 1 {
		return nil
	}
	rows, err := all[lineageRow](ctx, txn, partitionsTable, rowsOf(p.Pipeline))
	if err != nil {
		return err
	}
	rows = slices.DeleteFunc(rows, func(row lineageRow) bool { return row.SnapshotTable != "" })
	isParent := make(map[string]bool)
	for _, row := range rows {
		for _, token := range row.ParentTokens {
			isParent[token] = true
		}
	}
	s.Notes.Skip, s.skipIsNew = Skip{Searched: true}, true
	for _, row := range rows {
		// A partition that is given up ends where it stands, before the span does.
		if !row.EndedAt.Time.Equal(row.Watermark) || p.ReadSpan.EndsBefore(row.Watermark) {
			continue
		}
		var unread bool
		switch {
		case !row.PartitionToken.Valid: // without an end, a new root takes its place
			unread = len(rows) == 1 && !p.ReadSpan.End.IsZero()
		case p.Form.Mutable: // it names no parents, and may end with its last change or move
			unread = len(row.Seen)+len(row.MovedTo) == 0
		default:
			unread = !isParent[row.PartitionToken.String]
		}
		if unread {
			s.Notes.Skip.From = earliest(s.Notes.Skip.From, row.Watermark)
		}
	}
	return nil
}

// KeepSkip stores the result of the survey's search, if it made one. It must come
// before the rows are pruned or replaced.
func (s *Store) KeepSkip(ctx context.Context, survey *Survey) error {
	if !survey.skipIsNew {
		return nil
	}
	return s.UpdateNotes(ctx, survey.Pipeline.Term, func(n *Notes) {
		if !n.Skip.Searched {
			n.Skip = survey.Notes.Skip
		}
	})
}
