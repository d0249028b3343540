package conformance

import (
	"context"
	"strings"
	"time"

	admin "cloud.google.com/go/bigtable/admin/apiv2"
	"cloud.google.com/go/bigtable/admin/apiv2/adminpb"
	"cloud.google.com/go/firestore"
	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
)

// These cases look at the target through the vendor's client, as its users will.
var nativePromises = []promise{
	{"rows have the documented form", onTables, documentedForm},
	{"versions of deleted rows expire after 35 days", []string{"postgres"}, func(f *fixture) {
		f.write(remove(1, 1), remove(2, 2), remove(3, 3))
		f.write(insert(3, 4, user("Ann", "Oslo")))
		f.exec("UPDATE tideline_versions SET deleted_at = deleted_at - interval '34 " +
			"days' - CASE commit_ns % 10 WHEN 2 THEN interval '0' ELSE '2 days' END")
		f.expectSweep()
	}},
	{"versions of deleted rows expire after 35 days", []string{"firestore"}, func(f *fixture) {
		f.write(remove(1, 1), remove(2, 2), remove(3, 3))
		f.write(insert(3, 4, user("Ann", "Oslo")))
		records, err := f.firestore().Collection(schema.VersionsTable).OrderBy("expires", firestore.Asc).
			Documents(f.ctx).GetAll()
		require.NoError(f, err)
		require.Len(f, records, 2)
		for _, record := range records {
			shard, stamp, _ := strings.Cut(record.Data()["expires"].(string), " ")
			expires, err := time.Parse(time.RFC3339, stamp)
			require.NoError(f, err)
			days := 34
			if strings.Contains(record.Data()["version"].(string), "01Z") {
				days = 36
			}
			_, err = record.Ref.Update(f.ctx, []firestore.Update{
				{Path: "expires", Value: shard + " " + expires.AddDate(0, 0, -days).Format(time.RFC3339)},
			})
			require.NoError(f, err)
		}
		f.expectSweep()
	}},
	{"versions of deleted rows expire after 35 days", onSpanner, func(f *fixture) {
		f.write(remove(1, 1), insert(2, 1, user("Ann", "Oslo")))
		require.Regexp(f, `deleted_at.*35 DAY|1 MONTHS 5 DAYS.*deleted_at`, // the emulator's month has 30 days
			f.queryText("SELECT row_deletion_policy_expression FROM "+
				"information_schema.tables WHERE table_name = 'tideline_versions'"))
		require.Equal(f, "1", f.queryText("SELECT COUNT(deleted_at) FROM tideline_versions"))
		deleted, err := time.Parse(time.RFC3339Nano, f.queryText("SELECT MAX(deleted_at) FROM tideline_versions"))
		require.NoError(f, err)
		require.WithinDuration(f, time.Now(), deleted, time.Hour)
	}},
	{"versions of deleted rows expire after 35 days", []string{"bigtable"}, bigtableExpiry},
	{"check names a missing privilege", []string{"postgres"}, func(f *fixture) {
		f.exec("CREATE ROLE "+f.id+" LOGIN", "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
		owner := f.open()
		f.config.URL = postgresURL(f.id, postgresServer.link.addr(), f.id)
		f.fails(f.check(), tideline.NeedsOperator, "may not create", `"Users"`)
		require.NoError(f, owner.Write(f.ctx, []tideline.Change{remove(1, 1)}))
		f.exec("GRANT SELECT, INSERT, UPDATE ON ALL TABLES IN SCHEMA public TO " + f.id)
		f.fails(f.check(), tideline.NeedsOperator, "lacks DELETE", `"Users"`)
		f.fails(f.try(remove(1, 2)), tideline.NeedsOperator, "privilege")
		f.exec("GRANT DELETE ON ALL TABLES IN SCHEMA public TO " + f.id)
		require.NoError(f, f.check())
		f.write(remove(1, 2))
		f.config.URL = postgresURL(f.id, postgresServer.link.addr(), "nowhere")
		f.fails(f.check(), tideline.NeedsOperator, "does not exist")
	}},
	{"a schema change outlasts the write that began it", []string{"postgres"}, outlastsWrite},
	{"a key or number is never rounded", []string{"postgres"}, func(f *fixture) {
		f.exec(`CREATE TABLE "Prices" (at timestamptz PRIMARY KEY, price numeric(10, 2))`)
		table := tableOf("Prices", 1, "At", "TIMESTAMP", "Price", "NUMERIC")
		key := keyOf(table, `"2026-12-01T00:00:00.000001Z"`)
		f.fails(f.try(changeOf(table, tideline.Insert, keyOf(table, `"2026-12-01T00:00:00.000001001Z"`), 1, `{}`)),
			tideline.BadChange, "microseconds")
		f.fails(f.try(changeOf(table, tideline.Insert, key, 1, `{"Price":"1.005"}`)), tideline.BadChange, "round")
		exact := changeOf(table, tideline.Insert, key, 1, `{"Price":"1.5"}`)
		f.write(exact)
		f.delivered(table, exact)
	}},
	{"a partial update cannot grow a document past its limit", []string{"firestore"}, func(f *fixture) {
		half := quoted(strings.Repeat("x", 600_000))
		f.write(insert(1, 1, `{"Name":`+half+`}`))
		f.fails(f.try(patch(1, 2, `{"City":`+half+`}`)), tideline.BadChange, "1 MiB")
	}},
}

// expectSweep requires that of users 1 to 3, only the first loses its version.
func (f *fixture) expectSweep() {
	f.opened = nil
	f.write(insert(4, 1, user("Bo", "Bern")))
	require.Eventually(f, func() bool {
		return f.lookup(users, userKey(1)).Version.IsZero()
	}, patience, 20*time.Millisecond)
	require.Equal(f, at(2), f.lookup(users, userKey(2)).Version)
	require.Equal(f, at(4), f.lookup(users, userKey(3)).Version)
}

// queryText returns the first column of a query's rows, joined by commas.
func (f *fixture) queryText(sql string) (text string) {
	if f.on("postgres") {
		require.NoError(f, f.postgres(f.id).QueryRow(f.ctx, "SELECT array_to_string(array("+sql+"), ',')").Scan(&text))
		return text
	}
	var texts []string
	require.NoError(f, f.spanner().Single().Query(f.ctx, spanner.NewStatement(sql)).Do(func(row *spanner.Row) error {
		texts = append(texts, row.ColumnValue(0).GetStringValue())
		return nil
	}))
	return strings.Join(texts, ",")
}

func documentedForm(f *fixture) {
	table := tableOf("Items", 2, "Shop", "STRING", "Id", "INT64", "Price",
		"NUMERIC", "Photo", "BYTES", "Seen", "TIMESTAMP", "Sizes", "ARRAY<INT64>")
	table.PrimaryKey = []string{"Id", "Shop"}
	f.source.tables = []schema.Table{table}
	values := `{"Price":"1.5","Photo":"AQI=","Seen":"2026-12-01T00:00:00.000001999Z","Sizes":["8",null]}`
	if f.on(onSQL...) { // the table still gets all of the source's columns
		values = `{}`
	}
	f.write(changeOf(table, tideline.Insert, keyOf(table, `"a/b"`, `"7"`), 1, values))
	const spannerTypes = "SELECT spanner_type FROM information_schema.columns " +
		"WHERE table_name = 'Items' ORDER BY ordinal_position"
	const spannerKey = "SELECT column_name FROM information_schema.index_columns " +
		"WHERE table_name = 'Items' ORDER BY ordinal_position"
	const postgresTypes = ",bigint,numeric,bytea,timestamp with time zone,bigint[]"
	switch f.backend {
	case "spanner", "spanner-pg":
		require.Equal(f, f.pick("STRING(MAX),INT64,NUMERIC,BYTES(MAX),TIMESTAMP,ARRAY<INT64>",
			"character varying"+postgresTypes), f.queryText(spannerTypes))
		require.Equal(f, "Id,Shop", f.queryText(spannerKey))
	case "postgres":
		require.Equal(f, "text"+postgresTypes, f.queryText(`SELECT format_type(atttypid, `+
			`atttypmod) FROM pg_attribute WHERE attrelid = '"Items"'::regclass AND attnum > 0 ORDER BY attnum`))
		require.Equal(f, `PRIMARY KEY ("Id", "Shop")`, f.queryText(`SELECT pg_get_constraintdef(oid) `+
			`FROM pg_constraint WHERE conrelid = '"Items"'::regclass AND contype = 'p'`))
	case "bigtable":
		row, err := f.bigtable().ReadRow(f.ctx, "Items#a%2Fb#7")
		require.NoError(f, err)
		cells := make(map[string]string)
		for _, cell := range row["row"] {
			cells[cell.Column] = string(cell.Value)
		}
		require.Equal(f, map[string]string{
			"row:": "", "row:Shop": "a/b", "row:Id": "7", "row:Price": "1.5", "row:Photo": "\x01\x02",
			"row:Seen": "2026-12-01T00:00:00.000001999Z", "row:Sizes": `["8",null]`,
		}, cells)
	case "firestore":
		document, err := f.firestore().Doc("Items/a%2Fb#7").Get(f.ctx)
		require.NoError(f, err)
		require.Equal(f, map[string]any{
			"Shop":  "a/b",
			"Id":    int64(7),
			"Price": "1.5",
			"Photo": []byte{1, 2},
			"Seen":  at(1000),
			"Sizes": []any{int64(8), nil},
		}, document.Data())
	}
}

func bigtableExpiry(f *fixture) {
	f.write(remove(1, 1), remove(2, 1))
	f.write(insert(2, 2, user("Ann", "Oslo")))
	deleted, err := f.bigtable().ReadRow(f.ctx, "Users#1")
	require.NoError(f, err)
	require.Len(f, deleted, 1)
	require.WithinDuration(f, time.Now(), deleted["deleted"][0].Timestamp.Time(), time.Hour)
	revived, err := f.bigtable().ReadRow(f.ctx, "Users#2")
	require.NoError(f, err)
	require.Empty(f, revived["deleted"])

	client, err := admin.NewBigtableTableAdminClient(f.ctx, bigtableServer.running.ClientOptions()...)
	require.NoError(f, err)
	defer client.Close()
	table, err := client.GetTable(f.ctx, &adminpb.GetTableRequest{Name: f.config.Table})
	require.NoError(f, err)
	require.Equal(f, 35*24*time.Hour, table.ColumnFamilies["deleted"].GcRule.GetMaxAge().AsDuration())
	require.EqualValues(f, 1, table.ColumnFamilies["version"].GcRule.GetMaxNumVersions())

	// A table that an operator made gets the families that it lacks, but not under a rule that loses versions.
	for days, id := range map[time.Duration]string{40: f.id + "long", 1: f.id + "short"} {
		rule := &adminpb.GcRule{Rule: &adminpb.GcRule_MaxAge{MaxAge: durationpb.New(days * 24 * time.Hour)}}
		instance, _, _ := strings.Cut(f.config.Table, "/tables/")
		table, err = client.CreateTable(f.ctx, &adminpb.CreateTableRequest{
			Parent:  instance,
			TableId: id,
			Table:   &adminpb.Table{ColumnFamilies: map[string]*adminpb.ColumnFamily{"deleted": {GcRule: rule}}},
		})
		require.NoError(f, err)
		f.config.Table, f.opened = table.Name, nil
		change := insert(1, 1, user("Ann", "Oslo"))
		if days == 1 {
			f.fails(f.check(), tideline.NeedsOperator, `"deleted"`, "too early")
			f.fails(f.try(change), tideline.NeedsOperator, "too early")
		} else {
			f.write(change)
			f.delivered(users, change)
		}
	}
}

func outlastsWrite(f *fixture) {
	f.write(insert(1, 1, user("Ann", "Oslo")))
	f.exec("BEGIN", `LOCK "Users" IN ACCESS SHARE MODE`)
	wider := tableOf("Users", 1, "Id", "INT64", "Age", "INT64")
	ctx, cancel := context.WithTimeout(f.ctx, 200*time.Millisecond)
	defer cancel()
	err := f.sink().Write(ctx, []tideline.Change{changeOf(wider, tideline.Insert, userKey(2), 1, `{"Age":"7"}`)})
	f.fails(err, tideline.Transient, "schema")
	f.exec("COMMIT")
	watcher := f.postgres(f.id)
	require.Eventually(f, func() bool {
		_, err := watcher.Exec(f.ctx, `SELECT "Age" FROM "Users"`)
		return err == nil
	}, patience, 20*time.Millisecond)
}
