package conformance

import (
	"fmt"
	"math/rand/v2"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline"
)

var versionPromises = []promise{
	{"a repeat changes nothing", onTables, func(f *fixture) {
		changes := []tideline.Change{
			insert(1, 1, user("Ann", "Oslo")), patch(1, 2, `{"City":"Bern"}`), patch(1, 3, `{"Name":"Bo"}`),
		}
		f.write(changes...)
		for n := len(changes); n > 0; n-- {
			f.write(changes[:n]...)
			f.holds(1, user("Bo", "Bern"))
		}
		f.write(append(changes, patch(1, 4, `{"City":"Rome"}`))...)
		f.holds(1, user("Bo", "Rome"))
		require.Equal(f, at(4), f.lookup(users, userKey(1)).Version)
	}},
	{"a stale write does not regress a row", onTables, func(f *fixture) {
		f.write(insert(1, 10, user("new", "new")))
		for _, stale := range []tideline.Change{
			insert(1, 9, user("old", "old")), patch(1, 9, `{"Name":"old"}`), remove(1, 9), asRead(remove(1, 9)),
		} {
			require.NoError(f, f.open().Write(f.ctx, []tideline.Change{stale}))
			f.holds(1, user("new", "new"))
		}
		f.write(insert(1, 9, user("old", "old")), patch(1, 11, `{"Name":"newer"}`))
		f.holds(1, user("newer", "new"))
	}},
	{"a stale write does not revive a deleted row", onTables, func(f *fixture) {
		f.write(insert(1, 1, user("Ann", "Oslo")))
		f.write(remove(1, 5), remove(2, 5))
		f.write(insert(1, 4, user("old", "old")), patch(2, 4, `{"Name":"old"}`))
		f.holds(1, "")
		f.holds(2, "")
		require.Equal(f, at(5), f.lookup(users, userKey(2)).Version)
		require.Empty(f, f.keys(users))
		require.Zero(f, f.source.reads.Load())
		f.write(insert(1, 6, user("Bo", "Bern")))
		f.holds(1, user("Bo", "Bern"))
	}},
	{"a bulk of inserts neither regresses, revives nor skips a row", onTables, func(f *fixture) {
		f.write(insert(1, 9, user("new", "new")), remove(101, 9))
		f.plant(201, "planted")
		// Each bulk meets one obstacle, on a sink that has met none before.
		for _, first := range []int{1, 101, 201, 301} {
			var bulk []tideline.Change
			for id := first; id < first+60; id++ {
				bulk = append(bulk, insert(id, 5, user("bulk", "Oslo")))
			}
			require.NoError(f, f.open().Write(f.ctx, bulk))
			f.holds(first+59, user("bulk", "Oslo"))
		}
		f.holds(1, user("new", "new"))
		f.holds(101, "")
		f.holds(201, user("bulk", "Oslo"))
		require.Equal(f, at(5), f.lookup(users, userKey(301)).Version)
	}},
	{"tied changes each apply once", onTables, func(f *fixture) {
		first := insert(1, 1, user("Ann", "Oslo"))
		second := patch(1, 1, `{"Name":"Bo"}`)
		third := patch(1, 1, `{"Name":"Cy"}`)
		f.write(first)
		f.write(second)
		f.holds(1, user("Bo", "Oslo"))
		f.write(second, third)
		f.write(first, second)
		f.holds(1, user("Cy", "Oslo"))
		f.write(remove(1, 1))
		f.write(first)
		f.holds(1, "")
	}},
	{"racing writers end at the newest change", onTables, racingWriters},
	{"a partial update keeps other columns, and absent is not NULL", onTables, func(f *fixture) {
		f.write(insert(1, 1, user("Ann", "Oslo")), insert(2, 1, user("Bo", "Bern")))
		f.write(patch(1, 2, `{"City":"Rome"}`), patch(2, 2, `{"Name":null}`))
		f.holds(1, user("Ann", "Rome"))
		f.holds(2, `{"Name":null,"City":"Bern"}`)
		f.write(patch(1, 3, `{}`), patch(2, 3, `{"City":null}`))
		f.holds(1, user("Ann", "Rome"))
		f.holds(2, `{"Name":null,"City":null}`)
		require.Zero(f, f.source.reads.Load())
	}},
	{"an insert or a whole update replaces the row", onTables, func(f *fixture) {
		f.write(insert(1, 1, user("Ann", "Oslo")), insert(2, 1, user("Bo", "Bern")))
		f.write(insert(1, 2, `{"Name":"Cy"}`), update(2, 2, `{"City":"Rome"}`))
		f.holds(1, `{"Name":"Cy","City":null}`)
		f.holds(2, `{"Name":null,"City":"Rome"}`)
	}},
	{"a partial update to a missing row is repaired", onTables, func(f *fixture) {
		f.fails(f.try(patch(1, 2, `{"City":"Bern"}`)), tideline.Transient, "reading it from the source")
		f.holds(1, "")
		f.source.rows = []tideline.Change{
			insert(1, 10, user("Ann", "Rome")), remove(2, 10), insert(4, 10, user("Di", "Kyiv")),
		}
		f.write(patch(1, 2, `{"City":"Bern"}`), patch(2, 2, `{"City":"Bern"}`), insert(3, 2, user("Cy", "Oslo")),
			insert(4, 1, user("old", "old")), remove(4, 2), patch(4, 4, `{"City":"Bern"}`))
		f.write(patch(1, 10, `{"City":"tied"}`), insert(2, 9, user("old", "old")))
		f.holds(1, user("Ann", "Rome"))
		f.holds(2, "")
		f.holds(3, user("Cy", "Oslo"))
		f.holds(4, user("Di", "Kyiv"))
		require.Equal(f, at(10), f.lookup(users, userKey(1)).Version)
	}},
	{"a read of the source mends damaged, removed and added rows", onTables, func(f *fixture) {
		truth := []tideline.Change{
			asRead(insert(1, 2, user("Ann", "Oslo"))), asRead(insert(2, 2, user("Bo", "Bern"))), asRead(remove(3, 2)),
		}
		f.write(insert(1, 1, user("Ann", "Oslo")), insert(2, 1, user("Bo", "Bern")))
		for range 2 { // the second time, the versions are equal
			f.plant(1, "damaged")
			f.uproot(2)
			f.plant(3, "added")
			f.holds(1, user("damaged", "Oslo"))
			f.holds(2, "")
			f.holds(3, `{"Name":"added","City":null}`)
			require.ElementsMatch(f, []string{userKey(1).String(), userKey(3).String()}, f.keys(users))
			f.write(truth...)
			f.delivered(users, truth[:2]...)
		}
	}},
	{"pipelines that share a target keep separate versions", append([]string{"firestore"}, onSQL...), func(f *fixture) {
		f.write(insert(1, 10, user("Ann", "Oslo")))
		f.env.Pipeline, f.opened = "other", nil
		require.Zero(f, f.lookup(users, userKey(1)).Version)
	}},
}

// racingWriters has workers write the same keys at once, each with other
// commit times and in another order. In each round the newest must win.
func racingWriters(f *fixture) {
	const keys, rounds = 8, 6
	workers := []tideline.Sink{f.open(), f.open(), f.open()}
	random := rand.New(rand.NewPCG(1, 2))
	for round := range rounds {
		batches := make([][]tideline.Change, len(workers))
		var alive []tideline.Change
		for _, id := range random.Perm(keys) {
			for w, rank := range random.Perm(len(workers)) {
				tick := round*len(workers) + rank
				change := insert(id, tick, user("Ann", fmt.Sprint(tick)))
				if random.IntN(3) == 0 {
					change = remove(id, tick)
				} else if rank == len(workers)-1 {
					alive = append(alive, change)
				}
				batches[w] = append(batches[w], change)
			}
		}
		var writes errgroup.Group
		for w, batch := range batches {
			random.Shuffle(keys, func(i, j int) { batch[i], batch[j] = batch[j], batch[i] })
			writes.Go(func() error { return workers[w].Write(f.ctx, batch) })
		}
		require.NoError(f, writes.Wait())
		f.delivered(users, alive...)
	}
}
