package conformance

import (
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

var (
	paidOrders = tableOf("PaidOrders", 1, "OrderID", "INT64", "ShipTo", "STRING")
	snakeCased = tableOf("paid_orders", 1, "order_id", "INT64", "ship_to", "STRING")
)

var shapePromises = []promise{
	{"a naming respells tables and columns",
		append([]string{"jsonl", "webhook", "pubsub"}, onTables...), func(f *fixture) {
			f.config.Naming, f.source.tables = tideline.NamingSnakeCase, []schema.Table{paidOrders}
			change := changeOf(paidOrders, tideline.Update, keyOf(paidOrders, `"1"`), 1, `{"ShipTo":"Oslo"}`)
			respelt := withID(change.ID,
				changeOf(snakeCased, tideline.Update, keyOf(snakeCased, `"1"`), 1, `{"ship_to":"Oslo"}`))
			change.Old = tideline.Values(`{"ShipTo":"Rome"}`)
			respelt.Old = tideline.Values(`{"ship_to":"Rome"}`)
			require.NoError(f, f.check())
			f.write(change)
			if f.on(onTables...) {
				f.delivered(paidOrders, change)
			}
			f.config.Naming, f.opened = "", nil
			f.delivered(snakeCased, respelt)
			if f.on(onSQL...) {
				require.Equal(f, "order_id,ship_to", f.queryText("SELECT column_name FROM "+
					"information_schema.columns WHERE table_name = 'paid_orders' ORDER BY ordinal_position"))
			}
		}},
	{"a rename wins over a naming, and a repair follows both", onTables, func(f *fixture) {
		f.config.Naming = tideline.NamingLower
		f.config.Rename = map[string]string{"USERS": "People"}
		f.source.rows = []tideline.Change{insert(1, 5, user("Ann", "Bern"))}
		f.write(patch(1, 2, `{"City":"Bern"}`))
		f.holds(1, user("Ann", "Bern"))
		f.config.Naming = ""
		f.config.Rename = nil
		f.opened = nil
		people := tableOf("People", 1, "id", "INT64", "name", "STRING", "city", "STRING")
		f.delivered(people, changeOf(people, tideline.Insert, keyOf(people, `"1"`), 5, `{"name":"Ann","city":"Bern"}`))
	}},
	{"names that collide are refused, both named", []string{"jsonl", "postgres", "bigtable"}, refusesCollisions},
	{"a soft delete keeps the row until its key is inserted again", onTables, softDeletes},
	{"a soft delete keeps what the same write set, and makes no row", onTables, func(f *fixture) {
		f.config.SoftDelete = true
		f.write(insert(2, 1, user("Bo", "Bern")))
		f.write(insert(1, 1, user("Ann", "Oslo")), remove(1, 2000), patch(2, 2, `{"City":"Rome"}`),
			remove(2, 3000), remove(3, 1), patch(4, 1, `{"City":"Rome"}`), remove(4, 2))
		f.delivered(users)
		f.keeps(1, user("Ann", "Oslo"), at(2000))
		f.keeps(2, user("Bo", "Rome"), at(3000))
		require.Equal(f, at(2), f.lookup(users, userKey(4)).Version)
		require.Zero(f, f.source.reads.Load())
		f.config.SoftDelete, f.opened = false, nil
		require.Len(f, f.keys(users), 2)
	}},
}

func refusesCollisions(f *fixture) {
	twin := tableOf("Paid_Orders", 1, "Id", "INT64")
	wide := tableOf("Wide", 1, "Id", "INT64", "UserID", "INT64", "UserId", "INT64")
	f.config.Naming = tideline.NamingSnakeCase
	f.write(insert(1, 1, user("Ann", "Oslo")))
	f.source.tables = []schema.Table{users, paidOrders, twin, wide}
	f.fails(f.check(), tideline.NeedsOperator, `"PaidOrders" and "Paid_Orders"`, `"UserID" and "UserId"`)
	order := changeOf(paidOrders, tideline.Insert, keyOf(paidOrders, `"1"`), 1, `{}`)
	f.failsForTable(f.try(order), "PaidOrders", `"Paid_Orders"`)
	narrow := tableOf("Wide", 1, "Id", "INT64", "UserID", "INT64")
	f.failsForTable(f.try(changeOf(narrow, tideline.Insert, userKey(1), 1, `{"UserID":"1"}`)), "Wide", `"UserId"`)
	f.write(insert(2, 1, user("Bo", "Bern")))
	f.source.tables = []schema.Table{users, paidOrders}
	f.write(order)
}

func softDeletes(f *fixture) {
	f.config.SoftDelete = true
	require.NoError(f, f.check())
	f.write(insert(1, 1, user("Ann", "Oslo")))
	f.keeps(1, user("Ann", "Oslo"), time.Time{})
	f.write(remove(1, 2000))
	f.write(remove(1, 3000))
	f.write(insert(1, 2500, user("Late", "Late")))
	f.keeps(1, user("Ann", "Oslo"), at(2000))
	require.Equal(f, sink.Row{Version: at(3000)}, f.lookup(users, userKey(1)))
	require.Empty(f, f.keys(users))

	f.write(insert(1, 4000, `{"Name":"Bo"}`))
	f.keeps(1, `{"Name":"Bo","City":null}`, time.Time{})

	// The insert between these was skipped, so the row must come from the source.
	f.source.rows = []tideline.Change{insert(1, 7000, user("Cy", "Rome"))}
	f.write(remove(1, 5000))
	f.write(patch(1, 6000, `{"City":"Rome"}`))
	f.keeps(1, user("Cy", "Rome"), time.Time{})
	f.holds(1, user("Cy", "Rome"))
}

// keeps requires a row of users to be stored so, as a sink that knows nothing of soft deletes sees it.
func (f *fixture) keeps(id int, values string, deletedAt time.Time) {
	f.Helper()
	plain := *f
	plain.config.SoftDelete, plain.opened = false, nil
	column, mark := "_deleted_at", "null"
	if f.on(onSpanner...) {
		column = "tideline_deleted_at"
	}
	if !deletedAt.IsZero() {
		mark = quoted(deletedAt.Format(time.RFC3339Nano))
	}
	table := tableOf("Users", 1, "Id", "INT64", "Name", "STRING", "City", "STRING", column, "TIMESTAMP")
	require.Equal(f, values[:len(values)-1]+`,"`+column+`":`+mark+`}`, string(plain.lookup(table, userKey(id)).Values))
}
