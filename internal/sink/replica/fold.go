package replica

import (
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// A Cell is a column with its value.
type Cell = tideline.KeyPart

// A Row is one key's share of a write.
type Row struct {
	// Table is the source's name for the table, and Target the replica's.
	Table, Target string
	Key           tideline.Key
	// Path is the key as [EncodeKey] spells it.
	Path string
	// Missing is set by a sink that cannot patch the row because it lacks it.
	Missing bool

	steps    []step
	repaired bool
}

// A step is a change with its new values parsed.
type step struct {
	*tideline.Change
	cells []Cell
}

// An Action is what a row's changes add up to.
type Action int

// The actions.
const (
	// Skip leaves row and version alone: no change is new.
	Skip Action = iota
	// Replace makes the row hold Cells and nothing else.
	Replace
	// Patch sets Cells in a row that must exist.
	Patch
	// Delete removes the row, and keeps its version.
	Delete
	// Rebuild is a partial update of a row that the same write deletes, as
	// when the insert between them was skipped. The row counts as missing.
	Rebuild
)

// A Write is one key's changes folded into one.
type Write struct {
	Action Action
	// Cells are non-key columns. They must not be modified.
	Cells   []Cell
	Version Version
}

// Group sorts changes by row, keeping their order. Rename is the pipeline's.
func Group(changes []tideline.Change, rename Rename) ([]*Row, error) {
	type identity struct{ target, path string }
	byKey := make(map[identity]*Row, len(changes))
	rows := make([]*Row, 0, len(changes))
	for i := range changes {
		change := &changes[i]
		if i == 0 || change.Table != changes[i-1].Table { // a table can be created after the start's checks
			if err := rename.Check(change.Table); err != nil {
				return nil, err
			}
		}
		path, err := EncodeKey(change.Key)
		if err != nil {
			return nil, err
		}
		next, err := parse(change)
		if err != nil {
			return nil, err
		}
		id := identity{rename.Target(change.Table), path}
		row := byKey[id]
		if row == nil {
			row = &Row{Table: change.Table, Target: id.target, Key: change.Key, Path: path}
			byKey[id] = row
			rows = append(rows, row)
		}
		row.steps = append(row.steps, next)
	}
	return rows, nil
}

func parse(change *tideline.Change) (step, error) {
	switch change.Op {
	case tideline.Delete:
		return step{Change: change}, nil
	case tideline.Insert, tideline.Update:
	default:
		return step{}, sink.BadChange(nil, "operation %q on table %q is unknown", change.Op, change.Table)
	}
	cells := make([]Cell, 0, len(change.Columns))
	for name, value := range change.New.All() {
		i := slices.IndexFunc(change.Columns, func(c tideline.Column) bool { return c.Name == name })
		if i < 0 {
			return step{}, sink.BadChange(nil, "the change gives no type for column %q of table %q", name, change.Table)
		}
		cells = append(cells, Cell{Column: change.Columns[i], Value: value})
	}
	return step{change, cells}, nil
}

// Lacks reports whether the write needs a row that is not there.
func (w Write) Lacks(exists bool) bool { return w.Action == Rebuild || w.Action == Patch && !exists }

// Fold returns the one write that takes the row from stored past all its changes.
func (r *Row) Fold(stored Version) Write {
	write := Write{Version: stored}
	for _, s := range r.steps {
		var isNew bool
		if write.Version, isNew = write.Version.Advance(s.Change); !isNew {
			continue
		}
		switch {
		case s.Op == tideline.Delete:
			write.Action, write.Cells = Delete, nil
		case s.Op == tideline.Insert || !s.Partial:
			write.Action, write.Cells = Replace, s.cells
		case write.Action == Skip:
			write.Action, write.Cells = Patch, s.cells
		case write.Action == Delete || write.Action == Rebuild:
			write.Action = Rebuild
		default:
			write.Cells = overlay(write.Cells, s.cells)
		}
	}
	return write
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

// Earliest returns the least commit time of the row's changes. Against any
// version before it, [Row.Fold] gives the same write as against none.
func (r *Row) Earliest() time.Time {
	return slices.MinFunc(r.steps, func(a, b step) int { return a.CommitTime.Compare(b.CommitTime) }).CommitTime
}

// BeginsWithInsert reports whether the row is likely to be new to the target.
func (r *Row) BeginsWithInsert() bool { return r.steps[0].Op == tideline.Insert }

// EndsDeleted reports whether the row's last change is a delete. A target that
// cannot hold its key has then nothing to do.
func (r *Row) EndsDeleted() bool { return r.steps[len(r.steps)-1].Op == tideline.Delete }

// MayPatch reports whether folding can give a Patch.
func (r *Row) MayPatch() bool {
	return slices.ContainsFunc(r.steps, func(s step) bool { return s.Op == tideline.Update && s.Partial })
}

// Cells yields every non-key cell of every change, repeats included.
func (r *Row) Cells(yield func(Cell) bool) {
	for _, s := range r.steps {
		for _, cell := range s.cells {
			if !yield(cell) {
				return
			}
		}
	}
}

// Size returns the bytes of JSON in the row's key and new values.
func (r *Row) Size() int {
	size := len(r.Path)
	for _, s := range r.steps {
		size += len(s.New)
	}
	return size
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
