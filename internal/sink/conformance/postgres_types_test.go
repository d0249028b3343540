package conformance

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
)

const (
	stringTypes = `
CREATE EXTENSION citext;
CREATE SCHEMA "Own Types";
CREATE TYPE "Own Types"."Mood" AS ENUM ('sad', 'so, "so"', 'Glad');
CREATE DOMAIN mood AS "Own Types"."Mood";
CREATE DOMAIN moods AS mood[];
CREATE DOMAIN email AS citext CHECK (VALUE LIKE '%@%');
CREATE DOMAIN short AS varchar(3);
CREATE DOMAIN shorter AS short;
CREATE DOMAIN ref AS uuid`

	someUUID = "0a1b2c3d-0000-4000-8000-00000000abcd"
)

func TestPostgresTypes(t *testing.T) {
	postgresCases{
		"a string goes into a uuid, an enum or citext, and into domains and arrays of them": holdsStrings,
		"a uuid or an enum can be a key, and citext cannot":                                 keysOfStrings,
		"a row with no partition, and a NULL, are each given their true cause": func(f *fixture) {
			f.exec(`CREATE TABLE "Users" ("Id" bigint PRIMARY KEY, "Name" text NOT NULL, "City" text)
				PARTITION BY RANGE ("Id");
				CREATE TABLE few PARTITION OF "Users" FOR VALUES FROM (0) TO (10)`)
			err := f.try(insert(10, 1, user(planted, "Oslo")))
			f.fails(err, tideline.BadChange, "no partition", `"Users"`)
			require.NotContains(f, err.Error(), "NOT NULL")
			f.fails(f.try(insert(1, 1, `{"Name":null,"City":"Oslo"}`)), tideline.BadChange, `column "Name"`, "NOT NULL")
		},
	}.run(t, preparePostgres)
}

func holdsStrings(f *fixture) {
	id := quoted(someUUID)
	columns := []struct {
		stored, fits string
		misfits      []string
	}{
		{"uuid", id, []string{quoted(planted), `""`, strings.ToUpper(id), strings.ReplaceAll(id, "-", "")}},
		{"ref[]", "[" + id + ",null]", []string{`["` + planted + `"]`}},
		{`"Own Types"."Mood"`, `"Glad"`, []string{quoted(planted), `"glad"`}},
		{`"Own Types"."Mood"[]`, `["so, \"so\"","sad"]`, []string{`["sad","mad"]`}},
		{"mood", `"sad"`, []string{`"mad"`}},
		{"moods", `["sad"]`, []string{`["mad"]`}},
		{"citext", `"MiXed"`, nil},
		{"email[]", `["Ann@Example.com"]`, nil},
		{"shorter", `"abc"`, []string{`"abc "`}},
		{"shorter[]", `["abc"]`, []string{`["abc "]`}},
	}
	pairs := []string{"Id", "INT64"}
	var definitions, cells []string
	for i, c := range columns {
		sourceType := "STRING"
		if c.fits[0] == '[' {
			sourceType = "ARRAY<STRING>"
		}
		pairs = append(pairs, fmt.Sprint("c", i), sourceType)
		definitions = append(definitions, fmt.Sprintf("c%d %s", i, c.stored))
		cells = append(cells, fmt.Sprintf(`"c%d":%s`, i, c.fits))
	}
	table := tableOf("Fit", 1, pairs...)
	f.source.tables = []schema.Table{table}
	f.exec(stringTypes, `CREATE TABLE "Fit" ("Id" bigint PRIMARY KEY, `+strings.Join(definitions, ", ")+")")
	require.NoError(f, f.check())

	row := func(id, tick int, cells ...string) tideline.Change {
		change := changeOf(table, tideline.Update, userKey(id), tick, "{"+strings.Join(cells, ",")+"}")
		change.Partial = tick > 1
		return change
	}
	f.write(row(1, 1, cells...), row(2, 1))
	// Each of the two rows leaves alone what the other sets.
	f.write(row(1, 2), row(2, 2, cells...))
	f.delivered(table, row(1, 2, cells...), row(2, 2, cells...))
	require.False(f, f.replica().Equal(tideline.TypeString, []byte(`"mixed"`), []byte(`"MiXed"`)))

	for i, c := range columns {
		for _, value := range c.misfits {
			change := row(2, 3, fmt.Sprintf(`"c%d":%s`, i, value))
			err := f.try(row(1, 3), change)
			f.fails(err, tideline.BadChange, fmt.Sprintf(`"c%d"`, i))
			f.blames(err, "", change.ID)
		}
	}
	f.fails(f.try(row(1, 3, `"c7":["`+planted+`"]`)), tideline.BadChange, "email_check")
}

func keysOfStrings(f *fixture) {
	table := tableOf("Keyed", 2, "Id", "STRING", "Mood", "STRING", "N", "INT64")
	f.source.tables = []schema.Table{table}
	f.exec(stringTypes, `CREATE TABLE "Keyed" ("Id" uuid, "Mood" mood, "N" bigint, PRIMARY KEY ("Id", "Mood"))`)
	change := func(op tideline.Op, id, mood string, tick int) tideline.Change {
		return changeOf(table, op, keyOf(table, quoted(id), quoted(mood)), tick, `{"N":"1"}`)
	}
	var rows []tideline.Change
	for i := range 1001 { // more than a page of keys
		rows = append(rows, change(tideline.Insert, fmt.Sprintf("%s%04d", someUUID[:32], i), "sad", 1))
	}
	f.write(rows...)
	// These are other keys in the source, though PostgreSQL would read the first as one that it has.
	twin := strings.ToUpper(someUUID[:32]) + "0000"
	f.write(change(tideline.Delete, twin, "sad", 2), change(tideline.Delete, someUUID, "mad", 2))
	f.fails(f.try(change(tideline.Insert, twin, "sad", 3)), tideline.BadChange, `"Id"`)
	f.delivered(table, rows...)

	// One worker has seen the new label, and the other has not.
	f.exec(`ALTER TYPE "Own Types"."Mood" ADD VALUE 'mad'`)
	require.NoError(f, f.open().Write(f.ctx, []tideline.Change{change(tideline.Insert, someUUID, "mad", 3)}))
	f.write(change(tideline.Delete, someUUID, "mad", 4))
	f.delivered(table, rows...)

	f.exec(`ALTER TABLE "Keyed" ALTER "Id" TYPE citext`)
	f.fails(f.check(), tideline.NeedsOperator, `"Id"`, "citext", "different keys")
}
