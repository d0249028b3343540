package local

import (
	"encoding/base64"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/tideline-cdc/tideline/internal/schema"
)

func emptyDatabase(t *testing.T, dialect schema.Dialect) *Database {
	emulator, err := StartSpanner(t.Context(), SpannerOptions{})
	require.NoError(t, err)
	t.Cleanup(emulator.Stop)
	d, err := emulator.NewDatabase(t.Context(), emulator.Instance+"/databases/shop", dialect)
	require.NoError(t, err)
	t.Cleanup(d.Close)
	return d
}

func TestADumpOfARealDatabaseLoadsAndKeepsWhatTheEmulatorHas(t *testing.T) {
	for name, dialect := range map[string]schema.Dialect{
		"googlesql":  schema.GoogleSQL,
		"postgresql": schema.PostgreSQL,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := emptyDatabase(t, dialect)
			dump, err := os.ReadFile("testdata/" + name + ".sql")
			require.NoError(t, err)

			_, notes, err := d.Load(t.Context(), string(dump), "everything")
			t.Log(strings.ReplaceAll(fmt.Sprint(notes), "} {", "\n"))
			require.NoError(t, err)

			lineOf := func(text string) int {
				before, _, _ := strings.Cut(string(dump), text)
				return 1 + strings.Count(before, "\n")
			}
			assert.Contains(t, notes, Note{
				Text:  "skipped GRANT, which the emulator has no use for",
				Lines: []int{lineOf("GRANT SELECT ON TABLE"), lineOf("GRANT SELECT ON CHANGE")},
			})
			assert.Contains(t, fmt.Sprint(notes), "skipped CREATE SEARCH INDEX, which the emulator refuses")
			assert.Contains(t, fmt.Sprint(notes), "left out the option partition_mode")

			order := dialect.Quote("Order")
			result, err := d.Execute(t.Context(), `
				INSERT INTO customers (region) VALUES ('north');
				INSERT INTO `+order+` (id, referrer, net) VALUES ('no parent', 'nobody', 1.5);
				INSERT INTO billing.invoices (customer) SELECT id FROM customers;
				SELECT uuid, LENGTH(id) AS id FROM customers;
				SELECT twice FROM `+order+`;
				SELECT region FROM regions;
				SELECT option_value AS capture FROM information_schema.change_stream_options`)
			require.NoError(t, err)
			assert.EqualValues(t, 3, result.Changed)
			assert.Equal(t, `[{"uuid":"x UUID, PLACEMENT KEY; (NEW_UUID())","id":"36"} `+
				`{"twice":3} {"region":"north"} {"capture":"NEW_ROW"}]`, fmt.Sprintf("%s", result.Rows))

			for refused, cause := range map[string]string{
				"INSERT INTO customers (region) VALUES ('north')":           "(?i)customers_?by_?region",
				"INSERT INTO " + order + " (id, net) VALUES ('a', -1)":      "(?i)positive",
				"INSERT INTO billing.invoices (customer) VALUES ('nobody')": "(?i)foreign key",
				"CREATE ROLE writer": "line 1: ",
			} {
				_, err := d.Execute(t.Context(), refused)
				assert.Regexp(t, cause, err, refused)
			}
		})
	}
}

func TestWhatHoldsRowsOrIsReadIsNeverSkipped(t *testing.T) {
	t.Parallel()
	d := emptyDatabase(t, schema.GoogleSQL)
	for script, cause := range map[string]string{
		"\nCREATE TABEL a": "^line 2: .*TABEL",
		"CREATE TABLE a (id UUID, n INT64) PRIMARY KEY (nothing)":     "nothing",
		"CREATE TABLE a (id INT64 DEFAULT (1 +) ) PRIMARY KEY (id) x": "Syntax error",
		"-- old line ends\rCREATE TABEL a":                            "^line 2: .*TABEL",
		"ALTER TABLE nothing ADD COLUMN n INT64":                      "nothing",
		"INSERT INTO nothing (id) VALUES (1)":                         "nothing",
		"CREATE CHANGE STREAM `Everything` FOR nothing":               "nothing",
		"CREATE PROTO BUNDLE (shop.Tier)":                             ErrNoDescriptors.Error(),
		"CREATE ROLE r;\nProto Bundle Descriptors:\nfile {":           "the descriptors at the file's end",
	} {
		_, _, err := d.Load(t.Context(), script, "everything")
		assert.Regexp(t, cause, err, script)
	}
}

func TestAScriptOfMigrationsLoadsWithItsOwnDescriptors(t *testing.T) {
	t.Parallel()
	d := emptyDatabase(t, schema.GoogleSQL)
	file := protodesc.ToFileDescriptorProto(durationpb.File_google_protobuf_duration_proto)
	descriptors, err := proto.Marshal(&descriptorpb.FileDescriptorSet{File: []*descriptorpb.FileDescriptorProto{file}})
	require.NoError(t, err)

	_, _, err = d.Load(t.Context(), `CREATE DATABASE shop;
		SET PROTO_DESCRIPTORS = '`+base64.StdEncoding.EncodeToString(descriptors)+`';
		START BATCH DDL;
		CREATE PROTO BUNDLE (google.protobuf.Duration);
		CREATE TABLE waits (id INT64, length google.protobuf.Duration) PRIMARY KEY (id);
		ALTER TABLE waits ADD COLUMN uuid UUID;
		ALTER TABLE waits SET OPTIONS (locality_group = 'cold');
		RUN BATCH`, "everything")
	require.NoError(t, err)

	result, err := d.Execute(t.Context(), "INSERT INTO waits (id, uuid) VALUES (1, 'a') THEN RETURN id, uuid, length")
	require.NoError(t, err)
	require.Equal(t, `[{"id":"1","uuid":"a","length":null}]`, fmt.Sprintf("%s", result.Rows))
}

func FuzzSimplifyingEnds(f *testing.F) {
	f.Add("CREATE TABLE a (id UUID DEFAULT (f(1)), t TOKENLIST, CHECK (f(id))) PRIMARY KEY (id), OPTIONS (a = 1)",
		"Function not found: f")
	f.Fuzz(func(t *testing.T, sql, refusal string) {
		for dialect := range tokens {
			for text, steps := sql, 0; ; steps++ {
				simpler, _ := simplify(text, dialect, refusal)
				if simpler == text {
					break
				}
				text = simpler
				require.LessOrEqual(t, steps, len(sql))
			}
		}
	})
}
