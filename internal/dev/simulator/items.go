package simulator

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"
)

type itemKey struct {
	table int
	id    int64
}

type itemState struct {
	counter   int
	exists    bool
	at        time.Time // of its last change
	partition string
	mayTie    bool // that change left the columns tie and b alone
}

// items inserts, updates and deletes rows that have nothing to do with each other.
type items struct {
	Workload
	random  *rand.Rand
	space   *keySpace
	tables  []*Table
	keys    map[itemKey]*itemState
	ids     int64 // keys are 0 to ids-1
	fresh   int64 // the last new row's id, less HotKeys
	letters string
	at      time.Time // of the last transaction
	made    int
	altered int
}

func itemTables(count int) (tables []*Table) {
	for i := range count {
		name := "items"
		if i > 0 {
			name += strconv.Itoa(i + 1)
		}
		tables = append(
			tables,
			NewTable(name, Key("id", Int64), Col("n", Int64), Col("tie", Int64), Col("a", String), Col("b", String)),
		)
	}
	return tables
}

func newItems(w Workload, tables []*Table, space *keySpace, random *rand.Rand) *items {
	// Values are windows on one random text, which costs no time or memory.
	const windows = 1 << 16
	letters := make([]byte, windows+w.ValueBytes)
	for i := range letters {
		letters[i] = 'a' + byte(random.IntN(26))
	}
	return &items{
		Workload: w, random: random, space: space, tables: tables, keys: map[itemKey]*itemState{},
		ids: int64(cmp.Or(w.Keys, w.HotKeys+w.Backlog+w.Live)), letters: string(letters),
	}
}

func (g *items) transact(at time.Time, size int) (records []Record) {
	if at.After(g.at) && g.altered < len(g.SchemaChanges) &&
		g.made*(len(g.SchemaChanges)+1) >= (g.altered+1)*g.Backlog {
		g.tables[0] = g.SchemaChanges[g.altered].appliedTo(g.tables[0])
		g.space.timeline.Alter(at, g.tables[0])
		g.altered++
	}
	g.at = at
	var touched []itemKey
	for range size {
		key, fresh := g.drawKey()
		if slices.Contains(touched, key) {
			continue
		}
		r, ok := g.change(key, fresh)
		if !ok {
			continue
		}
		touched = append(touched, key)
		// The service gathers neighbouring mods of one kind into one record.
		if n := len(
			records,
		) - 1; n >= 0 && records[n].Partition == r.Partition && records[n].Table == r.Table &&
			records[n].Op == r.Op {
			records[n].Rows, records[n].Mods = append(records[n].Rows, r.Rows...), append(records[n].Mods, r.Mods...)
		} else {
			records = append(records, r)
		}
	}
	g.made += len(touched)
	return records
}

// drawKey returns a key, and whether this is the only change that it will have.
func (g *items) drawKey() (key itemKey, fresh bool) {
	if g.random.Float64() < g.HotShare {
		return itemKey{0, g.random.Int64N(int64(g.HotKeys))}, false
	}
	table := g.random.IntN(len(g.tables))
	if g.Keys > 0 {
		return itemKey{table, g.random.Int64N(g.ids)}, false
	}
	// Steps of a large prime visit each id once, and scatter them over the partitions.
	const prime = 2654435761
	g.fresh = (g.fresh + prime) % (g.ids - int64(g.HotKeys))
	return itemKey{table, int64(g.HotKeys) + g.fresh}, true
}

// change makes a key's next change, unless that would be a tie that the service rules out.
func (g *items) change(key itemKey, fresh bool) (Record, bool) {
	const deleteShare, nullShare = 0.1, 0.1
	table, partition := g.tables[key.table], g.space.ownerOf(keySpaceSize/g.ids*key.id)
	if fresh {
		// As a Mod, the row is not kept for later changes.
		mod := Mod{Keys: Row{"id": key.id}, New: g.fit(table, Row{"n": 1, "tie": nil, "a": g.value(), "b": g.value()})}
		return Record{Partition: partition, Table: table, Op: Insert, Mods: []Mod{mod}}, true
	}
	state := g.keys[key]
	if state == nil {
		state = &itemState{}
		g.keys[key] = state
	}
	tied := state.at.Equal(g.at)
	if tied && (!state.mayTie || state.partition != partition) {
		return Record{}, false
	}
	state.counter++
	state.at, state.partition, state.mayTie = g.at, partition, false
	switch x := g.random.Float64(); {
	case tied:
		return table.Update(partition, g.fit(table, Row{"id": key.id, "tie": state.counter, "b": g.value()})), true
	case !state.exists:
		state.exists = true
		return table.Insert(
			partition,
			g.fit(table, Row{"id": key.id, "n": state.counter, "a": g.value(), "b": g.value()}),
		), true
	case x < deleteShare && g.Keys > 0:
		state.exists = false
		return table.Delete(partition, Row{"id": key.id}), true
	case x > 1-nullShare && g.Keys > 0:
		return table.Update(partition, g.fit(table, Row{"id": key.id, "n": state.counter, "b": nil})), true
	}
	state.mayTie = true
	return table.Update(partition, g.fit(table, Row{"id": key.id, "n": state.counter, "a": g.value()})), true
}

// fit makes a row of the first schema one of the table's present schema. The
// column c is written together with a.
func (g *items) fit(table *Table, row Row) Row {
	if g.altered == 0 {
		return row
	}
	if !table.has("b") {
		delete(row, "b")
	}
	if a, written := row["a"].(string); written {
		if table.has("c") {
			row["c"] = g.value()
		}
		if table.column("a").Type == Bytes {
			row["a"] = []byte(a)
		}
	}
	return row
}

// value returns the text for one of a row's string columns.
func (g *items) value() string {
	size := g.ValueBytes / 2
	offset := g.random.IntN(len(g.letters) - size)
	return g.letters[offset : offset+size]
}
