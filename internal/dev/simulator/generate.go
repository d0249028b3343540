package simulator

import (
	"math/rand/v2"
	"slices"
	"time"
)

// Generate makes the timeline of a workload.
func Generate(w Workload) (*Timeline, error) {
	g, err := generateBacklog(w)
	if err != nil {
		return nil, err
	}
	if g.Live > 0 {
		if first := time.Now().Add(g.Lead).Truncate(time.Microsecond); first.After(g.at) {
			g.moveTo(first)
		}
		g.generate(g.Backlog+g.Live, time.Duration(float64(time.Second)/g.Rate).Truncate(time.Microsecond), 0)
	}
	for g.reshapeDue() {
		g.moveTo(g.at.Add(time.Microsecond))
		g.reshape(g.at)
	}
	return g.space.timeline, nil
}

// An application is what writes to a generated database.
type application interface {
	// transact returns the records of a transaction of about that many changes.
	// It may return none only if an earlier transaction has the same time.
	transact(at time.Time, size int) []Record
}

// A generator spreads an application's transactions and the changes of
// partitions over time.
type generator struct {
	Workload
	random      *rand.Rand
	space       *keySpace
	application application
	at          time.Time
	made        int
	reshaped    int
}

func generateBacklog(w Workload) (*generator, error) {
	w.setDefaults()
	if err := w.check(); err != nil {
		return nil, err
	}
	g := &generator{Workload: w, random: rand.New(rand.NewPCG(w.Seed, 0)), at: w.Start}
	if w.SplitThenMerge {
		g.Reshapes = 2
	}
	if w.Bank {
		g.Tables = slices.Concat(w.Tables, []*Table{Accounts, Transfers})
		g.space = newKeySpace(g.Config, w.Partitions, g.random)
		g.application = &bank{random: g.random, space: g.space, accounts: make([]account, w.Keys)}
	} else {
		tables := itemTables(w.TableCount)
		g.Tables = slices.Concat(w.Tables, tables)
		g.space = newKeySpace(g.Config, w.Partitions, g.random)
		g.application = newItems(w, tables, g.space, g.random)
	}
	g.generate(w.Backlog, w.backlogStep(), w.Quiet)
	return g, nil
}

// generate goes on until it has made that many changes, one each step on average.
func (g *generator) generate(until int, step, quiet time.Duration) {
	owed := step
	advance := func() {
		g.moveTo(g.at.Add(max(owed, time.Microsecond)))
		owed = 0
	}
	for tied := false; g.made < until; tied = g.random.Float64() < g.Ties {
		for first := true; g.reshapeDue(); first = false {
			// Only in a mutable stream can a partition end at the instant of its last change.
			owed += quiet
			if !tied || !first || !g.Mutable || quiet > 0 {
				advance()
			}
			g.reshape(g.at)
		}
		if !tied {
			advance()
		}
		records := g.application.transact(g.at, min(1+g.random.IntN(g.MaxTransaction), until-g.made))
		if len(records) == 0 {
			advance() // no key that it drew could tie
			records = g.application.transact(g.at, 1)
		}
		g.space.timeline.Commit(g.at, records...)
		made := countChanges(records)
		g.made += made
		owed += time.Duration(made) * step
	}
}

func countChanges(records []Record) (n int) {
	for _, r := range records {
		n += len(r.Rows) + len(r.Mods)
	}
	return n
}

func (g *generator) moveTo(at time.Time) {
	if g.PartitionLife > 0 {
		g.space.renew(g.PartitionLife, g.at, at)
	}
	g.at = at
}

func (g *generator) reshapeDue() bool {
	return g.reshaped < g.Reshapes && g.made*(g.Reshapes+1) >= (g.reshaped+1)*(g.Backlog+g.Live)
}

func (g *generator) reshape(at time.Time) {
	g.reshaped++
	switch {
	case !g.SplitThenMerge:
		g.space.reshape(at, g.Partitions)
	case g.reshaped == 1:
		g.space.splitAll(at)
	default:
		g.space.mergeAll(at)
	}
}
