package simulator_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	sim "github.com/tideline-cdc/tideline/internal/dev/simulator"
)

func generate(t testing.TB, w sim.Workload) *sim.Timeline {
	tl, err := sim.Generate(w)
	require.NoError(t, err)
	return tl
}

func TestGooglesClientReadsTheTruthThroughChunksAndCuts(t *testing.T) {
	eachForm(t, func(t *testing.T, config sim.Config) {
		tl := generate(t, sim.Mixed(config, 1))
		r := serve(t, tl)
		r.SetChaos(sim.Chaos{Seed: 1, Chunk: 0.6, Cut: 0.4})
		want, got := map[string][]sim.Change{}, map[string][]sim.Change{}
		for _, c := range tl.Changes() {
			c.Counter = 0
			want[c.Partition] = append(want[c.Partition], c)
		}
		for token, records := range r.readAll(tl.At(0)) {
			for _, rec := range records {
				for i, m := range rec.Mods {
					got[token] = append(got[token], sim.Change{
						Mod: sim.Mod(m), Table: rec.Table, Op: rec.Op, Commit: rec.Commit.UTC(), Partition: token,
						Transaction: rec.Transaction, Sequence: rec.Sequence, Index: i,
					})
				}
			}
		}
		require.Equal(t, want, got)
		require.True(t, slices.ContainsFunc(r.Queries(sim.AnyPartition), func(q sim.Query) bool { return q.Resumed }))
	})
}

func TestGeneratedTruthKeepsTheServicesRules(t *testing.T) {
	var ties, deletes, spanning int
	for seed := range uint64(30) {
		w := sim.Mixed(sim.Config{Mutable: seed%2 == 0}, seed)
		w.Partitions = 1 + int(seed%5)
		tl := generate(t, w)
		changes := tl.Changes()
		require.Len(t, changes, w.Backlog, "seed %d", seed)
		require.False(t, tl.Last().After(time.Now()), "seed %d", seed)
		previous, rows, partitionOf := map[string]sim.Change{}, map[string]bool{}, map[string]string{}
		for _, c := range changes {
			key, where := c.Key(), fmt.Sprintf("seed %d, %s, change %d", seed, c.Key(), c.Counter)
			require.Equal(t, c.Op != sim.Insert, rows[key], where)
			if rows[key] = c.Op != sim.Delete; rows[key] {
				require.Equal(t, c.Counter, sim.CounterOf(c.New), where)
			} else {
				deletes++
			}
			if before := previous[key]; before.Commit.Equal(c.Commit) {
				ties++
				require.Equal(t, before.Partition, c.Partition, where)
				require.NotEqual(t, before.Transaction, c.Transaction, where)
				require.Equal(t, []sim.Op{sim.Update, sim.Update}, []sim.Op{before.Op, c.Op}, where)
				for column := range c.New {
					require.NotContains(t, before.New, column, where)
				}
			}
			if other, ok := partitionOf[c.Transaction]; ok && other != c.Partition {
				spanning++
			}
			previous[key], partitionOf[c.Transaction] = c, c.Partition
		}
		final := tl.Rows("items")
		for key, last := range previous {
			if last.Table == "items" {
				require.Equal(t, sim.CounterOf(last.New), sim.CounterOf(final[key]), "seed %d, %s", seed, key)
			}
		}
	}
	require.Positive(t, min(ties, deletes, spanning))
}

// A reader can keep order only if the records show a way from a key's old
// partition to its new one, in the time between the two changes.
func TestKeysChangePartitionOnlyAlongAnnouncedPaths(t *testing.T) {
	type handover struct {
		at       time.Time
		from, to string
	}
	for _, mutable := range []bool{false, true} {
		w := sim.Mixed(sim.Config{Mutable: mutable}, 7)
		w.Reshapes = 40
		tl := generate(t, w)
		var ins, outs []handover
		for token, records := range serve(t, tl).readAll(tl.At(0)) {
			for i, rec := range records {
				if mutable && i > 0 && records[i-1].Commit.Equal(rec.Commit) {
					require.Less(t, records[i-1].Sequence, rec.Sequence)
				}
				for _, c := range rec.Children {
					for _, parent := range c.Parents {
						if *parent == token {
							ins, outs = append(
								ins,
								handover{rec.Start, token, c.Token},
							), append(
								outs,
								handover{rec.Start, token, c.Token},
							)
						}
					}
				}
				for _, source := range rec.In {
					ins = append(ins, handover{rec.Commit, source, token})
				}
				for _, destination := range rec.Out {
					outs = append(outs, handover{rec.Commit, token, destination})
				}
			}
		}
		require.ElementsMatch(t, ins, outs)
		slices.SortFunc(ins, func(a, b handover) int { return a.at.Compare(b.at) })
		previous, moves := map[string]sim.Change{}, 0
		for _, c := range tl.Changes() {
			if before, ok := previous[c.Key()]; ok && before.Partition != c.Partition {
				moves++
				reached := map[string]bool{before.Partition: true}
				for _, h := range ins {
					if reached[h.from] && !h.at.Before(before.Commit) && !h.at.After(c.Commit) {
						reached[h.to] = true
					}
				}
				require.True(t, reached[c.Partition], "%s, change %d", c.Key(), c.Counter)
			}
			previous[c.Key()] = c
		}
		require.Positive(t, moves)
	}
}

func TestSeedDecidesTheTimeline(t *testing.T) {
	config := sim.Config{Start: time.Now().Add(-time.Hour).Truncate(time.Second)}
	first := generate(t, sim.Mixed(config, 1)).Changes()
	require.Equal(t, first, generate(t, sim.Mixed(config, 1)).Changes())
	require.NotEqual(t, first, generate(t, sim.Mixed(config, 2)).Changes())
}

func TestWorkloadsHaveTheShapeAskedFor(t *testing.T) {
	tl := generate(t, sim.Workload{Partitions: 500, SplitThenMerge: true, Backlog: 3000, HotShare: 0.5})
	require.Len(t, tl.Partitions(), 500+1000+500)
	perKey := map[string]int{}
	for _, c := range tl.Changes() {
		perKey[c.Key()]++
	}
	hot := perKey[`items{"id":"0"}`]
	require.InDelta(t, 1500, hot, 150)
	require.Len(t, perKey, 3000-hot+1)

	short := generate(t, sim.Workload{Partitions: 10, Reshapes: 13_400, Backlog: 100}).Partitions()
	require.GreaterOrEqual(t, len(short), 20_000)
	require.InDelta(t, 10, len(slices.DeleteFunc(short, func(p sim.Partition) bool { return !p.End.IsZero() })), 1)

	before := time.Now()
	live := generate(t, sim.Workload{Backlog: 1, Live: 11, Rate: 10, Lead: time.Hour}).Changes()
	require.True(t, live[1].Commit.After(before.Add(time.Hour)))
	require.Equal(t, time.Second, live[11].Commit.Sub(live[1].Commit))
}

func TestImpossibleWorkloadsAndScriptsAreRefused(t *testing.T) {
	for _, w := range []sim.Workload{
		{Backlog: -1}, {HotShare: 2}, {Live: 1}, {Keys: 1, HotKeys: 2}, {Backlog: 2000, Span: time.Millisecond},
	} {
		_, err := sim.Generate(w)
		require.Error(t, err)
	}
	tl := fiveRows(sim.Config{})
	row := notes.Insert("P", sim.Row{"id": 9})
	require.Panics(t, func() { tl.Split(tl.At(5), "P", "early") })
	require.Panics(t, func() { tl.Swap(tl.At(6), "P", "P") })
	require.Panics(t, func() { tl.Commit(tl.At(-1), row) })
	require.Panics(t, func() { tl.Commit(tl.Heartbeat(tl.At(7), "P"), row) })
	serve(t, tl).read("P", tl.At(0), tl.At(10))
	require.Panics(t, func() { tl.Commit(tl.At(8), row) })
}
