package conformance

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

var (
	// A user's pets are interleaved, and their toys in turn.
	petsOfUsers = tableOf("Pets", 2, "Id", "INT64", "Pet", "INT64")
	toysOfPets  = tableOf("Toys", 3, "Id", "INT64", "Pet", "INT64", "Toy", "INT64")
	// A worker refers to a user, and to another worker.
	workers = tableOf("Workers", 1, "Id", "INT64", "Account", "INT64", "Boss", "INT64")
)

func (f *fixture) createFamily() {
	f.env.Transactional = true
	f.source.tables = []schema.Table{users, petsOfUsers, toysOfPets, workers}
	f.source.links = []schema.Link{
		{Child: "Pets", Columns: []string{"Id"}, Parent: "Users"},
		{Child: "Workers", Columns: []string{"Account"}, Parent: "Users"},
	}
	f.createUsers("")
	f.exec(
		f.pick("CREATE TABLE Pets (Id INT64, Pet INT64) PRIMARY KEY (Id, "+
			"Pet), INTERLEAVE IN PARENT Users ON DELETE CASCADE",
			`CREATE TABLE "Pets" ("Id" bigint, "Pet" bigint, PRIMARY KEY ("Id", `+
				`"Pet")) INTERLEAVE IN PARENT "Users" ON DELETE CASCADE`),
		f.pick("CREATE TABLE Toys (Id INT64, Pet INT64, Toy INT64) PRIMARY KEY (Id, "+
			"Pet, Toy), INTERLEAVE IN PARENT Pets ON DELETE NO ACTION",
			`CREATE TABLE "Toys" ("Id" bigint, "Pet" bigint, "Toy" bigint, PRIMARY KEY ("Id", `+
				`"Pet", "Toy")) INTERLEAVE IN PARENT "Pets" ON DELETE NO ACTION`),
		f.pick("CREATE TABLE Workers (Id INT64, Account INT64, Boss INT64, "+
			"FOREIGN KEY (Account) REFERENCES Users (Id) ON DELETE CASCADE, "+
			"FOREIGN KEY (Boss) REFERENCES Workers (Id)) PRIMARY KEY (Id)",
			`CREATE TABLE "Workers" ("Id" bigint PRIMARY KEY, "Account" bigint, "Boss" bigint, `+
				`FOREIGN KEY ("Account") REFERENCES "Users" ("Id") ON DELETE CASCADE, `+
				`FOREIGN KEY ("Boss") REFERENCES "Workers" ("Id"))`))
}

func petOf(op tideline.Op, tick int) tideline.Change {
	return changeOf(petsOfUsers, op, keyOf(petsOfUsers, `"1"`, `"1"`), tick, `{}`)
}

func toyOf(op tideline.Op, tick int) tideline.Change {
	return changeOf(toysOfPets, op, keyOf(toysOfPets, `"1"`, `"1"`, `"1"`), tick, `{}`)
}

// workerOf takes 0 for no boss.
func workerOf(id, tick, account, boss int) tideline.Change {
	values := strings.Replace(fmt.Sprintf(`{"Account":"%d","Boss":"%d"}`, account, boss), `"0"`, "null", 1)
	return changeOf(workers, tideline.Insert, userKey(id), tick, values)
}

var spannerTransactionPromises = []promise{
	{"a transaction keeps interleaving and foreign keys in any order, and can be replayed",
		onSpanner, func(f *fixture) {
			f.createFamily()
			require.NoError(f, f.check())
			toy := toyOf(tideline.Insert, 1)
			first := []tideline.Change{
				toy, workerOf(2, 1, 1, 1), petOf(tideline.Insert, 1),
				workerOf(1, 1, 1, 0), insert(1, 1, user("Ann", "Oslo")),
			}
			f.write(first...)
			f.write(insert(1, 2, user("Ann", "Bern")))
			f.delivered(toysOfPets, toy)

			moved := []tideline.Change{workerOf(1, 3, 2, 0), workerOf(2, 3, 2, 1)}
			other := insert(2, 3, user("Bo", "Rome"))
			f.write(remove(1, 3), petOf(tideline.Delete, 3), toyOf(tideline.Delete, 3), moved[0], moved[1], other)
			f.write(first...)
			f.delivered(users, other)
			f.delivered(toysOfPets)
			f.delivered(workers, moved...)
		}},
	{"a refused transaction leaves nothing, however long", []string{"spanner"}, func(f *fixture) {
		f.env.Transactional = true
		f.createUsers("")
		changes := make([]tideline.Change, 18) // more than one commit takes otherwise
		for id := range changes {
			changes[id] = insert(id, 1, user("Ann", strings.Repeat("x", 1_000_000)))
		}
		f.fails(f.try(append(changes, insert(99, 1, user(planted, "")))...), tideline.BadChange)
		f.fails(f.try(changes[0], patch(99, 1, `{"Name":"Bo"}`)), tideline.Transient,
			"reading it from the source failed")
		f.delivered(users)
	}},
	{"a transaction over the limit is not split", []string{"spanner"}, func(f *fixture) {
		pairs, values := []string{"Id", "INT64"}, make([]string, 996)
		for i := range values {
			pairs = append(pairs, "C"+strconv.Itoa(i), "BOOL")
			values[i] = fmt.Sprintf(`"C%d":true`, i)
		}
		wide := tableOf("Wide", 1, pairs...)
		changes := make([]tideline.Change, 81) // of 1,000 cells each, with their versions
		for id := range changes {
			changes[id] = changeOf(wide, tideline.Insert, userKey(id), 1, "{"+strings.Join(values, ",")+"}")
		}
		f.env.Transactional = true
		require.ErrorIs(f, f.try(changes...), sink.ErrTooLarge)
		f.delivered(wide)
	}},
	{"a missing row is read as of the write's last commit, or else ahead", onSpanner, func(f *fixture) {
		var ahead []time.Time
		f.env.Transactional, f.env.ReadAhead = true, func(_ context.Context, at time.Time) error {
			f.holds(2, "")
			ahead = append(ahead, at)
			return nil
		}
		f.source.past = []tideline.Change{insert(1, 3, user("Then", "Bern"))}
		f.source.rows = []tideline.Change{insert(1, 9, user("Now", "Rome")), insert(2, 9, user("Now", "Rome"))}
		f.write(patch(1, 2, `{"City":"Bern"}`), insert(3, 3, user("Cy", "Oslo")))
		f.holds(1, user("Then", "Bern"))
		f.holds(3, user("Cy", "Oslo"))
		require.Empty(f, ahead)
		f.write(patch(2, 4, `{"City":"Bern"}`))
		f.holds(2, user("Now", "Rome"))
		require.Equal(f, []time.Time{at(9)}, ahead)
	}},
	{"a snapshot's rows bring the rows that they refer to", onSpanner, func(f *fixture) {
		f.createFamily()
		ann := insert(1, 1, user("Ann", "Oslo"))
		pet := petOf(tideline.Insert, 1)
		toy := toyOf(tideline.Insert, 1)
		ring := []tideline.Change{workerOf(1, 1, 1, 2), workerOf(2, 1, 1, 3), workerOf(3, 1, 1, 2)}
		f.source.past = append([]tideline.Change{ann, pet, remove(7, 1)}, ring...)
		f.write(asRead(toy))
		f.write(asRead(ring[0]))
		f.delivered(users, ann)
		f.delivered(petsOfUsers, pet)
		f.delivered(toysOfPets, toy)
		f.delivered(workers, ring...)
		f.fails(f.try(asRead(workerOf(4, 1, 7, 0))), tideline.Transient, `"Workers"`, "refers to a row")
	}},
}
