package main

import (
	"context"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"testing"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
)

func TestProcessServesWhatItAnnouncesUntilStopped(t *testing.T) {
	emulator, err := devstack.StartSpanner(t.Context(), devstack.SpannerOptions{})
	require.NoError(t, err)
	defer emulator.Stop()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	path := filepath.Join(t.TempDir(), "report.json")
	lines, out := io.Pipe()
	done := make(chan error, 1)
	go func() {
		err := run(
			ctx,
			[]string{
				"-upstream",
				emulator.Addr,
				"-dialect",
				"postgresql",
				"-records",
				"50",
				"-partitions",
				"1",
				"-report",
				path,
			},
			out,
		)
		out.CloseWithError(err)
		done <- err
	}()
	var line announcement
	require.NoError(t, json.NewDecoder(lines).Decode(&line))
	require.Equal(t, 50, line.Count)

	t.Setenv("SPANNER_EMULATOR_HOST", line.Address)
	client, err := spanner.NewClientWithConfig(ctx, line.Database, spanner.ClientConfig{DisableNativeMetrics: true})
	require.NoError(t, err)
	defer client.Close()
	read := func(token spanner.NullString) (rows []string) {
		require.NoError(t, client.Single().Query(ctx, spanner.Statement{
			SQL:    "SELECT * FROM spanner.read_json_" + line.Stream + "($1, $2, $3, 1000, null)",
			Params: map[string]any{"p1": line.Start, "p2": line.End, "p3": token},
		}).Do(func(row *spanner.Row) error {
			rows = append(rows, row.ColumnValue(0).GetStringValue())
			return nil
		}))
		return rows
	}
	var root struct {
		Record struct {
			Children []struct{ Token spanner.NullString } `json:"child_partitions"`
		} `json:"child_partitions_record"`
	}
	require.NoError(t, json.Unmarshal([]byte(read(spanner.NullString{})[0]), &root))
	require.Len(t, read(root.Record.Children[0].Token), 50)

	stop()
	require.NoError(t, <-done)
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	var written report
	require.NoError(t, json.Unmarshal(data, &written))
	require.Len(t, written.Queries, 2)
}

func TestBadFlagsNameTheCause(t *testing.T) {
	require.ErrorContains(t, run(t.Context(), nil, io.Discard), "upstream")
	require.ErrorContains(t, run(t.Context(), []string{"-dialect", "mysql"}, io.Discard), "googlesql")
	require.ErrorContains(
		t,
		run(t.Context(), []string{"-upstream", "127.0.0.1:0", "-hot-share", "2"}, io.Discard),
		"shares",
	)
}
