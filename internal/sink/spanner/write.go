package spanner

import (
	"context"
	"errors"
	"slices"

	"cloud.google.com/go/spanner"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
	"github.com/tideline-cdc/tideline/internal/sink/replica/cloud"
)

// A write that may be split is cut at these, which leave room for index entries.
const (
	splitCells = maxCommitCells / 4
	splitBytes = 16 << 20
)

// Write implements [tideline.Sink].
func (s *Sink) Write(ctx context.Context, changes []tideline.Change) error {
	atomic := s.env.Atomic(changes)
	err := s.apply(ctx, changes, atomic)
	if s.env.Transactional && !atomic && lacksParent(err) {
		return s.applyWithParents(ctx, changes)
	}
	return err
}

func (s *Sink) apply(ctx context.Context, changes []tideline.Change, atomic bool) error {
	return s.rules.Apply(ctx, changes, func(ctx context.Context, rows []*replica.Row) ([]*replica.Row, error) {
		err := s.writeRows(ctx, rows, atomic)
		if schemaMoved(err) {
			s.catalog.Forget()
			err = s.writeRows(ctx, rows, atomic)
		}
		switch {
		case err != nil:
			return nil, s.explain(ctx, rows, err)
		case atomic && slices.ContainsFunc(rows, isMissing):
			return rows, nil
		default:
			return slices.DeleteFunc(rows, func(row *replica.Row) bool { return !row.Missing }), nil
		}
	})
}

func isMissing(row *replica.Row) bool { return row.Missing }

// explain gives a failure its class, and the table or change to blame.
func (s *Sink) explain(ctx context.Context, rows []*replica.Row, err error) error {
	if len(sink.Failures(err)) > 0 {
		return err
	}
	orphan := lacksParent(err)
	err = s.database.classifyCommit(err)
	if sink.IsBadChange(err) && !orphan {
		if unfit := s.catalog.Unfit(ctx, rows); unfit != nil {
			return unfit
		}
	}
	if len(rows) == 1 {
		return rows[0].Blame(err)
	}
	return err
}

func (s *Sink) writeRows(ctx context.Context, rows []*replica.Row, atomic bool) error {
	tables, err := s.catalog.Ready(ctx, rows)
	if err != nil {
		return err
	}
	if atomic {
		err := s.commit(ctx, tables, rows, true)
		if overLimit(err) {
			return sink.TooLarge(err,
				"with its version records, the write is over Spanner's 80,000 mutations or 100 MiB for one commit")
		}
		return err
	}
	cells := func(row *replica.Row) int { return len(tables[row.Target].Columns) + len(versionColumns) }
	for _, bySize := range replica.Split(rows, splitBytes, (*replica.Row).Size) {
		for _, run := range replica.Split(bySize, splitCells, cells) {
			if err := s.commitInParts(ctx, tables, run); err != nil {
				return err
			}
		}
	}
	return nil
}

// commitInParts halves a run that the target's indexes make too large.
func (s *Sink) commitInParts(ctx context.Context, tables map[string]*catalog.Table, rows []*replica.Row) error {
	switch err := s.commit(ctx, tables, rows, false); {
	case !overLimit(err):
		return err
	case len(rows) == 1:
		return rows[0].Blame(sink.BadChange(err, "the change is too large for one Spanner commit"))
	}
	if err := s.commitInParts(ctx, tables, rows[:len(rows)/2]); err != nil {
		return err
	}
	return s.commitInParts(ctx, tables, rows[len(rows)/2:])
}

var errMissing = errors.New("a row is missing")

// commit writes the rows but for those that it marks as missing. If it is
// atomic, it writes none then.
func (s *Sink) commit(ctx context.Context, tables map[string]*catalog.Table, rows []*replica.Row, atomic bool) error {
	c, err := s.database.connect(ctx)
	if err != nil {
		return err
	}
	err = cloud.UntilExhausted(ctx, func(ctx context.Context) error {
		return c.Transact(ctx, func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
			b, err := s.plan(ctx, tx, tables, rows)
			if err != nil {
				return err
			} else if atomic && slices.ContainsFunc(rows, isMissing) {
				return errMissing
			}
			return b.buffer(tx)
		})
	})
	if errors.Is(err, errMissing) {
		return nil
	}
	return err
}

// plan reads what the target has of the rows, and decides what to write.
func (s *Sink) plan(
	ctx context.Context, tx reader, tables map[string]*catalog.Table, rows []*replica.Row,
) (*batch, error) {
	digests := make([]replica.Digest, len(rows))
	for i, row := range rows {
		digests[i] = replica.DigestOf(s.env.Pipeline, row.Target, row.Path)
	}
	stored, err := readVersions(ctx, tx, digests)
	if err != nil {
		return nil, err
	}
	writes := make([]replica.Write, len(rows))
	updated := make(map[string][]tideline.Key)
	for i, row := range rows {
		writes[i] = row.Fold(stored[digests[i]])
		if isUpdate(writes[i]) {
			updated[row.Target] = append(updated[row.Target], row.Key)
		}
	}
	present := make(map[string]map[string]*spanner.Row)
	for name, keys := range updated {
		present[name], err = s.readRows(ctx, tx, tables[name], keys, nil)
		if err != nil {
			return nil, err
		}
	}
	b := newBatch(tables, s.env.Transactional)
	var refused sink.Refusals
	for i, row := range rows {
		exists := present[row.Target][row.Path] != nil
		row.Missing = writes[i].Lacks(exists)
		if row.Missing || writes[i].Action == replica.Skip {
			continue
		}
		if err := refused.Add(b.add(row, digests[i], writes[i], exists)); err != nil {
			return nil, sink.InTable(row.Table, err)
		}
	}
	return b, refused.Err()
}

func isUpdate(w replica.Write) bool {
	return w.Action == replica.Patch || w.Action == replica.SoftDelete
}
