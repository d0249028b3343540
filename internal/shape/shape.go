// Package shape applies source.where and source.mask to changes. The stream and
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
	secret func() (string, error)
	key    atomic.Pointer[string]
	works  sync.Pool
}

type table struct {
	// name is spelled as in the settings.
	name   string
	filter *filter
	rules  []rule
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

	mac     hash.Hash
	scratch []byte
}

// New returns the shape that the settings describe, or nil if there is none.
// secret gives the key of hashes, and is not called until one is needed. A
// filter that does not parse fails on every row; [Shape.Err] reports it.
func New(source tideline.Source, secret func() (string, error)) *Shape {
	if len(source.Where) == 0 && len(source.Mask) == 0 {
		return nil
	}
	s := &Shape{tables: make(map[string]*table), secret: secret, works: sync.Pool{New: func() any { return new(work) }}}
	named := func(name string) *table {
		if s.table(name) == nil {
			s.tables[strings.ToLower(name)] = &table{name: name}
		}
		return s.table(name)
	}
	selection := schema.Select(source)
	for name, text := range source.Where {
		t := named(name)
		t.filter = parse("source.where."+name, text)
		for _, input := range t.filter.inputs {
			if !selection.Column(name, input.name) {
				t.rules = append(t.rules, rule{[]byte(input.name), omit})
			}
		}
	}
	for name, masks := range source.Mask {
		t := named(name)
		for _, column := range slices.Sorted(maps.Keys(masks)) {
			if masks[column] != tideline.MaskPass {
				t.rules = append(t.rules, rule{[]byte(column), masks[column]})
			}
		}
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

// Inputs names the columns that a table's filter reads, as it spells them.
func (s *Shape) Inputs(table string) (names []string) {
	if t := s.table(table); t != nil && t.filter != nil {
		for _, input := range t.filter.inputs {
			names = append(names, input.name)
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
// A change on which the filter fails comes out masked and undecided, for
// [Shape.Decide]. After an error the changes are of no use.
//
// replica says that the sink must be told of every row that it may hold and
// should not. Any other is told only of a row that is known to have matched.
func (s *Shape) Apply(changes []rowcodec.Change, replica bool) ([]rowcodec.Change, error) {
	if s == nil {
		return changes, nil
	}
	w := s.works.Get().(*work)
	defer s.release(w)
	kept := 0
	for i := range changes {
		keep, err := s.apply(w, &changes[i].Change, replica)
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
func (s *Shape) Read(row *tideline.Change) error {
	if s == nil {
		return nil
	}
	w := s.works.Get().(*work)
	defer s.release(w)
	keep, err := s.apply(w, row, true)
	if err != nil || keep {
		return err
	}
	row.Op, row.New = tideline.Delete, nil
	return s.mask(w, s.table(row.Table), row, nil)
}

// release keeps a pooled work from holding a large row alive.
func (s *Shape) release(w *work) {
	clear(w.values[:cap(w.values)])
	clear(w.converted[:cap(w.converted)])
	s.works.Put(w)
}

func (s *Shape) apply(w *work, c *tideline.Change, replica bool) (keep bool, err error) {
	t := s.table(c.Table)
	if t == nil {
		return true, nil
	}
	keep, failure := t.applyFilter(w, c, replica)
	if failure == nil && !keep {
		return false, nil
	}
	if err := s.mask(w, t, c, nil); err != nil {
		return false, err
	}
	if failure != nil {
		markUndecided(c, s.Record(c.Table).Masked)
	}
	return true, nil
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
	if c.Op == tideline.Delete {
		matches, failure := f.matches(w, c, c.Old)
		if failure == nil || w.keyOnly {
			return matches, failure
		}
		c.Old = nil // it may be of a row that was kept back
		return true, nil
	}
	matches, failure := f.matches(w, c, c.New)
	if failure != nil || w.keyOnly {
		return matches, failure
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
	return true
}
