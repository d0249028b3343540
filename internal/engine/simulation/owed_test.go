package simulation

import (
	"maps"
	"strconv"
	"strings"
	"time"
)

// An owed is a change that the sink must get. It comes from the timeline, and from
// nothing that Tideline computes. A row of the snapshot has no transaction, and the number 0.
type owed struct {
	mod
	// before is the row's change before this one, if there is one.
	before *owed

	taken, lettered bool
}

func (o *owed) String() string { return o.row.String() + "#" + strconv.Itoa(o.number) }

func (o *owed) isSettled() bool { return o.taken || o.lettered }

// A write is the changes of one call of the sink.
type write []*owed

func (w write) String() string {
	var b strings.Builder
	for _, o := range w {
		b.WriteString(" " + o.String())
	}
	return b.String()
}

// owedFrom returns, in commit order, what a pipeline that begins at start owes.
func owedFrom(p *plan, t *timeline, start time.Time) (all []*owed) {
	var mods []mod
	hasSnapshot := p.settings.Source.Snapshot
	if hasSnapshot {
		for _, table := range tables {
			mods = append(mods, t.rowsAt(table.Name, start)...)
		}
	}
	for _, m := range t.mods {
		if m.at.After(start) || m.at.Equal(start) && !hasSnapshot {
			mods = append(mods, m)
		}
	}
	last := make(map[rowKey]*owed)
	for _, m := range mods {
		shaped := p.isShaped() && m.row.table == tables[0].Name
		if shaped && m.row.id%filterModulus == 1 {
			continue
		}
		if shaped && m.written[maskedColumn] != "" {
			m.written = maps.Clone(m.written)
			m.written[maskedColumn] = ""
		}
		o := &owed{mod: m, before: last[m.row]}
		last[m.row] = o
		all = append(all, o)
	}
	return all
}
