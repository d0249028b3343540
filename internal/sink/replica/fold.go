package replica

import (
	"slices"

	"github.com/tideline-cdc/tideline"
)

// A Cell is a column with its value.
type Cell = tideline.KeyPart

// An Action is what a row's changes add up to.
type Action int

// The actions.
const (
	// Skip leaves row and version alone: no change is new.
	Skip Action = iota
	// Replace gives the row all of the source's values, and makes it if it is missing.
	Replace
	// Patch sets Cells in a row that must exist.
	Patch
	// Delete removes the row, and keeps its version.
	Delete
	// Rebuild is a partial update of a row that the same write deletes, as
	// when the insert between them was skipped. The row counts as missing.
	Rebuild
	// SoftDelete sets Cells, with [DeletedAt] among them, in the row if it exists
	// and is not marked yet. Its version is kept as that of a Delete is.
	SoftDelete
)

// DeletedAt is the column that marks a row under sink.softDelete. A marked row
// counts as missing for a Patch.
var DeletedAt = tideline.Column{Name: "_deleted_at", Type: tideline.TypeTimestamp}

// A Write is one key's changes folded into one.
type Write struct {
	Action Action
	// Cells are non-key columns. They must not be modified.
	Cells   []Cell
	Version Version

	// Resets is true for a Replace by a new row, which is to hold nothing but Cells.
	// Any other write leaves alone the columns that only the target has.
	Resets bool
	// Clears names the source's columns that a Replace empties, unless Cells sets them.
	Clears []string
}

// Lacks reports whether the write needs a row that is not there.
func (w Write) Lacks(exists bool) bool { return w.Action == Rebuild || w.Action == Patch && !exists }

// Deletes reports whether the write's version is one that expires.
func (w Write) Deletes() bool { return w.Action == Delete || w.Action == SoftDelete }

// Fold returns the one write that takes the row from stored past all its changes.
func (r *Row) Fold(stored Version) Write {
	write := Write{Version: stored}
	// deleted is the write as of the delete that ended the row, if no insert came since.
	var deleted Write
	// A row that was inserted, removed or missing is another than the one that the target has.
	// One that only counts as missing, because it is marked, is the same.
	isAnother := r.repaired && !r.marks
	var clears []string
	for _, s := range r.steps {
		var isNew bool
		write.Version, isNew = write.Version.Advance(s.Change)
		if !isNew {
			continue
		}
		switch {
		case s.Op == tideline.Delete:
			if deleted.Action == Skip {
				deleted = write.thenDelete(s.cells)
			}
			write.Action, write.Cells = deleted.Action, deleted.Cells
			isAnother = isAnother || deleted.Action == Delete
		case s.Op == tideline.Insert || !s.Partial:
			write.Action = Replace
			write.Cells = s.cells
			deleted = Write{}
			isAnother = isAnother || s.Op == tideline.Insert && !s.Snapshot
			clears = append(clears, s.clears...)
		case deleted.Action != Skip:
			write.Action, write.Cells = Rebuild, nil
		case write.Action == Skip:
			write.Action, write.Cells = Patch, s.cells
		default:
			write.Cells = overlay(write.Cells, s.cells)
		}
	}
	if write.Action == Replace && isAnother {
		write.Resets = true
	} else if write.Action == Replace {
		write.Clears = clears
	}
	return write
}

// thenDelete takes the cell that marks the row, or none to remove it.
func (w Write) thenDelete(mark []Cell) Write {
	switch {
	case len(mark) == 0:
		return Write{Action: Delete}
	case w.Action == Replace:
		return Write{Action: Replace, Cells: overlay(w.Cells, mark)}
	default:
		return Write{Action: SoftDelete, Cells: overlay(w.Cells, mark)}
	}
}

func overlay(under, over []Cell) []Cell {
	cells := slices.Clone(under)
	for _, cell := range over {
		if i := slices.IndexFunc(cells, func(c Cell) bool { return c.Name == cell.Name }); i >= 0 {
			cells[i] = cell
		} else {
			cells = append(cells, cell)
		}
	}
	return cells
}

// Split cuts rows into runs that weigh at most limit. A heavier row goes alone.
func Split[R any](rows []R, limit int, weigh func(R) int) [][]R {
	var runs [][]R
	start, total := 0, 0
	for i, row := range rows {
		weight := weigh(row)
		if i > start && total+weight > limit {
			runs = append(runs, rows[start:i])
			start, total = i, 0
		}
		total += weight
	}
	if start < len(rows) {
		runs = append(runs, rows[start:])
	}
	return runs
}
