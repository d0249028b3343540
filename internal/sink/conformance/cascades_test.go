package conformance

import (
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
)

// cartsOfUsers is the source's foreign key from carts to users.
var cartsOfUsers = schema.Link{Child: "Carts", Columns: []string{"Owner"}, Parent: "Users"}

// filtered returns a table under a source.where that reads one of its columns.
func filtered(table schema.Table, column int) schema.Table {
	table.Reads = table.Columns[column : column+1]
	return table
}

// createCarts gives the target users, and carts that go when their owner does.
func (f *fixture) createCarts(action string) {
	f.createUsers("")
	f.exec(f.pick(
		"CREATE TABLE Carts (Id INT64, Owner INT64, "+
			"CONSTRAINT owned FOREIGN KEY (Owner) REFERENCES Users (Id) ON DELETE "+action+") PRIMARY KEY (Id)",
		`CREATE TABLE "Carts" ("Id" bigint PRIMARY KEY, "Owner" bigint, `+
			`CONSTRAINT owned FOREIGN KEY ("Owner") REFERENCES "Users" ("Id") ON DELETE `+action+")"))
	f.env.Transactional = true
	f.source.tables = []schema.Table{users, pgCarts}
	f.source.links = []schema.Link{cartsOfUsers}
}

// refusesDeletes requires that neither a check nor a write lets a user be deleted.
func (f *fixture) refusesDeletes(words ...string) {
	f.Helper()
	f.fails(f.check(), tideline.NeedsOperator, words...)
	f.failsForTable(f.open().Write(f.ctx, []tideline.Change{remove(1, 2)}), "Users", words...)
}

var cascadePromises = []promise{
	{"a cascade from a row that can leave its filter is refused", onSQL, func(f *fixture) {
		f.createCarts("CASCADE")
		cart := pgCart(1, 1, `"1"`)
		f.write(insert(1, 1, user("Ann", "Oslo")), cart)
		byCity := filtered(users, 2)
		for _, tables := range [][]schema.Table{{byCity}, {byCity, filtered(pgCarts, 1)}, {byCity, pgCarts}} {
			f.source.tables = tables
			f.refusesDeletes(`"owned"`, "Carts", "source.where")
		}
		f.env.Transactional, f.config.AllowConstraints = false, true
		f.refusesDeletes(`"owned"`, "source.where")
		f.delivered(pgCarts, cart)

		f.config.SoftDelete = true
		require.NoError(f, f.check(), "a soft delete sets off no cascade")
	}},
	{"a cascade from a table that is filtered by key needs its children filtered too", onSQL, func(f *fixture) {
		f.createCarts("CASCADE")
		f.source.tables = []schema.Table{filtered(users, 0), pgCarts}
		f.refusesDeletes(`"owned"`, "source.where")
		f.source.tables[1] = filtered(pgCarts, 1)
		require.NoError(f, f.check())
	}},
	{"a cascade that the source's constraints do not cover is refused", onSQL, func(f *fixture) {
		f.createCarts("CASCADE")
		otherColumn := schema.Link{Child: "Carts", Columns: []string{"Id"}, Parent: "Users"}
		for _, links := range [][]schema.Link{nil, {otherColumn}} {
			f.source.links = links
			f.refusesDeletes(`"owned"`, "NO ACTION", "allowConstraints")
		}
		f.source.tables = []schema.Table{users}
		require.NoError(f, f.check(), "the target's own tables may follow the replica's")
		f.source.tables = []schema.Table{pgCarts}
		f.fails(f.check(), tideline.NeedsOperator, `"owned"`, "does not deliver")
		f.config.AllowConstraints = true
		require.NoError(f, f.check())
	}},
	{"a foreign key that only refuses needs no cover", onSQL, func(f *fixture) {
		f.createCarts("NO ACTION")
		f.source.tables, f.source.links = []schema.Table{filtered(users, 2), pgCarts}, nil
		require.NoError(f, f.check())
	}},
	{"an interleaving that cascades is judged as a foreign key is", onSpanner, func(f *fixture) {
		f.createFamily()
		f.source.tables[0] = filtered(users, 2)
		f.refusesDeletes("interleaving", "Pets", "source.where")
		f.source.tables[0], f.source.links = users, f.source.links[1:]
		f.refusesDeletes("interleaving", "Pets", "NO ACTION")
	}},
	{"a cascade from a column outside the key is refused", onSpanner, func(f *fixture) {
		f.createUsers("")
		f.exec(f.pick(
			"CREATE TABLE Tags (Id INT64, Name STRING(5), "+
				"CONSTRAINT named FOREIGN KEY (Name) REFERENCES Users (Name) ON DELETE CASCADE) PRIMARY KEY (Id)",
			`CREATE TABLE "Tags" ("Id" bigint PRIMARY KEY, "Name" varchar(5), `+
				`CONSTRAINT named FOREIGN KEY ("Name") REFERENCES "Users" ("Name") ON DELETE CASCADE)`))
		f.env.Transactional = true
		f.refusesDeletes(`"named"`, "outside the primary key")
	}},
	{"SET NULL and SET DEFAULT are cascades, also between partitions and under other names",
		[]string{"postgres"}, func(f *fixture) {
			f.env.Transactional, f.config.Naming = true, tideline.NamingSnakeCase
			f.config.Rename = map[string]string{"Users": "shop.people"}
			f.exec(`CREATE SCHEMA shop;
			CREATE TABLE shop.people (id bigint PRIMARY KEY, name text, city text) PARTITION BY RANGE (id);
			CREATE TABLE few PARTITION OF shop.people DEFAULT;
			CREATE TABLE carts (id bigint PRIMARY KEY, owner bigint) PARTITION BY RANGE (id);
			CREATE TABLE small PARTITION OF carts DEFAULT`)
			for _, action := range []string{"SET NULL", "SET DEFAULT"} {
				f.exec("ALTER TABLE small DROP CONSTRAINT IF EXISTS owned, " +
					"ADD CONSTRAINT owned FOREIGN KEY (owner) REFERENCES few ON DELETE " + action)
				f.source.tables = []schema.Table{filtered(users, 2), pgCarts}
				f.source.links = []schema.Link{cartsOfUsers}
				f.refusesDeletes(`"owned"`, "source.where")
				f.source.tables = []schema.Table{filtered(users, 0), filtered(pgCarts, 1)}
				require.NoError(f, f.check())
				f.source.links = nil
				f.refusesDeletes(`"owned"`, "NO ACTION")
			}
		}},
	{"a cascade that is added to a table in use removes nothing", []string{"postgres"}, func(f *fixture) {
		f.source.tables = []schema.Table{users, pgCarts}
		cart := pgCart(1, 1, `"1"`)
		f.write(insert(1, 1, user("Ann", "Oslo")), cart)
		f.exec(`ALTER TABLE "Carts" ADD CONSTRAINT owned FOREIGN KEY ("Owner") REFERENCES "Users" ON DELETE CASCADE`)
		f.failsForTable(f.try(remove(1, 2)), "Users", `"owned"`)
		f.delivered(pgCarts, cart)
	}},
}
