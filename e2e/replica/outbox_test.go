package replica_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"
	"go.temporal.io/api/workflowservice/v1"

	"github.com/tideline-cdc/tideline/internal/config/pipelinefile"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	_ "github.com/tideline-cdc/tideline/sinks"
)

func TestTheOutboxExampleRunsOneWorkflowEvenAfterARewind(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	read := func(path string) string {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		return string(text)
	}
	example, err := pipelinefile.Parse([]byte(read("../../examples/outbox/pipeline.yaml")))
	require.NoError(t, err)
	s := &shop{Bed: testbed.New(t, example.Sequencing)}
	schema := regexp.MustCompile(`--.*|;\n$`).ReplaceAllString(read("../../examples/outbox/schema.sql"), "")
	s.db = s.CreateSource(googleSQL, strings.Split(schema, ";")...)
	s.Settings.Source.Stream, s.Settings.Sink = example.Source.Stream, example.Sink

	path, err := testbed.Binary(t.Context(), "./examples/outbox")
	require.NoError(t, err)
	log := filepath.Join(s.Dir, "outbox.log")
	program, err := devstack.Start(devstack.Command{
		Path:    path,
		Args:    []string{"-database", s.Source},
		Env:     s.Env(),
		LogFile: log,
	})
	require.NoError(t, err)
	defer program.Kill()
	s.Until("the order is placed", func() bool { return strings.Contains(read(log), "placed order") })
	order := regexp.MustCompile(`placed order (\w+)`).FindStringSubmatch(read(log))[1]
	end := s.apply(spanner.Insert("Orders", []string{"OrderId", "Email"}, []any{"no event", "other@example.com"}))
	s.EndAt(end)

	s.Run()
	receipt := "sent the receipt for order " + order + " to customer@example.com"
	runs := func(status string) int64 {
		count, err := s.Client.CountWorkflow(t.Context(),
			&workflowservice.CountWorkflowExecutionsRequest{Query: "WorkflowType = 'SendReceipt'" + status})
		require.NoError(t, err)
		return count.GetCount()
	}
	s.Until("the workflow has completed", func() bool { return runs(" AND ExecutionStatus = 'Completed'") == 1 })
	require.Contains(t, read(log), receipt)

	require.Contains(t, s.must("check", s.File()), "temporal SendReceipt")
	s.must("rewind", s.Name, "--to", s.Settings.Source.Start.Time.UTC().Format(time.RFC3339Nano))
	s.Start()
	s.Complete()
	// The list of workflows lags, but a workflow's own record does not.
	listed, err := s.Client.ListWorkflow(t.Context(),
		&workflowservice.ListWorkflowExecutionsRequest{Query: "WorkflowType = 'SendReceipt'"})
	require.NoError(t, err)
	first := listed.GetExecutions()[len(listed.GetExecutions())-1].GetExecution()
	latest, err := s.Client.DescribeWorkflow(t.Context(), first.GetWorkflowId(), "")
	require.NoError(t, err)
	require.Equal(t, first.GetRunId(), latest.WorkflowExecution.RunID)
	require.EqualValues(t, 1, runs(""))
	require.Equal(t, 1, strings.Count(read(log), "sent the receipt"))
}
