package replica

import (
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/jsonscan"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// A Row is one key's share of a write.
type Row struct {
	// Table is the source's name for the table, and Target the replica's.
	Table, Target string
	Key           tideline.Key
	// Path is the key as [EncodeKey] spells it.
	Path string
	// Missing is set by a sink that cannot patch the row because it lacks it.
	Missing bool

	// marks is true under sink.softDelete.
	marks, repaired bool
	steps           []step
}

// A step is a change with its new values parsed.
type step struct {
	*tideline.Change
	cells []Cell
	// clears names the source's columns for which a whole row has no value.
	clears []string
}

// Group sorts changes by row, keeping their order.
func (r Rules) Group(changes []tideline.Change) ([]*Row, error) {
	type identity struct{ target, path string }
	var (
		byKey = make(map[identity]*Row, len(changes))
		rows  = make([]*Row, 0, len(changes))
		// One allocation each, since most rows have one change.
		rowSlab, stepSlab = make([]Row, len(changes)), make([]step, len(changes))
		cells             = parser{soft: r.softDelete}
		target            string
		refused           sink.Refusals
	)
	for i := range changes {
		change := &changes[i]
		if i == 0 || change.Table != changes[i-1].Table { // a table can be created after the start's checks
			if err := r.rename.Check(change.Table); err != nil {
				return nil, err
			}
			target = r.rename.Target(change.Table)
		}
		path, err := EncodeKey(change.Key)
		if err == nil {
			stepSlab[i], err = cells.parse(change, len(changes)-i)
		}
		if err != nil {
			if err := refused.Add(sink.InChange(change.ID, err)); err != nil {
				return nil, err
			}
		} else if row := byKey[identity{target, path}]; row != nil {
			row.steps = append(row.steps, stepSlab[i])
		} else {
			row = &rowSlab[i]
			*row = Row{Table: change.Table, Target: target, Key: change.Key, Path: path, marks: r.softDelete}
			row.steps = stepSlab[i : i+1 : i+1]
			byKey[identity{target, path}], rows = row, append(rows, row)
		}
	}
	return rows, refused.Err()
}

// slabCells bounds what a write that begins with a wide row sets aside.
const slabCells = 4096

// A parser cuts the cells of many changes from a few allocations.
type parser struct {
	soft    bool
	slab    []Cell
	scanner jsonscan.Scanner
}

// parse is told how many changes are left, this one included.
func (p *parser) parse(change *tideline.Change, left int) (step, error) {
	switch change.Op {
	case tideline.Delete:
		if !p.soft {
			return step{Change: change}, nil
		}
		mark := Cell{Column: DeletedAt, Value: FromText(DeletedAt.Type, change.CommitTime.Format(time.RFC3339Nano))}
		return step{Change: change, cells: []Cell{mark}}, nil
	case tideline.Insert, tideline.Update:
	default:
		return step{}, sink.BadChange(nil, "operation %q on table %q is unknown", change.Op, change.Table)
	}
	columns := change.Columns
	if cap(p.slab) <= len(columns) {
		p.slab = make([]Cell, 0, max(len(columns)+1, min(left*len(columns), slabCells)))
	}
	cells, i, s := p.slab, 0, &p.scanner
	s.Reset(change.New)
	for more := len(change.New) > 0 && s.Open('{', '}'); more; more = s.Next('}') {
		name, value := s.Name(), s.Value()
		if value == nil {
			break
		}
		i++
		if i >= len(columns) || columns[i].Name != string(name) { // values mostly come in their columns' order
			i = slices.IndexFunc(columns, func(c tideline.Column) bool { return c.Name == string(name) })
		}
		if i < 0 {
			return step{}, sink.BadChange(nil, "the change gives no type for column %q of table %q", name, change.Table)
		}
		cells = append(cells, Cell{Column: columns[i], Value: slices.Clip([]byte(value))})
	}
	if !s.Done() {
		return step{}, sink.BadChange(nil, "the new values of a change of table %q are not a JSON object", change.Table)
	}
	whole := change.Op == tideline.Insert || !change.Partial
	var clears []string
	if whole && len(change.Key)+len(cells) < len(columns) {
		clears = absent(change, cells)
	}
	if whole && p.soft {
		cells = append(cells, Cell{Column: DeletedAt, Value: Null})
	}
	p.slab = cells[len(cells):]
	return step{change, slices.Clip(cells), clears}, nil
}

// absent names the columns of a change that are neither in its key nor among its cells.
func absent(change *tideline.Change, cells []Cell) (names []string) {
	for _, column := range change.Columns {
		named := func(cell Cell) bool { return cell.Name == column.Name }
		if !slices.ContainsFunc(cells, named) && !slices.ContainsFunc(change.Key, named) {
			names = append(names, column.Name)
		}
	}
	return names
}

// First returns the row's first change.
func (r *Row) First() *tideline.Change { return r.steps[0].Change }

// Last returns the row's last change.
func (r *Row) Last() *tideline.Change { return r.steps[len(r.steps)-1].Change }

// Blame names the row's change in err, if that is a bad change and the row has
// no other. A guess could get a good change set aside.
func (r *Row) Blame(err error) error {
	if len(r.steps) > 1 || r.repaired {
		return err
	}
	return sink.InChange(r.steps[0].ID, err)
}

// BlameCell names the change that a cell of the row's [Write] came from in
// err, if that is a bad change.
func (r *Row) BlameCell(cell Cell, err error) error {
	if err == nil || r.repaired {
		return err
	}
	for _, s := range slices.Backward(r.steps) {
		if slices.ContainsFunc(s.cells, func(c Cell) bool { return c.Name == cell.Name }) {
			return sink.InChange(s.ID, err)
		}
	}
	return r.Blame(err)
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

// MayPatch reports whether folding can give a Patch or a SoftDelete.
func (r *Row) MayPatch() bool {
	return slices.ContainsFunc(r.steps, func(s step) bool {
		return s.Op == tideline.Update && s.Partial || s.Op == tideline.Delete && len(s.cells) > 0
	})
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
