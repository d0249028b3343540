package conformance

import (
	"slices"
	"strconv"

	"cloud.google.com/go/bigtable"
	"cloud.google.com/go/firestore"
	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
)

// reviewedUsers is users as the target has it, with a column that the source lacks.
var reviewedUsers = tableOf("Users", 1, "Id", "INT64", "Review", "STRING")

const approved, unreviewed = `{"Review":"approved"}`, `{"Review":null}`

var ownColumnPromises = []promise{
	{"an update or a read keeps the target's own columns", onTables, keepsOwnColumns},
	{"whole transactions keep the target's own columns", onSQL, func(f *fixture) {
		f.env.Transactional = true
		keepsOwnColumns(f)
	}},
	{"a soft delete keeps the target's own columns, and so does the row's return", onTables, func(f *fixture) {
		f.config.SoftDelete = true
		f.approveUsers(1, 2, 3)
		f.source.rows = []tideline.Change{insert(3, 9, user("Cy", "Rome"))}
		f.write(remove(1, 2), remove(2, 2), remove(3, 2))
		f.write(update(1, 3, user("Bo", "Bern")), insert(2, 3, user("Di", "Kyiv")), patch(3, 3, `{"City":"Rome"}`))
		f.holds(1, user("Bo", "Bern"))
		f.holds(3, user("Cy", "Rome"))
		f.reviews(approved, unreviewed, approved)
	}},
	{"a read clears a column that the pipeline has come to leave out", onTables, func(f *fixture) {
		f.approveUsers(1)
		narrow := tableOf("Users", 1, "Id", "INT64", "Name", "STRING")
		f.source.tables = []schema.Table{narrow}
		f.source.origin.Watched = map[string][]string{"Users": users.ColumnNames()}
		f.env.CutsColumns, f.opened = true, nil
		f.write(asRead(changeOf(narrow, tideline.Insert, userKey(1), 2, `{"Name":"Bo"}`)))
		f.holds(1, `{"Name":"Bo","City":null}`)
		f.reviews(approved)
	}},
	{"the target's own column takes its default in a new row, and only there", onSQL, func(f *fixture) {
		f.env.Transactional = true
		f.createUsers(f.pick(", Review STRING(MAX) DEFAULT ('new')", `, "Review" text DEFAULT 'new'`))
		f.write(insert(1, 1, user("Ann", "Oslo")), insert(2, 1, user("Bo", "Bern")))
		f.approve(2)
		f.write(update(2, 2, user("Cy", "Rome")), update(3, 2, user("Di", "Kyiv")))
		f.reviews(`{"Review":"new"}`, approved, `{"Review":"new"}`)
	}},
	{"rows that swap unique values keep the target's own columns", []string{"postgres"}, func(f *fixture) {
		f.transactional(
			`CREATE TABLE "Users" ("Id" bigint PRIMARY KEY, "Name" text UNIQUE, "City" text, "Review" text)`, users)
		f.write(insert(1, 1, user("Ann", "Oslo")), insert(2, 1, user("Bo", "Bern")))
		f.approve(1)
		f.approve(2)
		swap := []tideline.Change{
			update(1, 2, user("Bo", "Oslo")), update(2, 2, user("Ann", "Bern")), update(3, 2, user("Cy", "Rome")),
		}
		f.write(swap...)
		f.delivered(users, swap...)
		f.reviews(approved, approved, unreviewed)
	}},
	{"a table without key columns keeps its own columns", []string{"postgres"}, func(f *fixture) {
		table := tableOf("Settings", 0, "Mode", "STRING")
		f.exec(`CREATE TABLE "Settings" ("Mode" text, review text)`)
		f.write(changeOf(table, tideline.Update, nil, 1, `{"Mode":"a"}`))
		f.exec(`UPDATE "Settings" SET review = 'approved'`)
		f.write(changeOf(table, tideline.Update, nil, 2, `{"Mode":"b"}`))
		require.Equal(f, "b approved", f.queryText(`SELECT concat_ws(' ', "Mode", review) FROM "Settings"`))
	}},
}

func keepsOwnColumns(f *fixture) {
	f.approveUsers(1, 2, 3, 4, 5)
	f.write(
		update(1, 2, user("Bo", "Bern")),
		asRead(insert(2, 2, user("Cy", "Rome"))),
		patch(3, 2, `{"Name":"Di"}`), update(3, 3, `{"Name":"Ed","City":null}`),
		// These two are other rows than those that were approved.
		remove(4, 2), insert(4, 3, user("Flo", "Kyiv")), update(4, 4, user("Flo", "Riga")),
		remove(5, 2), update(5, 3, user("Gus", "Graz")),
		update(6, 2, user("Hal", "Lund")),
	)
	f.holds(1, user("Bo", "Bern"))
	f.holds(2, user("Cy", "Rome"))
	f.holds(3, `{"Name":"Ed","City":null}`)
	f.holds(6, user("Hal", "Lund"))
	f.reviews(approved, approved, approved, unreviewed, unreviewed, unreviewed)
}

// approveUsers makes users, and gives each a value in a column of the target's own.
func (f *fixture) approveUsers(ids ...int) {
	if f.on(onSQL...) {
		f.createUsers(f.pick(", Review STRING(MAX)", `, "Review" text`))
	}
	for _, id := range ids {
		f.write(insert(id, 1, user("Ann", "Oslo")))
		f.approve(id)
	}
}

// approve uses the vendor's client, as the target's own application would.
func (f *fixture) approve(id int) {
	var err error
	switch f.backend {
	case "postgres":
		f.exec(`UPDATE "Users" SET "Review" = 'approved' WHERE "Id" = ` + strconv.Itoa(id))
	case "bigtable":
		mutation := bigtable.NewMutation()
		mutation.Set("row", "Review", bigtable.ServerTime, []byte("approved"))
		err = f.bigtable().Apply(f.ctx, "Users#"+strconv.Itoa(id), mutation)
	case "firestore":
		_, err = f.firestore().Doc("Users/"+strconv.Itoa(id)).Update(f.ctx,
			[]firestore.Update{{Path: "Review", Value: "approved"}})
	default:
		mutation := spanner.Update("Users", []string{"Id", "Review"}, []any{id, "approved"})
		_, err = f.spanner().Apply(f.ctx, []*spanner.Mutation{mutation})
	}
	require.NoError(f, err)
}

// reviews requires the own column of the users from 1 on to have these values.
func (f *fixture) reviews(want ...string) {
	f.Helper()
	got := slices.Clone(want)
	for i := range got {
		got[i] = string(f.lookup(reviewedUsers, userKey(i+1)).Values)
	}
	require.Equal(f, want, got)
}
