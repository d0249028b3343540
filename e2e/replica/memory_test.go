package replica_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.temporal.io/sdk/client"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

// BenchmarkSnapshotMemory reports a worker's peak resident memory for a
// snapshot, and for one of ten times the rows. It needs Linux's /proc.
func BenchmarkSnapshotMemory(b *testing.B) {
	const rows = 20_000
	for b.Loop() {
		small, large := snapshotPeak(b, rows), snapshotPeak(b, 10*rows)
		b.ReportMetric(small, "MiB/N")
		b.ReportMetric(large, "MiB/10N")
		b.ReportMetric(large/small, "ratio")
	}
}

// snapshotPeak copies rows of 1 kB into a file, and returns the worker's peak in MiB.
func snapshotPeak(b *testing.B, rows int) float64 {
	ctx := b.Context()
	emulator, err := devstack.StartSpanner(ctx, devstack.SpannerOptions{})
	require.NoError(b, err)
	defer emulator.Stop()
	source, err := emulator.CreateDatabase(ctx, "shop", googleSQL,
		"CREATE TABLE items (id INT64, name STRING(MAX), stock INT64) PRIMARY KEY (id)")
	require.NoError(b, err)
	db, err := emulator.Client(ctx, source)
	require.NoError(b, err)
	defer db.Close()
	require.NoError(b, fill(ctx, db, "items", rows, strings.Repeat("x", 1000)))
	require.NoError(b, emulator.UpdateDDL(ctx, source, "CREATE CHANGE STREAM changes FOR ALL"))

	server, err := devstack.StartTemporal(ctx, devstack.TemporalOptions{})
	require.NoError(b, err)
	defer server.Stop()
	temporal, err := testbed.Dial(ctx, server)
	require.NoError(b, err)
	defer temporal.Close()
	path, err := testbed.Binary(ctx, "./worker")
	require.NoError(b, err)
	worker, err := devstack.Start(devstack.Command{
		Path: path,
		Dir:  b.TempDir(),
		Env:  slices.Concat(emulator.Env(), server.Env()),
	})
	require.NoError(b, err)
	defer worker.Kill()

	run, err := temporal.ExecuteWorkflow(ctx,
		client.StartWorkflowOptions{ID: "copy", TaskQueue: protocol.DefaultTaskQueue}, protocol.DetectPartitions,
		tideline.Pipeline{
			Source: tideline.Source{
				Database: source,
				Stream:   "changes",
				Snapshot: true,
				End:      tideline.Moment{Relative: true},
			},
			Sink: tideline.SinkConfig{Type: "jsonl", Path: "rows.jsonl"},
		})
	require.NoError(b, err)
	var summary protocol.Summary
	require.NoError(b, run.Get(ctx, &summary))
	require.EqualValues(b, rows, summary.Changes)

	// Unlike the exit status's figure, this one does not count the parent's memory.
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", worker.Pid()))
	require.NoError(b, err)
	_, peak, _ := strings.Cut(string(status), "VmHWM:")
	var kib float64
	_, err = fmt.Sscan(peak, &kib)
	require.NoError(b, err)
	return kib / 1024
}
