package conformance

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
)

func TestPostgresTables(t *testing.T) {
	postgresCases{
		"a table without key columns holds one row":                       holdsOneRow,
		"no source name collides with one that the sink or its SQL uses":  namesNeverCollide,
		"a table that cannot take the source's rows is refused by column": refusesUnfitTables,
		"row-level security never hides a write":                          rowSecurity,
		"a value is never rounded or cut, and its change is named":        neverRoundsOrCuts,
		"versions that the first release stored are honoured":             honoursFirstVersions,
		"a name that is taken by something else is reported": func(f *fixture) {
			f.exec(`CREATE TABLE other (n int)`, `CREATE INDEX "Users" ON other (n)`)
			f.fails(f.check(), tideline.NeedsOperator, `"Users"`, "index", "sink.rename")
			err := f.try(insert(1, 1, user("Ann", "Oslo")))
			f.fails(err, tideline.NeedsOperator, `"Users"`, "index", "sink.rename")
			f.blames(err, "Users", "")
		},
		"identity keys and columns that fill themselves are accepted": func(f *fixture) {
			f.exec(`CREATE TABLE "Users" ("Id" bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, "Name" text NOT NULL,
				"City" text,
				seen timestamptz NOT NULL DEFAULT now(), n int GENERATED ALWAYS AS IDENTITY)`)
			require.NoError(f, f.check())
			f.write(insert(777, 1, user("Ann", "Oslo")))
			f.write(update(777, 2, user("Bo", "Bern")))
			f.holds(777, user("Bo", "Bern"))
		},
		"a row that is too large is not blamed on an index": func(f *fixture) {
			pairs, cells := []string{"Id", "INT64"}, []string(nil)
			for i := range 1023 {
				pairs = append(pairs, fmt.Sprint("C", i), "INT64")
				cells = append(cells, fmt.Sprintf(`"C%d":"1"`, i))
			}
			change := changeOf(tableOf("Wide", 1, pairs...), tideline.Insert,
				userKey(1), 1, "{"+strings.Join(cells, ",")+"}")
			err := f.try(change)
			f.fails(err, tideline.BadChange, "row", "8,160 bytes")
			f.blames(err, "", change.ID)
		},
		"a fault of one table among several names its source table": func(f *fixture) {
			carts := tableOf("Carts", 1, "Id", "INT64")
			cart := func(tick int) tideline.Change { return changeOf(carts, tideline.Insert, userKey(1), tick, `{}`) }
			f.asOwner()
			f.config.Rename = map[string]string{"Carts": "baskets"}
			f.write(insert(1, 1, user("Ann", "Oslo")), cart(1))
			f.exec("REVOKE INSERT ON baskets FROM " + f.id)
			err := f.try(insert(1, 2, user("Bo", "Bern")), cart(2))
			f.fails(err, tideline.NeedsOperator, "privilege")
			f.blames(err, "Carts", "")
			f.exec("REVOKE INSERT ON tideline_versions FROM " + f.id)
			f.blames(f.try(cart(2)), "", "")
		},
		"partial updates of different columns share a write": func(f *fixture) {
			f.write(manyUsers(1, 1, "Ann")...)
			f.write(patch(1, 2, `{"Name":"Bo"}`), patch(2, 2, `{"City":null}`),
				patch(3, 2, `{}`), patch(4, 2, `{"City":"Rome","Name":"Cy"}`))
			f.holds(1, user("Bo", "Oslo"))
			f.holds(2, `{"Name":"Ann","City":null}`)
			f.holds(3, user("Ann", "Oslo"))
			f.holds(4, user("Cy", "Rome"))
		},
	}.run(t, preparePostgres)
}

func holdsOneRow(f *fixture) {
	settings := tableOf("Settings", 0, "Level", "INT64", "Mode", "STRING")
	f.source.tables = []schema.Table{settings}
	require.NoError(f, f.check())
	f.write(append(manyUsers(1, 1, "Ann"), changeOf(settings, tideline.Insert, nil, 1, `{"Level":"1","Mode":"a"}`))...)
	whole := changeOf(settings, tideline.Update, nil, 2, `{"Level":"2","Mode":"b"}`)
	part := changeOf(settings, tideline.Update, nil, 3, `{"Level":"3"}`)
	part.Partial = true
	f.write(whole)
	f.write(part)
	f.write(whole)
	require.NoError(f, f.check())
	require.Equal(f, "3b", f.queryText(`SELECT "Level" || "Mode" FROM "Settings"`))
	f.delivered(settings, part)
	f.write(changeOf(settings, tideline.Delete, nil, 4, ""))
	f.delivered(settings)
}

func namesNeverCollide(f *fixture) {
	f.source.tables = nil
	for _, name := range []string{
		"Orders", "Orders_pkey", "Orders_pkey_pkey", "_Orders", "tideline_versions_pkey", "tideline_versions_deleted",
		"excluded", "t", "u", "s0", "pg_class", "pg_settings", "text", "shop.Orders", "shop.Orders_pkey",
	} {
		f.source.tables = append(f.source.tables,
			tableOf(name, 1, "n", "INT64", "t", "STRING", "u", "STRING", "c0", "STRING", "excluded", "STRING"))
	}
	require.NoError(f, f.check())
	for _, table := range f.source.tables {
		change := changeOf(table, tideline.Insert, keyOf(table, `"1"`), 1, `{"t":"a","u":"b","c0":"c","excluded":"d"}`)
		f.write(change)
		require.NoError(f, f.check())
		change.Op = tideline.Update
		change.Partial = true
		change.CommitTime = at(2)
		change.New = tideline.Values(`{"t":"e"}`)
		f.write(change)
		f.delivered(table, change)
	}
}

func refusesUnfitTables(f *fixture) {
	f.exec("CREATE DOMAIN filled AS int NOT NULL",
		"CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false)")
	f.source.tables = []schema.Table{tableOf("Users", 1, "Id", "STRING", "N", "INT64")}
	const fit = `"Users" ("Id" text PRIMARY KEY, "N" bigint`
	for definition, words := range map[string][]string{
		`TABLE ` + fit + `, extra int NOT NULL)`: {
			`"extra"`, "NOT NULL",
		},
		`TABLE ` + fit + `, extra filled)`: {
			`"extra"`, "NOT NULL",
		},
		`TABLE ` + fit +
			` GENERATED ALWAYS AS IDENTITY)`: {`"N"`, "identity"},
		`UNLOGGED TABLE ` + fit +
			`)`: {"unlogged"},
		`TABLE ` + fit +
			`); CREATE RULE r AS ON DELETE TO "Users" DO INSTEAD NOTHING`: {"rule"},
		`TABLE "Users" ("Id" text PRIMARY KEY ` +
			`DEFERRABLE, "N" bigint)`: {`"Id"`, "deferrable"},
		`TABLE "Users" ("Id" text COLLATE caseless PRIMARY ` +
			`KEY, "N" bigint)`: {`"Id"`, "collation"},
		`TABLE "Users" ("Id" text GENERATED ALWAYS AS ('a') STORED PRIMARY ` +
			`KEY, "N" int)`: {`"Id"`, "generated"},
		`TABLE ` + fit +
			`) PARTITION BY LIST ("Id"); CREATE UNLOGGED TABLE part PARTITION OF "Users" DEFAULT`: {"unlogged"},
	} {
		f.exec(`DROP TABLE IF EXISTS "Users"`, "CREATE "+definition)
		f.fails(f.check(), tideline.NeedsOperator, append(words, `"Users"`)...)
		f.opened = nil
		err := f.try(changeOf(f.source.tables[0], tideline.Insert, keyOf(f.source.tables[0], `"a"`), 1, `{"N":"777"}`))
		f.fails(err, tideline.NeedsOperator, words...)
		f.blames(err, "Users", "")
	}
	f.exec(`DROP TABLE "Users"`, "CREATE TABLE "+fit+")", "ALTER TABLE tideline_versions SET UNLOGGED")
	f.fails(f.check(), tideline.NeedsOperator, schema.VersionsTable, "unlogged")
}

func rowSecurity(f *fixture) {
	f.asOwner()
	f.write(insert(1, 1, user("Ann", "Oslo")), insert(2, 1, user("Bo", "Bern")))
	refused := func(change tideline.Change) {
		f.Helper()
		err := f.try(change)
		f.fails(err, tideline.NeedsOperator, "row-level security", `"Users"`)
		f.blames(err, "Users", "")
		f.fails(f.check(), tideline.NeedsOperator, "row-level security", `"Users"`)
	}
	f.exec(`ALTER TABLE "Users" ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY`,
		`CREATE POLICY r ON "Users" FOR SELECT USING (true)`,
		`CREATE POLICY i ON "Users" FOR INSERT WITH CHECK (true)`, `CREATE POLICY u ON "Users" FOR UPDATE USING (true)`)
	gone := remove(1, 2)
	refused(gone)

	// Policies that let the sink's user do everything are no obstacle, while they last.
	f.exec(`CREATE POLICY d ON "Users" FOR DELETE TO ` + f.id + ` USING (true)`)
	require.NoError(f, f.check())
	f.write(gone)
	f.holds(1, "")
	f.exec(`CREATE POLICY narrow ON "Users" AS RESTRICTIVE FOR DELETE USING ("Id" > 5)`)
	refused(remove(2, 2))
}

func neverRoundsOrCuts(f *fixture) {
	f.exec("CREATE DOMAIN code AS varchar(3)",
		`CREATE TABLE "Fit" ("Id" smallint PRIMARY KEY, "Hundreds" numeric(8, -2), "Tens" numeric(8, -1),
		"Short" varchar(3), "Shorts" varchar(3)[], "Code" code, "Small" integer)`)
	table := tableOf("Fit", 1, "Id", "INT64", "Hundreds", "NUMERIC", "Tens", "INT64",
		"Short", "STRING", "Shorts", "ARRAY<STRING>", "Code", "STRING", "Small", "INT64")
	exact := changeOf(table, tideline.Insert, userKey(1), 1,
		`{"Hundreds":"1200","Tens":"0","Short":"é😀 ","Shorts":["abc"],"Code":"ab ","Small":"-2147483648"}`)
	for _, cell := range []string{
		`"Hundreds":"1234.5"`, `"Hundreds":"1230"`, `"Hundreds":"1.23e3"`, `"Tens":"15"`,
		`"Short":"abc   "`, `"Shorts":["abc "]`, `"Code":"abc "`, `"Small":"2147483648"`,
	} {
		change := changeOf(table, tideline.Insert, userKey(2), 1, "{"+cell+"}")
		err := f.try(exact, change)
		column, _, _ := strings.Cut(cell, ":")
		f.fails(err, tideline.BadChange, column)
		f.blames(err, "", change.ID)
	}
	f.write(exact, changeOf(table, tideline.Delete, userKey(1<<20), 1, ""))
	f.delivered(table, exact)
}

// The records are those that the first release stored for insert(1, 5) as "change a",
// remove(2, 5) as "change b", and a snapshot of user 3 at tick 5.
func honoursFirstVersions(f *fixture) {
	f.exec(`CREATE TABLE tideline_versions (
		  id bytea PRIMARY KEY, commit_ns bigint NOT NULL, first_ns bigint NOT NULL, applied text NOT NULL,
		    deleted_at timestamptz
		) WITH (fillfactor = 80)`,
		`INSERT INTO tideline_versions VALUES
		  ('\x9e7bb617d8bddbc031', 1796083200000000005, 1796083200000000005, 'change+a', NULL),
		  ('\x9e7bb617d8bddbc032', 1796083200000000005, 1796083200000000005, 'change+b', now()),
		  ('\x9e7bb617d8bddbc033', 1796083200000000005, 1796083200000000005, '*', NULL)`,
		`CREATE TABLE "Users" ("Id" bigint, "Name" text, "City" text, PRIMARY KEY ("Id"))`,
		`INSERT INTO "Users" VALUES (1, 'new', 'new'), (3, 'new', 'new')`)
	f.config.FixedSchema = true
	require.NoError(f, f.check())
	f.write(manyUsers(1, 4, "old")...)
	repeat := insert(1, 5, user("repeat", "repeat"))
	repeat.ID = "change a"
	f.write(repeat, patch(1, 5, `{"City":"tied"}`), patch(3, 5, `{"City":"tied"}`))
	f.holds(1, user("new", "tied"))
	f.holds(2, "")
	f.holds(3, user("new", "new"))
	f.holds(4, user("old", "Oslo"))
}
