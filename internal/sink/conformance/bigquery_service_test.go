package conformance

import (
	"encoding/base64"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"cloud.google.com/go/bigquery/storage/apiv1/storagepb"
	"cloud.google.com/go/bigquery/storage/managedwriter"
	"github.com/stretchr/testify/require"
	bigquery "google.golang.org/api/bigquery/v2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/fakebigquery"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica/cloud"
)

// widen gives the source's users a column in the middle, and returns a change that has it.
func (w warehouse) widen() tideline.Change {
	wider := tableOf("Users", 1, "Id", "INT64", "Nick", "STRING", "Name", "STRING", "City", "STRING")
	w.source.tables = []schema.Table{wider}
	return changeOf(wider, tideline.Insert, userKey(9), 2, `{"Nick":"b","Name":"Bo","City":"Bern"}`)
}

// These are about what the real service, or Google's template, is documented to do.
var bigQueryServicePromises = map[string]func(warehouse){
	"the template's NUMERIC takes PostgreSQL's numeric, and no number is rounded": func(w warehouse) {
		table := tableOf("Prices", 1, "Id", "INT64", "N", "PG_NUMERIC", "Big",
			"PG_NUMERIC", "Many", "ARRAY<PG_NUMERIC>", "Doc", "PG_JSONB")
		w.source.tables = []schema.Table{table}
		theirs := []string{
			"Id INTEGER NULLABLE", "N NUMERIC NULLABLE", "Big BIGNUMERIC NULLABLE",
			"Many NUMERIC REPEATED", "Doc JSON NULLABLE",
		}
		w.put("Prices_changelog", slices.Concat(theirs, templateColumns)...)
		require.NoError(w, w.check())
		price := func(values string) tideline.Change { return changeOf(table, tideline.Insert, userKey(1), 1, values) }
		const document = `[0.1, 1.50, 18446744073709551615, \"0.12345678901234567890\"]`
		w.write(price(`{"N":"-100.500000000000","Big":"0.0000000001","Many":["10","0.000"],"Doc":"` + document + `"}`))
		row := w.Rows("Prices_changelog")[0]
		require.Equal(w, []any{"-100.5", "0.0000000001", []any{"10", "0"}}, []any{row["N"], row["Big"], row["Many"]})

		inexact := []string{
			`{"N":"0.0000000001"}`, `{"N":"1` + strings.Repeat("0", 29) + `"}`, `{"Many":["NaN"]}`,
			`{"Doc":"{\"a\": [0.12345678901234567890]}"}`, `{"Doc":"18446744073709551617"}`,
		}
		for _, values := range inexact {
			w.fails(w.try(price(values)), tideline.BadChange, "cannot hold exactly", "STRING")
		}
		mended := []string{
			"Id INTEGER NULLABLE", "N STRING NULLABLE", "Big STRING NULLABLE",
			"Many STRING REPEATED", "Doc STRING NULLABLE",
		}
		w.put("Prices_changelog", slices.Concat(mended, templateColumns)...)
		for _, values := range inexact {
			require.NoError(w, w.persist(w.sink(), price(values)))
		}
		require.Equal(w, "0.0000000001", w.Rows("Prices_changelog")[0]["N"])
	},
	"a column that the template's job ignored is not added unasked": func(w warehouse) {
		theirs := slices.Concat(usersColumns[:2], templateColumns)
		w.put("Users_changelog", theirs...)
		w.put("Users_latest", "Mine STRING NULLABLE")
		w.fails(w.check(), tideline.NeedsOperator, "City STRING", "source.columns")
		require.NoError(w, w.sink().(sink.Preparer).Prepare(w.ctx))
		w.holdsTable("Users", w.try(insert(1, 1, user("Ann", planted))), tideline.NeedsOperator, "City STRING")
		require.Equal(w, theirs, w.columns("Users_changelog"))

		excluded := tableOf("Users", 1, "Id", "INT64", "Name", "STRING")
		w.source.tables, w.opened = []schema.Table{excluded}, nil
		w.write(changeOf(excluded, tideline.Insert, userKey(1), 1, `{"Name":"Ann"}`))
		later := tableOf("Users", 1, "Id", "INT64", "Name", "STRING", "Age", "INT64")
		w.source.tables, w.opened = []schema.Table{later}, nil
		w.write(changeOf(later, tideline.Insert, userKey(2), 1, `{"Name":"Bo","Age":"7"}`))
		require.Equal(w, append(theirs, "Age INTEGER NULLABLE"), w.columns("Users_changelog"))
	},
	"a changelog of Tideline's that has no label still gains columns": func(w warehouse) {
		w.write(insert(1, 1, user("Ann", "Oslo")))
		w.Amend("Users_changelog", func(table *bigquery.Table) { table.Labels = nil })
		w.opened = nil
		w.write(w.widen())
		require.Contains(w, w.columns("Users_changelog"), "Nick STRING NULLABLE")
	},
	"a dataset's default collation and expiration reach no changelog": func(w warehouse) {
		w.SetDefaults("und:ci", time.Hour)
		tags := tableOf("Tags", 1, "Name", "STRING")
		w.source.tables = []schema.Table{tags, users}
		w.write(changeOf(tags, tideline.Insert, keyOf(tags, `"a"`), 1, "{}"), insert(1, 1, user("Ann", "Oslo")))
		require.NoError(w, w.check())
		w.Amend("Users_changelog", func(table *bigquery.Table) { table.DefaultCollation = "und:ci" })
		w.write(w.widen())
		for name, table := range w.Tables() {
			require.Equal(w, 9999, time.UnixMilli(table.ExpirationTime).UTC().Year(), name)
			if table.Schema != nil {
				require.False(w, slices.ContainsFunc(table.Schema.Fields, func(f *bigquery.TableFieldSchema) bool {
					return f.Collation != ""
				}), name)
			}
		}

		w.Amend("Users_changelog", func(table *bigquery.Table) { table.ExpirationTime = at(0).UnixMilli() })
		var warning sink.Warning
		require.ErrorAs(w, w.check(), &warning)
		require.Contains(w, warning, `delete table "Users_changelog" on 2026-12-01`)
	},
	"the view of a changelog that has a collation compares bytes": func(w warehouse) {
		tags := tableOf("Tags", 1, "Name", "STRING")
		w.source.tables = []schema.Table{tags}
		require.NoError(w, w.sink().(sink.Preparer).Prepare(w.ctx))
		w.put("Tags_changelog", append([]string{"Name STRING NULLABLE und:ci"}, templateColumns...)...)
		require.NoError(w, w.open().(sink.Preparer).Prepare(w.ctx))
		require.Contains(w, w.Tables()["Tags_latest"].View.Query, "CAST(CAST(`Name` AS BYTES) AS STRING) AS `Name`")
	},
	"refusals that pass by themselves call for no operator": func(w warehouse) {
		w.SetFaults(fakebigquery.Faults{Vague: true, TableLag: 2, SchemaLag: 2})
		first := insert(1, 1, user("Ann", "Oslo"))
		w.holdsTable("Users", w.try(first), tideline.Transient, "new")
		require.NoError(w, w.persist(w.sink(), first))
		wider := w.widen()
		w.holdsTable("Users", w.try(wider), tideline.Transient, "InvalidArgument")
		require.NoError(w, w.persist(w.sink(), wider))
		w.Drop("Users_changelog")
		require.NoError(w, w.persist(w.sink(), wider))

		var requests atomic.Int64
		w.SetFaults(fakebigquery.Faults{Append: func(string) error {
			if requests.Add(1) == 1 {
				return status.Error(codes.FailedPrecondition, "The connection is being moved")
			}
			return nil
		}})
		require.NoError(w, w.persist(w.sink(), wider))
		require.Len(w, w.Rows("Users_changelog"), 2)
	},
	"rows of another form go on another connection": func(w warehouse) {
		w.put("Users_changelog", slices.Concat(usersColumns, []string{"Nick STRING NULLABLE"}, templateColumns)...)
		w.write(insert(1, 1, user("Ann", "Oslo")))
		w.write(insert(2, 1, user("Cy", "Rome")), w.widen())
		rows := w.Rows("Users_changelog")
		require.Len(w, rows, 3)
		require.Subset(w, rows[1], fakebigquery.Row{"Name": "Cy", "City": "Rome"})
		require.Subset(w, rows[2], fakebigquery.Row{"Nick": "b", "Name": "Bo", "City": "Bern"})
	},
	"Spanner's largest cell arrives": func(w warehouse) {
		table, largest := tableOf("Blobs", 1, "Id", "INT64", "A", "BYTES"), make([]byte, 10<<20)
		change := changeOf(table, tideline.Insert, userKey(1), 1,
			`{"A":"`+base64.StdEncoding.EncodeToString(largest)+`"}`)
		w.write(change, change)
		require.Len(w, w.Rows("Blobs_changelog"), 2)
		require.Equal(w, len(largest), len(w.Rows("Blobs_changelog")[1]["A"].([]byte)))
	},
	"an append differs from that of Google's client only as listed": appendsAsGoogleDoes,
}

func appendsAsGoogleDoes(w warehouse) {
	type observed struct {
		headers metadata.MD
		request *storagepb.AppendRowsRequest
	}
	requests := make(chan observed, 2)
	w.SetFaults(fakebigquery.Faults{Observe: func(headers metadata.MD, request *storagepb.AppendRowsRequest) {
		requests <- observed{maps.Clone(headers), proto.CloneOf(request)}
	}})
	w.write(insert(1, 1, user("Ann", "Oslo")))
	ours := <-requests

	client, err := managedwriter.NewClient(w.ctx, "local", cloud.Emulator("BIGQUERY_STORAGE_EMULATOR_HOST")...)
	require.NoError(w, err)
	defer client.Close()
	data := ours.request.GetProtoRows()
	stream, err := client.NewManagedStream(w.ctx, managedwriter.WithType(managedwriter.DefaultStream),
		managedwriter.WithDestinationTable(w.config.Dataset+"/tables/Users_changelog"),
		managedwriter.WithSchemaDescriptor(data.GetWriterSchema().GetProtoDescriptor()))
	require.NoError(w, err)
	result, err := stream.AppendRows(w.ctx, data.GetRows().GetSerializedRows())
	require.NoError(w, err)
	_, err = result.GetResult(w.ctx)
	require.NoError(w, err)
	theirs := <-requests

	// Google's client for Java sends this routing header. The one for Go looks the
	// stream up first, and sends none.
	const routing = "x-goog-request-params"
	require.Equal(w, []string{
		"write_stream=projects%2Flocal%2Fdatasets%2F" + w.id + "%2Ftables%2FUsers_changelog%2Fstreams%2F_default",
	}, ours.headers[routing])
	delete(ours.headers, routing)
	// These two name the library, for Google's statistics.
	const library = "x-goog-api-client"
	require.Len(w, theirs.headers[library], 1)
	theirs.headers[library] = []string{regexp.MustCompile(` gccl/\S+`).ReplaceAllString(theirs.headers[library][0], "")}
	require.Equal(w, "tideline", ours.request.GetTraceId())
	ours.request.TraceId = theirs.request.GetTraceId()

	require.Equal(w, theirs.headers, ours.headers)
	require.True(w, proto.Equal(theirs.request, ours.request), "theirs: %v\nours: %v", theirs.request, ours.request)
}
