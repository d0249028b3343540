package shape

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
)

// An undecided change is one on which a condition failed, or that lacks what it reads. It travels and is
// stored like any other, so the marks are in fields that its JSON keeps.
const (
	// undecidedPrefix goes before its operation.
	undecidedPrefix = "undecided "
	// maskedPrefix goes before the type of each column that is no longer plain.
	maskedPrefix = "MASKED "
)

// IsUndecided reports whether a change has yet to be judged. No sink may get it.
func IsUndecided(c *tideline.Change) bool { return strings.HasPrefix(string(c.Op), undecidedPrefix) }

func markUndecided(c *tideline.Change, masked []string) {
	c.Op, c.Columns = undecidedPrefix+c.Op, marked(c.Columns, masked)
}

func marked(columns []tideline.Column, masked []string) []tideline.Column {
	columns = slices.Clone(columns)
	for i, column := range columns {
		isMasked := func(name string) bool { return strings.EqualFold(schema.MaskedColumn(name), column.Name) }
		if slices.ContainsFunc(masked, isMasked) {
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
	if markedNames(columns) == nil {
		return columns
	}
	columns = slices.Clone(columns)
	for i, column := range columns {
		columns[i].Type = tideline.Type(strings.TrimPrefix(string(column.Type), maskedPrefix))
	}
	return columns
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

// refusal leaves out CEL's own words if they could quote a value that is kept back.
func (t *table) refusal(c *tideline.Change, failure error) error {
	if _, classed := errors.AsType[*tideline.SinkError](failure); classed {
		return failure
	}
	f := t.filter
	if condition, ok := errors.AsType[*conditionError](failure); ok {
		f = condition.filter
	}
	refusal := &tideline.SinkError{Class: tideline.BadChange, ChangeID: c.ID}
	reason, _, _ := strings.Cut(failure.Error(), "\n")
	reason = ": " + reason
	if evaluation, ok := errors.AsType[*evaluationError](failure); ok {
		reason = evaluation.where
		if !slices.ContainsFunc(f.columns(), func(column string) bool { return t.maskOf([]byte(column)) != "" }) {
			refusal.Err = evaluation.cause
		}
	}
	refusal.Hint = fmt.Sprintf("%s fails on this row%s; correct the expression and apply the file, or skip the change",
		f.field, reason)
	return refusal
}
