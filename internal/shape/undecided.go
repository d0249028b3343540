package shape

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// An undecided change is one on which the filter failed. It travels and is
// stored like any other, so the marks are in fields that its JSON keeps.
const (
	// undecidedPrefix goes before its operation.
	undecidedPrefix = "undecided "
	// maskedPrefix goes before the type of each column that is no longer plain.
	maskedPrefix = "MASKED "
)

// IsUndecided reports whether the filter failed on a change. No sink may get it.
func IsUndecided(c *tideline.Change) bool { return strings.HasPrefix(string(c.Op), undecidedPrefix) }

func markUndecided(c *tideline.Change, masked []string) {
	c.Op, c.Columns = undecidedPrefix+c.Op, marked(c.Columns, masked)
}

func marked(columns []tideline.Column, masked []string) []tideline.Column {
	columns = slices.Clone(columns)
	for i, column := range columns {
		if schema.Among(masked, column.Name) {
			columns[i].Type = maskedPrefix + column.Type
		}
	}
	return columns
}

func markedNames(columns []tideline.Column) (names []string) {
	for _, column := range columns {
		if strings.HasPrefix(string(column.Type), maskedPrefix) {
			names = append(names, column.Name)
		}
	}
	return names
}

func unmarked(columns []tideline.Column) []tideline.Column {
	columns = slices.Clone(columns)
	for i, column := range columns {
		columns[i].Type = tideline.Type(strings.TrimPrefix(string(column.Type), maskedPrefix))
	}
	return columns
}

// A History reads a change's row from the source, unshaped, at a time or now if
// that is zero. A row that does not exist is a delete.
type History func(ctx context.Context, c *tideline.Change, at time.Time) (tideline.Change, error)

// ErrForgotten is a [History]'s error for a time that the source no longer keeps.
var ErrForgotten = errors.New("the change lacks the plain value of a column that the expression reads, " +
	"and is older than the source's version_retention_period")

// Decide evaluates the undecided changes again, under this shape, and returns
// what is to be written. It does not modify its input. If the filter still
// fails, the error joins a [tideline.BadChange] for each such change.
func (s *Shape) Decide(
	ctx context.Context, changes []tideline.Change, replica bool, history History,
) ([]tideline.Change, error) {
	first := 0
	for first < len(changes) && !IsUndecided(&changes[first]) {
		first++
	}
	if first == len(changes) {
		return changes, nil
	}
	decided := slices.Clone(changes[:first])
	var failures []error
	for _, c := range changes[first:] {
		keep := true
		if IsUndecided(&c) {
			var err error
			keep, err = s.decide(ctx, &c, replica, history)
			if sink.IsBadChange(err) {
				failures = append(failures, err)
			} else if err != nil {
				return nil, err
			}
		}
		if keep {
			decided = append(decided, c)
		} else {
			PassLast(decided, &c)
		}
	}
	if len(failures) > 0 {
		return nil, errors.Join(failures...)
	}
	return decided, nil
}

// PassLast keeps the end of a transaction marked when its last change is dropped.
func PassLast(kept []tideline.Change, dropped *tideline.Change) {
	last := len(kept) - 1
	if dropped.Transaction.Last && last >= 0 && kept[last].Transaction.ID == dropped.Transaction.ID {
		kept[last].Transaction.Last = true
	}
}

// Failure says why the filter fails on a change that is not shaped yet. It is
// nil if the filter does not.
func (s *Shape) Failure(c tideline.Change) error {
	t := s.table(c.Table)
	if t == nil {
		return nil
	}
	if _, failure := t.applyFilter(new(work), &c, true); failure != nil {
		return t.refusal(&c, failure)
	}
	return nil
}

func (s *Shape) decide(ctx context.Context, c *tideline.Change, replica bool, history History) (keep bool, err error) {
	c.Op = c.Op[len(undecidedPrefix):]
	t := s.table(c.Table)
	if t == nil {
		c.Columns = unmarked(c.Columns)
		return true, nil
	}
	w := s.works.Get().(*work)
	defer s.release(w)
	keep, failure := t.applyFilter(w, c, replica)
	if errors.Is(failure, errIncomplete) {
		keep, failure = s.siftInSource(ctx, w, t, c, replica, history)
	}
	if failure != nil {
		return false, t.refusal(c, failure)
	}
	c.Columns = unmarked(c.Columns)
	return keep, nil
}

// siftInSource applies the filter to the row as the source had it.
func (s *Shape) siftInSource(
	ctx context.Context, w *work, t *table, c *tideline.Change, replica bool, history History,
) (keep bool, failure error) {
	judge := func(row tideline.Change) (bool, error) {
		if row.Op == tideline.Delete {
			return false, nil
		}
		return t.filter.matches(w, &row, row.New)
	}
	before := unreported
	row, err := history(ctx, c, c.CommitTime)
	switch {
	case errors.Is(err, ErrForgotten) && replica:
		// The row's later changes follow, and the last of them leaves it like this.
		row, err = history(ctx, c, time.Time{})
	case err == nil && c.Op == tideline.Update && !replica:
		var old tideline.Change
		old, err = history(ctx, c, c.CommitTime.Add(-time.Nanosecond))
		before = priorMatchOf(judge(old))
	}
	if err != nil {
		return false, err
	}
	matches, failure := judge(row)
	if failure != nil {
		return false, failure
	}
	if c.Partial {
		if err := s.mask(w, t, &row, nil); err != nil {
			return false, err
		}
		c.New = row.New
		c.Partial = false
		c.Columns = merge(row.Columns, c.Columns)
	}
	if c.New == nil {
		c.Old = nil
	}
	return convertAtFilterEdge(c, before, matches, replica), nil
}

// merge adds the columns that only the change has, for its old values.
func merge(row, change []tideline.Column) []tideline.Column {
	merged := slices.Clone(row)
	for _, column := range change {
		if !slices.ContainsFunc(row, func(c tideline.Column) bool { return c.Name == column.Name }) {
			merged = append(merged, column)
		}
	}
	return merged
}

// refusal leaves out CEL's own words if they could quote a value that is kept back.
func (t *table) refusal(c *tideline.Change, failure error) error {
	if _, classed := errors.AsType[*tideline.SinkError](failure); classed {
		return failure
	}
	refusal := &tideline.SinkError{Class: tideline.BadChange, ChangeID: c.ID}
	reason, _, _ := strings.Cut(failure.Error(), "\n")
	reason = ": " + reason
	if evaluation, ok := errors.AsType[*evaluationError](failure); ok {
		reason = evaluation.where
		if !slices.ContainsFunc(t.filter.inputs, func(in input) bool { return t.maskOf([]byte(in.name)) != "" }) {
			refusal.Err = evaluation.cause
		}
	}
	refusal.Hint = fmt.Sprintf("%s fails on this row%s; correct the expression and apply the file, or skip the change",
		t.filter.field, reason)
	return refusal
}
