package conformance

import (
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

const pgShopTables = `
CREATE TABLE "Users" ("Id" bigint PRIMARY KEY, "Name" text UNIQUE, "City" text CHECK ("City" NOT LIKE 's3%'));
CREATE TABLE "Carts" ("Id" bigint PRIMARY KEY, "Owner" bigint NOT NULL CONSTRAINT owned REFERENCES "Users")`

var pgCarts = tableOf("Carts", 1, "Id", "INT64", "Owner", "INT64")

func pgCart(id, tick int, owner string) tideline.Change {
	return changeOf(pgCarts, tideline.Insert, userKey(id), tick, `{"Owner":`+owner+`}`)
}

// transactional gives the sink tables with constraints, and no superuser's rights.
func (f *fixture) transactional(definitions string, tables ...schema.Table) {
	f.asOwner()
	f.exec(definitions)
	f.env.Transactional, f.source.tables = true, tables
	require.NoError(f, f.check())
}

func TestPostgresTransactions(t *testing.T) {
	// This one only waits, for 15 s, so the others run meanwhile.
	var waiting sync.WaitGroup
	defer waiting.Wait()
	waiting.Go(func() {
		postgresCases{"a frozen worker loses its locks, and changes nothing when it thaws": outlivesFrozenWorker}.run(t,
			preparePostgres)
	})
	postgresCases{
		"a reader always sees a bank's total, under plain foreign keys":       keepsBank(""),
		"a reader always sees a bank's total, under cascading foreign keys":   keepsBank("ON DELETE CASCADE"),
		"a reader always sees a bank's total, under restricting foreign keys": keepsBank("ON DELETE RESTRICT"),
		"racing bulks of inserts end at the newest":                           racingBulks,
		"a refusal names its change, and nothing of the write is kept":        namesRefusedChange,
		"rows may refer to each other in a circle": func(f *fixture) {
			table := tableOf("Users", 1, "Id", "INT64", "Cart", "INT64", "Friend", "INT64")
			f.transactional(pgShopTables+`; ALTER TABLE "Users" ADD "Cart" bigint NOT NULL REFERENCES "Carts", `+
				`ADD "Friend" bigint REFERENCES "Users"`, table, pgCarts)
			pair := []tideline.Change{
				changeOf(table, tideline.Insert, userKey(1), 1, `{"Cart":"7","Friend":"2"}`),
				changeOf(table, tideline.Insert, userKey(2), 1, `{"Cart":"7","Friend":"1"}`),
			}
			f.write(pair[0], pgCart(7, 1, `"2"`), pair[1])
			f.delivered(table, pair...)
			f.write(remove(1, 2), changeOf(pgCarts, tideline.Delete, userKey(7), 2, ""), remove(2, 2))
			f.delivered(table)
		},
		"a parent that is deleted and made again keeps its children": func(f *fixture) {
			f.source.links = []schema.Link{cartsOfUsers}
			f.transactional(strings.Replace(pgShopTables, `REFERENCES "Users"`,
				`REFERENCES "Users" ON DELETE CASCADE`, 1), users, pgCarts)
			kept := pgCart(1, 1, `"1"`)
			f.write(kept, insert(1, 1, user("Ann", "Oslo")))
			f.write(remove(1, 2), insert(1, 2, user("Bo", "Bern")))
			f.delivered(pgCarts, kept)
		},
		"a missing parent is repaired before its child is checked": func(f *fixture) {
			f.transactional(pgShopTables, users, pgCarts)
			f.source.past = []tideline.Change{insert(1, 5, user("Ann", "Bern"))}
			child := pgCart(1, 5, `"1"`)
			f.write(child, patch(1, 5, `{"City":"Bern"}`))
			f.holds(1, user("Ann", "Bern"))
			f.delivered(pgCarts, child)
		},
		"a change that only shares the refused values is not named": func(f *fixture) {
			pets := tableOf("Pets", 2, "Id", "INT64", "Pet", "INT64")
			pet := func(op tideline.Op, id, n string, tick int) tideline.Change {
				return changeOf(pets, op, keyOf(pets, id, n), tick, `{}`)
			}
			f.transactional(
				`CREATE TABLE "Users" ("Id" bigint PRIMARY KEY, "Name" text, "City" text, UNIQUE ("Name", "City"));
				CREATE TABLE "Pets" ("Id" bigint REFERENCES "Users", "Pet" bigint, PRIMARY KEY ("Id", "Pet"))`,
				users, pets)
			f.write(insert(1, 1, user("Ann", "Oslo")), insert(2, 1, user("Bo", "Oslo")),
				pet(tideline.Insert, `"1"`, `"1"`, 1), pet(tideline.Insert, `"1"`, `"2"`, 1))
			parent := remove(1, 2)
			f.blames(f.try(pet(tideline.Delete, `"1"`, `"1"`, 2), parent), "", parent.ID)
			err := f.try(update(1, 2, user("Ann", "Oslo")), patch(2, 2, `{"Name":"Ann"}`))
			f.fails(err, tideline.BadChange)
			f.blames(err, "", "")
		},
		"a soft-deleted row keeps its children, " +
			"and frees a value that only live rows must not share": func(f *fixture) {
			f.config.SoftDelete = true
			f.transactional(
				strings.Replace(pgShopTables, " UNIQUE", "", 1)+`; ALTER TABLE "Users" ADD _deleted_at timestamptz;
				CREATE UNIQUE INDEX ON "Users" ("Name") WHERE _deleted_at IS NULL`, users, pgCarts)
			heir := insert(2, 2000, user("Ann", "Bern"))
			f.write(pgCart(1, 1, `"1"`), insert(1, 1, user("Ann", "Oslo")))
			f.write(heir, remove(1, 2000), changeOf(pgCarts, tideline.Delete, userKey(1), 2000, ""), remove(3, 2000))
			f.write(remove(1, 5000))
			f.delivered(users, heir)
			f.delivered(pgCarts)
			f.holds(1, "")
			require.Equal(f, "1 Oslo 000002,2 Bern",
				f.queryText(`SELECT concat_ws(' ', "Id", "City", to_char(_deleted_at, 'US')) FROM "Users" ORDER BY 1`))
		},
		"a copied row waits for its parent": func(f *fixture) {
			f.transactional(pgShopTables, users, pgCarts)
			child := asRead(pgCart(1, 1, `"1"`))
			f.fails(f.try(child), tideline.Transient, `"owned"`)
			f.write(asRead(insert(1, 1, user("Ann", "Oslo"))))
			f.write(child)
			f.delivered(pgCarts, child)
		},
		"a cascade from a column outside the key is refused": func(f *fixture) {
			f.transactional(pgShopTables, users, pgCarts)
			f.exec(`ALTER TABLE "Carts" ADD name text CONSTRAINT named REFERENCES "Users" ("Name") ON DELETE CASCADE`)
			f.fails(f.check(), tideline.NeedsOperator, `"named"`, "allowConstraints")
		},
		"a swap that cannot be made says how to allow it": func(f *fixture) {
			table := tableOf("Users", 1, "Id", "INT64", "Day", "DATE")
			day := func(id, tick int, day string) tideline.Change {
				return changeOf(table, tideline.Insert, userKey(id), tick, `{"Day":"2026-12-0`+day+`"}`)
			}
			f.transactional(`CREATE TABLE "Users" ("Id" bigint PRIMARY KEY, "Day" date NOT NULL CONSTRAINT once UNIQUE);
				CREATE TABLE pets (owner bigint REFERENCES "Users" ON DELETE CASCADE)`, table)
			f.write(day(1, 1, "1"), day(2, 1, "2"))
			swap := []tideline.Change{day(1, 2, "2"), day(2, 2, "1")}
			f.fails(f.try(swap...), tideline.BadChange, `"once"`, "DEFERRABLE")
			f.exec(`ALTER TABLE "Users" DROP CONSTRAINT once, ADD UNIQUE ("Day") DEFERRABLE`)
			f.write(swap...)
			f.delivered(table, swap...)
		},
		"a write too large for one commit is refused at once": func(f *fixture) {
			f.transactional(pgShopTables, users, pgCarts)
			large := insert(1, 1, user(strings.Repeat("x", 1<<20), "Oslo"))
			require.ErrorIs(f, f.try(slices.Repeat([]tideline.Change{large}, 400)...), sink.ErrTooLarge)
			f.delivered(users)
		},
	}.run(t, preparePostgres)
}

func namesRefusedChange(f *fixture) {
	f.transactional(pgShopTables, users, pgCarts)
	ann, bo := insert(1, 1, user("Ann", "Oslo")), insert(2, 1, user("Bo", "Bern"))
	f.write(ann, bo, pgCart(1, 1, `"1"`))
	for _, refused := range []struct {
		change tideline.Change
		word   string
	}{
		{pgCart(9, 2, `"9"`), `"owned"`},
		{remove(1, 2), `"owned"`},
		{pgCart(9, 2, "null"), `"Owner"`},
		{insert(9, 2, user("Ann", "Rome")), "Users_Name_key"},
		{insert(9, 2, user("Di", planted)), "Users_City_check"},
		{insert(9, 2, user("Di\x00", "Rome")), "NUL"},
	} {
		err := f.try(pgCart(3, 2, `"3"`), patch(2, 2, `{"Name":"Bob"}`),
			refused.change, insert(3, 2, user("Cy", "Rome")), pgCart(4, 2, `"2"`))
		f.fails(err, tideline.BadChange, refused.word)
		f.blames(err, "", refused.change.ID)
		f.delivered(users, ann, bo)
	}
}
