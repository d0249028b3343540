package chaos_test

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/audit"
	"github.com/tideline-cdc/tideline/internal/dev/fakebigquery"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

const changelogSuffix = "_changelog"

// warehouseFeels leaves out what BigQuery cannot do to a single row.
func warehouseFeels(m mood) bool {
	return m.scope == allWrites || m.scope == oneTable || m.class == tideline.BadChange
}

// wholeRows suits a changelog, which is judged by each row's latest entry. Of two
// that tie, it cannot tell which that is.
func wholeRows(w *simulator.Workload) {
	w.Capture = simulator.NewRow
	w.Ties = 0
	w.SchemaChanges = []simulator.SchemaChange{simulator.AddColumn}
}

// A warehouse has a temper for each of the fake's hooks. The replica's own is for requests.
type warehouse struct {
	sampledReplica
	rows, answers temper
}

func (w *warehouse) begin(m mood) (met func() bool, lift func() error, err error) {
	switch {
	case m.class == tideline.BadChange:
		return w.rows.begin(m)
	case m.accepts:
		return w.answers.begin(m)
	}
	return w.temper.begin(m)
}

func openBigQuery(r *run) target {
	server, err := fakebigquery.Start()
	require.NoError(r.T, err)
	r.T.Cleanup(server.Stop)
	r.env = append(r.env, server.Env()...)
	r.Settings.Sink = tideline.SinkConfig{Type: "bigquery", Dataset: "projects/local/datasets/changes"}
	dataset, w := server.CreateDataset(r.Settings.Sink.Dataset), &warehouse{}
	w.readRows = func() (audit.Rows, error) { return latestRows(dataset, r.plan.tables()), nil }

	anyRow := func(changelog string) []rowName {
		return []rowName{{table: strings.TrimSuffix(changelog, changelogSuffix)}}
	}
	dataset.SetFaults(fakebigquery.Faults{
		Append: func(changelog string) error {
			m := w.moodFor(anyRow(changelog))
			if m.limited {
				return status.Error(codes.ResourceExhausted, "Exceeds quota")
			}
			time.Sleep(m.delay())
			return status.Error(grpcCodes[m.class], "chaos") // nil for no class
		},
		LoseAnswer: func(changelog string) bool { return w.answers.moodFor(anyRow(changelog)).accepts },
		Row: func(row fakebigquery.Row) string {
			return string(w.rows.moodFor([]rowName{
				{fmt.Sprint(row["_metadata_spanner_table_name"]), fmt.Sprint(row["id"])},
			}).class)
		},
	})
	return w
}

func latestRows(dataset *fakebigquery.Dataset, tables []string) audit.Rows {
	committed := func(entry fakebigquery.Row) time.Time {
		return entry["_metadata_spanner_commit_timestamp"].(time.Time)
	}
	rows := audit.Rows{}
	for _, table := range tables {
		entries := dataset.Rows(table + changelogSuffix)
		slices.SortFunc(entries, func(a, b fakebigquery.Row) int { return committed(a).Compare(committed(b)) })
		for _, entry := range entries {
			row := simulator.Row{}
			for name, value := range entry {
				if !strings.HasPrefix(name, "_metadata_") {
					row[name] = fmt.Sprint(value)
				}
			}
			rows.Add(table, row)
			if entry["_metadata_spanner_mod_type"] == "DELETE" {
				delete(rows, audit.Key(table, row["id"]))
			}
		}
	}
	return rows
}
