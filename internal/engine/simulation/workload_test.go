package simulation

import (
	"fmt"
	"strconv"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/order/position"
	"github.com/tideline-cdc/tideline/internal/stream"
)

// One in so many changes is of the hot row or deletes its row, and one in so many
// transactions has the commit time of the one before.
const (
	hotOdds    = 5
	deleteOdds = 10
	tieOdds    = 5
)

// A workload describes a timeline.
type workload struct {
	mutable, groupsChildren bool
	// partitions is how many there are at first. reshapes counts splits, merges, moves and swaps.
	partitions, reshapes int
	// keys is how many rows each table can have.
	keys int
	// The backlog's changes cover span, and end as the run begins. The live ones cover the day.
	backlog, live int
	span, day     time.Duration
	// largestTransaction is in changes.
	largestTransaction int
}

// A rowState is what a row's next change depends on.
type rowState struct {
	last mod
	// in is the partition that had the last change.
	in *partition
}

// A generator commits a workload's transactions, and reshapes its partitions between them.
type generator struct {
	workload
	dice     *dice
	timeline *timeline
	keySpace *keySpace
	rows     map[rowKey]rowState

	at                              time.Time
	transactions, records, reshaped int
}

func newTimeline(w workload, d *dice) *timeline {
	now := time.Now().UTC()
	t := &timeline{mutable: w.mutable, groupsChildren: w.groupsChildren, start: now.Add(-w.span)}
	g := &generator{
		workload: w, dice: d, timeline: t, keySpace: newKeySpace(t, w.partitions, d),
		rows: make(map[rowKey]rowState), at: t.start,
	}
	g.generate(w.backlog, now)
	g.generate(w.backlog+w.live, now.Add(w.day))
	t.last = g.at
	return t
}

// generate goes on until there are so many changes, spread over the time that is left until end.
func (g *generator) generate(changes int, end time.Time) {
	for len(g.timeline.mods) < changes {
		left := changes - len(g.timeline.mods)
		size := min(1+g.dice.below(g.largestTransaction), left)
		step := max((end.Sub(g.at) / time.Duration(left+1) * time.Duration(size)).Truncate(tick), tick)
		// Only in a mutable stream can a partition end at the instant of its last change.
		for tied := g.mutable && g.dice.oneIn(tieOdds); g.isReshapeDue(); tied = false {
			if !tied || g.keySpace.reshapedAt.Equal(g.at) {
				g.at = g.at.Add(max((step / 4).Truncate(tick), tick))
			}
			g.keySpace.reshape(g.at)
			g.reshaped++
		}
		if !g.dice.oneIn(tieOdds) {
			g.at = g.at.Add(step)
		}
		g.transact(size)
	}
}

func (g *generator) isReshapeDue() bool {
	return g.reshaped < g.reshapes && len(g.timeline.mods)*(g.reshapes+1) >= (g.reshaped+1)*(g.backlog+g.live)
}

// A pendingRecord is a data record of a transaction that is being made.
type pendingRecord struct {
	in   *partition
	mods []mod
}

// transact commits a transaction of up to so many changes.
func (g *generator) transact(size int) {
	g.transactions++
	// An odd multiplier keeps IDs unique, and hides their order as Spanner does.
	id := strconv.FormatUint(uint64(g.transactions)*0x9e3779b97f4a7c15, 36)
	var records []pendingRecord
	for range size {
		row := g.drawRow()
		in := g.keySpace.ownerOf(row.id, g.keys)
		m, possible := g.nextMod(row, in, id)
		if !possible {
			continue
		}
		g.rows[row] = rowState{m, in}
		g.timeline.mods = append(g.timeline.mods, m)
		if len(records) == 0 || !records[len(records)-1].takes(m, in) {
			records = append(records, pendingRecord{in: in})
		}
		last := &records[len(records)-1]
		last.mods = append(last.mods, m)
	}
	g.commit(id, records)
}

// takes reports whether a mod joins the record, as Spanner gathers neighbours of one kind.
func (r pendingRecord) takes(m mod, in *partition) bool {
	return r.in == in && r.mods[0].row.table == m.row.table && r.mods[0].op == m.op
}

func (g *generator) drawRow() rowKey {
	if g.dice.oneIn(hotOdds) {
		return rowKey{tables[0].Name, 0}
	}
	return rowKey{pick(g.dice, tables...).Name, g.dice.below(g.keys)}
}

// nextMod returns false for a tie that Spanner rules out. Two changes of a row share a commit time
// only if they are updates of different columns, by two transactions, in one partition.
func (g *generator) nextMod(row rowKey, in *partition, transaction string) (m mod, possible bool) {
	state := g.rows[row]
	last := state.last
	m = mod{row: row, op: tideline.Update, number: last.number + 1, transaction: transaction, at: g.at}
	number := strconv.Itoa(m.number)
	m.written = cells{"n": number, maskedColumn: "text " + number}
	switch {
	case last.at.Equal(g.at):
		m.written = cells{"tie": number}
		return m, last.op == tideline.Update && last.written["tie"] == "" && last.transaction != transaction &&
			state.in == in
	case last.number == 0 || last.op == tideline.Delete:
		m.op = tideline.Insert
		m.written["tie"] = "0"
	case g.dice.oneIn(deleteOdds):
		m.op = tideline.Delete
		m.written = nil
	}
	return m, true
}

func (g *generator) commit(id string, records []pendingRecord) {
	lastIn := make(map[*partition]int)
	for i, r := range records {
		lastIn[r.in] = i
	}
	if !g.mutable { // only a mutable stream's sequences go on from one transaction to the next
		g.records = 0
	}
	for i, r := range records {
		transaction := tideline.Transaction{
			ID: id, Sequence: fmt.Sprintf("%08d", g.records),
			Records: len(records), Partitions: len(lastIn), LastInPartition: lastIn[r.in] == i,
		}
		g.records++
		record := stream.Record{
			Kind: stream.Data, Time: g.at, ID: position.Identify(id, transaction.Sequence), Transaction: transaction,
		}
		for _, m := range r.mods {
			change := m.change()
			change.Transaction = transaction
			change.Capture = "NEW_VALUES"
			record.Changes = append(record.Changes, change)
		}
		r.in.records = append(r.in.records, record)
	}
}
