package metadata

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tideline-cdc/tideline/internal/store/rowstore"
)

// A fact is a named text that lasts until its pipeline is deleted.
type fact struct{ Value string }

const (
	baselineFact = "baseline"
	sinkFacts    = "sink/"
)

func readFact(ctx context.Context, txn rowstore.Reader, pipeline, name string) (value string, found bool, err error) {
	row, err := one[fact](ctx, txn, factsTable, rowstore.Key{pipeline, name})
	if errors.Is(err, ErrNotFound) {
		return "", false, nil
	}
	return row.Value, err == nil, err
}

func writeFact(txn rowstore.Txn, pipeline, name, value string) error {
	return txn.Write(rowstore.Upsert(factsTable, cells{"Pipeline": pipeline, "Name": name, "Value": value}))
}

// Remember stores a sink's value under a name unless one is there, and returns the one that is.
func (s *Store) Remember(ctx context.Context, term Term, name, value string) (stored string, err error) {
	err = s.fenced(ctx, term, func(ctx context.Context, txn rowstore.Txn) (err error) {
		var found bool
		stored, found, err = readFact(ctx, forUpdate{txn}, term.Pipeline, sinkFacts+name)
		if found || err != nil {
			return err
		}
		stored = value
		return writeFact(txn, term.Pipeline, sinkFacts+name, value)
	})
	return stored, err
}

// Baseline returns what was last seen of the source's schema, or "" if nothing was.
func (s *Store) Baseline(ctx context.Context, pipeline string) (string, error) {
	return readLongFact(ctx, s.db.Snapshot(), pipeline, baselineFact)
}

// factPiece is under Spanner's 2,621,440 characters a string, which the outline
// of 5,000 tables can pass.
const factPiece = 1 << 20

// piecesOf returns the rows of a long fact, such as "baseline", "baseline#0001" and so on.
func piecesOf(pipeline, name string) rowstore.KeySet {
	return rowstore.Range{Start: rowstore.Key{pipeline, name}, End: rowstore.Key{pipeline, name + "$"}}
}

func readLongFact(ctx context.Context, txn rowstore.Reader, pipeline, name string) (string, error) {
	var text strings.Builder
	err := each(ctx, txn, factsTable, piecesOf(pipeline, name), 0, func(piece fact) error {
		text.WriteString(piece.Value)
		return nil
	})
	return text.String(), err
}

func writeLongFact(txn rowstore.Txn, pipeline, name, text string) error {
	if err := txn.Write(rowstore.Delete(factsTable, piecesOf(pipeline, name))); err != nil {
		return err
	}
	row, pieces := name, 0
	for piece := range slices.Chunk([]rune(text), factPiece) {
		if err := writeFact(txn, pipeline, row, string(piece)); err != nil {
			return err
		}
		pieces++
		row = fmt.Sprintf("%s#%04d", name, pieces)
	}
	return nil
}

// ReplaceBaseline stores next and changes the notes, unless the baseline is no
// longer old: then another worker has looked at the source meanwhile.
func (s *Store) ReplaceBaseline(ctx context.Context, term Term, old, next string, change func(*Notes)) error {
	return s.fenced(ctx, term, func(ctx context.Context, txn rowstore.Txn) error {
		stored, err := readLongFact(ctx, forUpdate{txn}, term.Pipeline, baselineFact)
		if stored != old || err != nil {
			return err
		}
		if err := updateNotes(ctx, txn, term.Pipeline, change); err != nil {
			return err
		}
		return writeLongFact(txn, term.Pipeline, baselineFact, next)
	})
}
