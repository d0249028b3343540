package memory

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/store/rowstore"
)

type tables map[string]*table

// A table is changed only by the commit that has cloned it.
type table struct {
	name string
	// columns has each column's place in a row. The rest name columns by that.
	columns  map[string]int
	required []int
	key      []int
	indexes  map[string][]int
	// entries are in the order of their keys. Their rows are never changed.
	entries []entry
	// byIndex has the entries in the order of each index that has been read.
	byIndex sync.Map
}

type entry struct {
	key string
	row row
}

func (t *table) clone() *table {
	return &table{
		name: t.name, columns: t.columns, required: t.required, key: t.key, indexes: t.indexes,
		entries: slices.Clone(t.entries),
	}
}

func seek(entries []entry, key string) (i int, found bool) {
	return slices.BinarySearchFunc(entries, key, func(e entry, key string) int { return strings.Compare(e.key, key) })
}

// within returns the places of the entries with the keys, in order and each once.
func within(entries []entry, keys rowstore.KeySet) (places []int) {
	for _, span := range spansOf(keys) {
		for i, _ := seek(entries, span.start); i < len(entries) && entries[i].key < span.end; i++ {
			places = append(places, i)
		}
	}
	slices.Sort(places)
	return slices.Compact(places)
}

func (ts tables) read(read rowstore.Read) (rows []row, err error) {
	t := ts[read.Table]
	if t == nil {
		return nil, fmt.Errorf("there is no table %s", read.Table)
	}
	entries, readable := t.entries, []int(nil)
	if read.Index != "" {
		readable = slices.Concat(t.indexes[read.Index], t.key)
		entries = t.orderedBy(read.Index, readable)
	}
	columns := make([]int, len(read.Columns))
	for i, name := range read.Columns {
		place, known := t.columns[name]
		if !known || readable != nil && !slices.Contains(readable, place) {
			return nil, fmt.Errorf("%s has no column %s", cmp.Or(read.Index, read.Table), name)
		}
		columns[i] = place
	}
	for _, i := range within(entries, read.Keys) {
		if len(rows) == read.Limit && read.Limit > 0 {
			break
		}
		rows = append(rows, entries[i].row.pick(columns))
	}
	return rows, nil
}

func (t *table) orderedBy(index string, columns []int) []entry {
	if known, ok := t.byIndex.Load(index); ok {
		return known.([]entry)
	}
	entries := make([]entry, len(t.entries))
	for i, e := range t.entries {
		entries[i] = entry{encode(e.row.pick(columns)), e.row}
	}
	slices.SortFunc(entries, func(a, b entry) int { return strings.Compare(a.key, b.key) })
	t.byIndex.Store(index, entries)
	return entries
}

// apply returns how many mutations Spanner would count: one for each cell, delete and index entry.
func (t *table) apply(m rowstore.Mutation, at time.Time) (cost int, err error) {
	if m.Op == rowstore.OpDelete {
		places := within(t.entries, m.Keys)
		for _, i := range places {
			t.entries[i].row = nil
		}
		t.entries = slices.DeleteFunc(t.entries, func(e entry) bool { return e.row == nil })
		return len(spansOf(m.Keys)) + len(places)*len(t.indexes), nil
	}
	given := make(row, len(t.columns))
	if err := t.set(given, m.Cells, at); err != nil {
		return 0, err
	}
	key := encode(given.pick(t.key))
	i, exists := seek(t.entries, key)
	switch {
	case exists && m.Op == rowstore.OpInsert:
		return 0, fmt.Errorf("a row to insert exists in %s", t.name)
	case !exists && m.Op == rowstore.OpUpdate:
		return 0, fmt.Errorf("a row to update is missing in %s", t.name)
	case !exists:
		t.entries = slices.Insert(t.entries, i, entry{key, given})
	default:
		t.entries[i].row = slices.Clone(t.entries[i].row)
		if err := t.set(t.entries[i].row, m.Cells, at); err != nil {
			return 0, err
		}
	}
	if m.Op == rowstore.OpUpdate {
		given = t.entries[i].row
	}
	if slices.ContainsFunc(t.required, func(place int) bool { return given[place] == nil }) {
		return 0, fmt.Errorf("a column of %s that cannot be NULL has no value", t.name)
	}
	return len(m.Cells) + len(t.indexes), nil
}

func (t *table) set(r row, cells rowstore.Cells, at time.Time) error {
	for name, cell := range cells {
		place, known := t.columns[name]
		if !known {
			return fmt.Errorf("%s has no column %s", t.name, name)
		}
		if _, isCommitTime := cell.(commitTime); isCommitTime {
			cell = at
		}
		r[place] = cell
	}
	return nil
}
