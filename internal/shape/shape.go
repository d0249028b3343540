// Package shape applies source.where, when, wholeRows and mask to changes. The stream and
// every read of the source pass through it, so they agree on what a row is. It
// does no I/O of its own, and its errors hold no value of a masked column.
package shape

import (
	"encoding/json"
	"hash"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"cel.dev/cel-go/common/types/ref"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// A Shape is a pipeline's row filters and masks. It is safe for concurrent use.
// The nil Shape changes nothing.
type Shape struct {
	// tables are by name in lower case.
	tables map[string]*table
	// fills is true if all partial updates are to be made whole.
	fills  bool
	secret func() (string, error)
	key    atomic.Pointer[string]
	works  sync.Pool
}

type table struct {
	// name is spelled as in the settings.
	name string
	// filter chooses rows, and when chooses events. Either may be nil.
	filter, when *filter
	// readsOld is true if the filter may ask the source what a row was before a change.
	readsOld bool
	rules    []rule
	paths    []pathRule
	// retyped is the column list that was shaped last, and its result.
	retyped atomic.Pointer[[2][]tideline.Column]
}

// work is the memory that shaping one change needs.
type work struct {
	// These have an element for each input of the filter in hand.
	types     []tideline.Type
	values    []json.RawMessage
	converted []ref.Val
	// keyOnly is true if the key holds all of those inputs.
	keyOnly bool
	// lacks says why each value that is nil is unknown, and lacked is the first that an evaluation needed.
	lacks  []error
	lacked error

	mac     hash.Hash
	scratch []byte
}

// New returns the shape that the settings describe, or nil if there is none.
// secret gives the key of hashes, and is not called until one is needed. A
// filter that does not parse fails on every row; [Shape.Err] reports it.
func New(source tideline.Source, secret func() (string, error)) *Shape {
	fills := source.WholeRows != nil && *source.WholeRows
	if len(source.Where)+len(source.When)+len(source.Mask) == 0 && !fills {
		return nil
	}
	s := &Shape{tables: make(map[string]*table), fills: fills, secret: secret}
	s.works.New = func() any { return new(work) }
	named := func(name string) *table {
		if s.table(name) == nil {
			s.tables[strings.ToLower(name)] = &table{name: name, readsOld: fills || source.WholeRows == nil}
		}
		return s.table(name)
	}
	for name, text := range source.Where {
		named(name).filter = parse("source.where."+name, text, ofRows)
	}
	for name, text := range source.When {
		named(name).when = parse("source.when."+name, text, ofEvents)
	}
	selection := schema.Select(source)
	for _, t := range s.tables {
		for _, column := range t.inputs() {
			if !selection.Column(t.name, column) {
				t.rules = append(t.rules, rule{[]byte(column), omit})
			}
		}
	}
	for name, masks := range source.Mask {
		named(name).addMasks(masks)
	}
	return s
}

func (s *Shape) table(name string) *table {
	if s == nil {
		return nil
	}
	lower := make([]byte, 0, 64) // on the stack, unlike the result of strings.ToLower
	for _, c := range []byte(name) {
		if 'A' <= c && c <= 'Z' {
			c += 'a' - 'A'
		}
		lower = append(lower, c)
	}
	return s.tables[string(lower)]
}

// Inputs names the columns that a table's conditions read, as they spell them.
func (s *Shape) Inputs(table string) []string {
	if t := s.table(table); t != nil {
		return t.inputs()
	}
	return nil
}

func (t *table) inputs() (names []string) {
	for _, name := range slices.Concat(t.filter.columns(), t.when.columns()) {
		if !schema.Among(names, name) {
			names = append(names, name)
		}
	}
	return names
}

// Widen returns the settings to decode the stream with. They pass the excluded
// columns that a filter reads, which [Shape.Apply] then removes.
func (s *Shape) Widen(source tideline.Source) tideline.Source {
	source.Columns = maps.Clone(source.Columns)
	for name, filter := range source.Columns {
		inputs := s.Inputs(name)
		if len(filter.Include) > 0 {
			filter.Include = slices.Concat(filter.Include, inputs)
		}
		filter.Exclude = slices.DeleteFunc(slices.Clone(filter.Exclude), func(column string) bool {
			return schema.Among(inputs, column)
		})
		source.Columns[name] = filter
	}
	return source
}

// Apply shapes the stream's changes in place, and returns those that are left.
// One on which a condition fails, or that lacks what it reads, comes out masked and undecided, for
// [Shape.Decide]. After an error the changes are of no use.
//
// replica says that the sink must be told of every row that it may hold and
// should not. Any other is told only of a row that is known to have matched.
func (s *Shape) Apply(changes []rowcodec.Change, replica bool) ([]rowcodec.Change, error) {
	if s == nil || len(s.tables) == 0 {
		return changes, nil
	}
	w := s.works.Get().(*work)
	defer s.release(w)
	kept := 0
	for i := range changes {
		keep, err := s.apply(w, &changes[i], replica, true)
		if err != nil {
			return nil, err
		}
		if keep {
			if kept < i {
				changes[kept] = changes[i]
			}
			kept++
		}
	}
	clear(changes[kept:])
	return changes[:kept], nil
}

// Read shapes a row that was read from its table. One that does not match
// becomes a delete.
func (s *Shape) Read(row *rowcodec.Change) error { return s.read(row, false) }

// Copy is Read for a row of a snapshot, which source.when takes for an insert.
func (s *Shape) Copy(row *rowcodec.Change) error { return s.read(row, true) }

func (s *Shape) read(row *rowcodec.Change, isEvent bool) error {
	if s == nil {
		return nil
	}
	w := s.works.Get().(*work)
	defer s.release(w)
	keep, err := s.apply(w, row, true, isEvent)
	if err != nil || keep {
		return err
	}
	row.Op, row.New = tideline.Delete, nil
	return s.mask(w, s.table(row.Table), &row.Change, nil)
}

// release keeps a pooled work from holding a large row alive.
func (s *Shape) release(w *work) {
	clear(w.values[:cap(w.values)])
	clear(w.converted[:cap(w.converted)])
	s.works.Put(w)
}

func (s *Shape) apply(w *work, c *rowcodec.Change, replica, isEvent bool) (keep bool, err error) {
	t := s.table(c.Table)
	if t == nil {
		return true, nil
	}
	var failure error
	if isEvent && t.when != nil {
		keep, failure = t.applyBoth(w, &c.Change, replica)
	} else {
		keep, failure = t.applyFilter(w, &c.Change, replica)
	}
	if failure == nil && !keep {
		return false, nil
	}
	if err := s.mask(w, t, &c.Change, nil); err != nil {
		return false, err
	}
	if err := s.hashKey(w, t, c, replica); err != nil {
		return false, err
	}
	if failure != nil {
		markUndecided(&c.Change, s.Record(c.Table).Masked)
	}
	return true, nil
}

// applyBoth is applyFilter, and then source.when, which sees the event as the source had it.
func (t *table) applyBoth(w *work, c *tideline.Change, replica bool) (keep bool, failure error) {
	filtered := *c
	keep, filterFailure := t.applyFilter(w, &filtered, replica)
	if filterFailure == nil && !keep {
		return false, nil
	}
	keep, failure = t.when.judge(w, &event{Change: c, table: t}, afterIt)
	if failure != nil || !keep {
		return false, failure
	}
	*c = filtered
	return true, filterFailure
}

// A priorMatch says whether a row matched before its change.
type priorMatch int

const (
	unreported priorMatch = iota
	matched
	unmatched
	// unclear is a row on which the filter failed.
	unclear
)

func priorMatchOf(matches bool, failure error) priorMatch {
	switch {
	case failure != nil:
		return unclear
	case matches:
		return matched
	default:
		return unmatched
	}
}

// applyFilter reports whether to deliver a change. With a failure, the change is as it was.
func (t *table) applyFilter(w *work, c *tideline.Change, replica bool) (keep bool, failure error) {
	f := t.filter
	if f == nil {
		return true, nil
	}
	// A replica can be told of any row that it may hold. Other sinks are told only of one that has matched.
	needsOld := t.readsOld && !replica && c.Op != tideline.Insert && capturesNoOld(c)
	if c.Op == tideline.Delete {
		matches, failure := f.matches(w, c, c.Old)
		if failure == nil || w.keyOnly {
			return matches, failure
		}
		if needsOld {
			return false, errIncomplete
		}
		c.Old = nil // it may be of a row that was kept back
		return true, nil
	}
	matches, failure := f.matches(w, c, c.New)
	if failure != nil || w.keyOnly {
		return matches, failure
	}
	if needsOld {
		return false, errIncomplete
	}
	before := unreported
	if c.Op == tideline.Update && c.Old != nil {
		before = priorMatchOf(matches, nil)
		if f.load(w, c.Old) > 0 {
			before = priorMatchOf(f.evaluate(w))
		}
	}
	return convertAtFilterEdge(c, before, matches, replica), nil
}

// convertAtFilterEdge makes an insert of a row that enters the filter, and a delete of one
// that leaves it. Neither carries a value from outside the filter.
func convertAtFilterEdge(c *tideline.Change, before priorMatch, matches, replica bool) (keep bool) {
	switch {
	case matches && before == unmatched:
		c.Op, c.Old = tideline.Insert, nil
	case matches:
	case before == unmatched, before == unreported && !replica:
		return false
	case before == matched && c.Old != nil:
		c.Op, c.New, c.Old = tideline.Delete, nil, overlay(c.New, c.Old)
	default:
		c.Op, c.New, c.Old = tideline.Delete, nil, nil
	}
	c.Partial = c.Partial && c.Op != tideline.Delete
	return true
}
