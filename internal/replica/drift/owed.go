package drift

import (
	"slices"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline/internal/protocol"
)

// This file is the list of what a replica is owed. A review adds what the source and the
// settings cause, and the keeper what has happened in the target.

// listedDebts keeps the notes small. The rest show as these are paid.
const listedDebts = 20

// A Need says why a replica's table may be wrong.
type Need struct {
	Reasons []string `json:"reasons,omitempty"`
	// Since is the earliest time at which a copy has everything, or a comparison may begin.
	Since time.Time `json:"since,omitzero"`
	// Surplus is true if the replica may have rows that the source lacks. No copy removes those.
	Surplus bool `json:"surplus,omitempty"`
}

// Exists reports whether anything is needed.
func (n Need) Exists() bool { return len(n.Reasons) > 0 }

func (n Need) reason() string { return strings.Join(n.Reasons, ", and ") }

// OweCopy records that a table must be copied after a time, and then compared.
func (b *Baseline) OweCopy(table, reason string, since time.Time) {
	if t := b.Tables[table]; len(t.Delivered) > 0 {
		t.Need = t.Need.with(cause{reason, true, since})
		b.Tables[table] = t
	}
}

// OweAll is OweCopy for every table.
func (b *Baseline) OweAll(reason string, since time.Time) {
	for table := range b.Tables {
		b.OweCopy(table, reason, since)
	}
}

// OweComparison records that a table must be compared after a time.
func (b *Baseline) OweComparison(table, reason string, since time.Time) {
	if t := b.Tables[table]; len(t.Delivered) > 0 {
		t.Comparison = t.Comparison.with(cause{reason, false, since})
		b.Tables[table] = t
	}
}

// Filled records that a table has been copied as it was at a time. That ends a
// need which had been found by then, but for the comparison that removes a surplus.
func (b *Baseline) Filled(table string, at time.Time) {
	for name, t := range b.Tables {
		if !strings.EqualFold(name, table) || at.Before(t.FilledAt) {
			continue
		}
		t.FilledAt = at.UTC()
		if !at.Before(t.Need.Since) {
			if t.Need.Surplus {
				t.Comparison = t.Comparison.with(cause{t.Need.reason(), false, t.FilledAt})
			}
			t.Need = Need{}
		}
		b.Tables[name] = t
	}
}

// Compared records that a comparison which began at a time has left every row of a table right.
func (b *Baseline) Compared(table string, at time.Time) {
	if t, known := b.Tables[table]; known && !at.Before(t.Comparison.Since) {
		t.Comparison = Need{}
		b.Tables[table] = t
	}
}

// debts returns the first few, and how many there are.
func (b Baseline) debts() (listed []protocol.Debt, all int) {
	for _, name := range sortedKeys(b.Tables) {
		t := b.Tables[name]
		debt := protocol.Debt{Table: name, Work: protocol.WorkCopy, Reason: t.Need.reason(), Since: t.Need.Since}
		if !t.Need.Exists() {
			debt.Work = protocol.WorkComparison
			debt.Reason, debt.Since = t.Comparison.reason(), t.Comparison.Since
		}
		if debt.Reason != "" && len(t.Delivered) > 0 {
			listed = append(listed, debt)
		}
	}
	return slices.Clip(listed[:min(len(listed), listedDebts)]), len(listed)
}

// Former returns the tables and columns that were delivered, and that the stream no longer has.
func (b Baseline) Former() (names []Name) {
	for _, table := range sortedKeys(b.Tables) {
		t := b.Tables[table]
		if len(t.Watched) == 0 && len(t.Former) > 0 {
			names = append(names, Name{Table: table})
			continue
		}
		for _, column := range t.Former {
			if !slices.Contains(t.Watched, column) {
				names = append(names, Name{Table: table, Column: column})
			}
		}
	}
	return names
}
