package conformance

import (
	"fmt"
	"strings"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// pick returns the statement for the fixture's dialect.
func (f *fixture) pick(googleSQL, postgres string) string {
	if f.on("spanner") {
		return googleSQL
	}
	return postgres
}

// createUsers makes the table as an operator would, with more definitions.
func (f *fixture) createUsers(more string) {
	f.exec(f.pick(
		"CREATE TABLE Users (Id INT64, Name STRING(5), City STRING(MAX)"+more+") PRIMARY KEY (Id)",
		`CREATE TABLE "Users" ("Id" bigint PRIMARY KEY, "Name" varchar(5), "City" text`+more+")"))
}

var schemaPromises = []promise{
	{"new columns are added under concurrent writes", onSQL, func(f *fixture) {
		f.write(insert(100, 1, user("Ann", "Oslo")))
		workers, whole := []tideline.Sink{f.sink(), f.open()}, []string{"Id", "INT64"}
		var changes []tideline.Change
		var writes errgroup.Group
		for id := range 12 {
			name := fmt.Sprint("C", id/3)
			if id%3 == 0 {
				whole = append(whole, name, "INT64")
			}
			change := changeOf(tableOf("Users", 1, "Id", "INT64", name, "INT64"),
				tideline.Insert, userKey(id), 1, fmt.Sprintf(`{"%s":"%d"}`, name, id))
			changes = append(changes, change)
			writes.Go(func() error { return workers[id%2].Write(f.ctx, []tideline.Change{change}) })
		}
		require.NoError(f, writes.Wait())
		f.holds(100, user("Ann", "Oslo"))
		f.write(remove(100, 2))
		f.delivered(tableOf("Users", 1, whole...), changes...)
	}},
	{"a dropped column or table is made again", onSQL, func(f *fixture) {
		f.write(insert(1, 1, user("Ann", "Oslo")))
		f.exec(f.pick("ALTER TABLE Users DROP COLUMN City", `ALTER TABLE "Users" DROP COLUMN "City"`))
		f.write(patch(1, 2, `{"City":"Bern"}`))
		f.holds(1, user("Ann", "Bern"))
		f.exec(f.pick("DROP TABLE Users", `DROP TABLE "Users"`))
		f.write(insert(1, 3, user("Bo", "Rome")))
		f.holds(1, user("Bo", "Rome"))
	}},
	{"a table can be renamed", onTables, func(f *fixture) {
		f.config.Rename = map[string]string{"users": "People"}
		change := insert(1, 1, user("Ann", "Oslo"))
		f.write(change)
		f.delivered(users, change)
		f.config.Rename, f.opened = nil, nil
		f.delivered(users)
		f.delivered(schema.Table{Name: "People", Columns: users.Columns, PrimaryKey: users.PrimaryKey}, change)
	}},
	{"a fixed schema is never changed", append([]string{"bigtable"}, onSQL...), fixedSchema},
	{"tables that couple keys are refused by name", onSQL, refusesCouplings},
	{"replacing a row keeps its interleaved children", onSpanner, func(f *fixture) {
		f.createUsers("")
		f.exec(f.pick(
			"CREATE TABLE Pets (Id INT64, Pet INT64) PRIMARY KEY (Id, "+
				"Pet), INTERLEAVE IN PARENT Users ON DELETE CASCADE",
			`CREATE TABLE "Pets" ("Id" bigint, "Pet" bigint, PRIMARY KEY ("Id", `+
				`"Pet")) INTERLEAVE IN PARENT "Users" ON DELETE CASCADE`))
		pets := tableOf("Pets", 2, "Id", "INT64", "Pet", "INT64")
		pet := changeOf(pets, tideline.Insert, keyOf(pets, `"1"`, `"1"`), 1, `{}`)
		f.fails(f.check(), tideline.NeedsOperator, `"Users"`, "interleaving", `"Pets"`)
		f.fails(f.try(pet), tideline.NeedsOperator, "interleaving")
		f.config.AllowConstraints, f.opened = true, nil
		f.fails(f.try(pet), tideline.BadChange)
		f.write(insert(1, 1, user("Ann", "Oslo")), pet)
		f.write(insert(1, 2, `{"Name":"Bo"}`))
		f.holds(1, `{"Name":"Bo","City":null}`)
		f.delivered(pets, pet)
	}},
	{"an existing table is respected", onSQL, func(f *fixture) {
		f.createUsers(f.pick(", Loud STRING(MAX) AS (UPPER(Name)) STORED",
			`, "Loud" text GENERATED ALWAYS AS (upper("Name")) STORED`))
		table := tableOf("Users", 1, "Id", "INT64", "Name", "STRING", "Loud", "STRING")
		f.write(changeOf(table, tideline.Insert, userKey(1), 1, `{"Name":"Ann","Loud":"ignored"}`))
		require.Equal(f, `{"Name":"Ann","Loud":"ANN"}`, string(f.lookup(table, userKey(1)).Values))
		f.fails(f.try(patch(1, 2, `{"Name":"`+planted+`"}`)), tideline.BadChange)
		f.holds(1, `{"Name":"Ann","City":null}`)

		f.source.tables = []schema.Table{tableOf("Users", 1, "Id", "INT64", "City", "BYTES")}
		f.fails(f.check(), tideline.NeedsOperator, `"City"`, "cannot hold BYTES")
		f.source.tables = []schema.Table{tableOf("Users", 2, "Id", "INT64", "Name", "STRING")}
		f.fails(f.check(), tideline.NeedsOperator, "primary key")
	}},
	{"a missing database is created unless the schema is fixed", []string{"spanner"}, func(f *fixture) {
		change, name := insert(1, 1, user("Ann", "Oslo")), f.config.Database+"new"
		f.config.Database = strings.Replace(name, "/instances/", "/instances/no-", 1)
		f.fails(f.check(), tideline.NeedsOperator, "instance")
		f.config.Database, f.config.FixedSchema = name, true
		f.fails(f.check(), tideline.NeedsOperator, name)
		f.fails(f.try(change), tideline.NeedsOperator, name)
		f.config.FixedSchema, f.opened = false, nil
		require.NoError(f, f.check())
		f.delivered(users)
		var writes errgroup.Group
		for _, worker := range []tideline.Sink{f.sink(), f.open()} {
			writes.Go(func() error { return f.persist(worker, change) })
		}
		require.NoError(f, writes.Wait())
		f.delivered(users, change)
	}},
	{"a table without key columns holds one row, or is refused by check", onTables, func(f *fixture) {
		table := tableOf("Settings", 0, "V", "STRING")
		if f.on("spanner-pg") {
			f.source.tables = []schema.Table{table}
			f.fails(f.check(), tideline.NeedsOperator, `"Settings"`, "no key columns")
			f.failsForTable(f.try(changeOf(table, tideline.Insert, nil, 1, `{"V":"a"}`)), "Settings", "no key columns")
			return
		}
		later := changeOf(table, tideline.Update, nil, 2, `{"V":"b"}`)
		later.Partial = true
		f.write(changeOf(table, tideline.Insert, nil, 1, `{"V":"a"}`))
		f.write(later)
		f.delivered(table, later)
	}},
}

func fixedSchema(f *fixture) {
	change, loose := insert(1, 1, user("Ann", "Oslo")), f.open()
	f.config.FixedSchema = true
	named := []string{f.id}
	if f.on(onSQL...) {
		named = []string{`"Users"`, schema.VersionsTable}
	}
	f.fails(f.check(), tideline.NeedsOperator, named...)
	f.fails(f.try(change), tideline.NeedsOperator)
	require.NoError(f, loose.Write(f.ctx, []tideline.Change{remove(2, 1)}))
	require.NoError(f, f.check())
	f.write(change)
	if f.on(onSQL...) {
		wider := tableOf("Users", 1, "Id", "INT64", "Age", "INT64")
		f.source.tables = []schema.Table{wider}
		f.fails(f.try(changeOf(wider, tideline.Insert, userKey(1), 2, `{"Age":"7"}`)),
			tideline.NeedsOperator, `"Age"`, "add it")
		f.fails(f.check(), tideline.NeedsOperator, `"Age"`)
	}
	f.delivered(users, change)
}

func refusesCouplings(f *fixture) {
	require.NoError(f, f.sink().(sink.Checker).Check(f.ctx))
	f.createUsers("")
	f.exec(
		f.pick("CREATE UNIQUE INDEX one_name ON Users (Name)", `CREATE UNIQUE INDEX one_name ON "Users" ("Name")`),
		f.pick("CREATE INDEX harmless ON Users (City)", `CREATE INDEX harmless ON "Users" ("City")`),
		f.pick("CREATE TABLE Carts (Id INT64, Owner INT64, "+
			"CONSTRAINT owned FOREIGN KEY (Owner) REFERENCES Users (Id)) PRIMARY KEY (Id)",
			`CREATE TABLE "Carts" ("Id" bigint PRIMARY KEY, "Owner" bigint, `+
				`CONSTRAINT owned FOREIGN KEY ("Owner") REFERENCES "Users" ("Id"))`))
	carts := tableOf("Carts", 1, "Id", "INT64", "Owner", "INT64")
	f.source.tables = []schema.Table{users, carts}
	first := insert(1, 1, user("Ann", "Oslo"))
	f.fails(f.try(first), tideline.NeedsOperator, `"Users"`,
		`unique index "one_name"`, `foreign key "owned"`, "allowConstraints")
	err := f.check()
	f.fails(err, tideline.NeedsOperator, `"Users"`, `"Carts"`)
	require.NotContains(f, err.Error(), "harmless")

	f.config.AllowConstraints, f.opened = true, nil
	require.NoError(f, f.check())
	f.write(first)
	f.fails(f.try(insert(2, 1, user("Ann", planted))), tideline.BadChange)
	f.fails(f.try(changeOf(carts, tideline.Insert, userKey(1), 1, `{"Owner":"9"}`)), tideline.BadChange)
	f.delivered(users, first)
}
