package emulator_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.temporal.io/sdk/temporal"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/control/launcher"
	"github.com/tideline-cdc/tideline/internal/control/preflight"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	_ "github.com/tideline-cdc/tideline/sinks/webhook"
)

// cli runs `temporal workflow VERB` on the pipeline "orders".
func (s *shop) cli(verb string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(s.T.Context(), testbed.Patience)
	defer cancel()
	command := exec.CommandContext(ctx, s.Temporal.CLI,
		append([]string{"workflow", verb, "--workflow-id", "orders"}, args...)...)
	command.Dir, command.Env = s.Dir, append(os.Environ(), s.Temporal.Env()...)
	output, err := command.CombinedOutput()
	return string(output), err
}

func (s *shop) mustCLI(verb string, args ...string) string {
	s.T.Helper()
	output, err := s.cli(verb, args...)
	require.NoError(s.T, err, output)
	return output
}

func (s *shop) startWithCLI(moreOfSource string) {
	s.T.Helper()
	file := fmt.Sprintf(`{
  "source": {"database": %q, "stream": "changes"%s},
  "sink": {"type": "jsonl", "path": "orders.jsonl"}
}
`, s.Source, moreOfSource)
	require.NoError(s.T, os.WriteFile(filepath.Join(s.Dir, "orders.json"), []byte(file), 0o600))
	s.mustCLI("start", "--type", "DetectPartitions", "--task-queue", "tideline", "--input-file", "orders.json")
}

func (s *shop) untilQuerySays(texts ...string) {
	s.T.Helper()
	s.Until(fmt.Sprint("the query says ", texts), func() bool {
		output, err := s.cli("query", "--type", "status")
		for _, text := range texts {
			if err != nil || !strings.Contains(output, text) {
				return false
			}
		}
		return true
	})
}

func TestTemporalsOwnCLIOperatesAPipelineWithNoSetUp(t *testing.T) {
	t.Parallel()
	s := newShop(t, googleSQL, auto)
	s.Name, s.Metadata = "tideline", s.Spanner.Instance+"/databases/tideline" // the defaults
	s.StartWorker("TIDELINE_TASK_QUEUE=")
	deliver := func() {
		s.write()
		s.Until("the file has every change", func() bool {
			text, _ := os.ReadFile(filepath.Join(s.Dir, "orders.jsonl"))
			return strings.Count(string(text), "\n") >= s.count
		})
	}

	s.startWithCLI("")
	s.untilQuerySays(`"state":"running"`, `"epoch":1`)
	deliver()

	s.mustCLI("cancel")
	output, err := s.cli("result")
	require.Error(t, err)
	require.Contains(t, output, "CANCELED")
	s.UntilAllWorkflowsClose()
	s.untilQuerySays(`"state":"stopped"`)

	s.startWithCLI("")
	deliver()
	s.mustCLI("terminate")
	s.UntilAllWorkflowsClose()

	s.write()
	s.startWithCLI(fmt.Sprintf(`, "end": %q`, s.last.Format(time.RFC3339Nano)))
	require.Contains(t, s.mustCLI("result"), fmt.Sprintf(`"changes":%d`, s.count))
	s.untilQuerySays(`"state":"completed"`, `"epoch":3`)
	s.requireExactly(readLines(s.Bed, "orders.jsonl"))
}

// requireRefused fails unless the pipeline was refused without a retry, for the given reason.
func requireRefused(t *testing.T, err error, mentions ...string) {
	t.Helper()
	var failure *temporal.ApplicationError
	require.ErrorAs(t, err, &failure)
	assert.Equal(t, protocol.ErrorInvalidPipeline, failure.Type(), failure.Message())
	assert.True(t, failure.NonRetryable(), failure.Message())
	for _, text := range mentions {
		assert.Contains(t, failure.Message(), text)
	}
}

func TestABadPipelineFailsWithoutRetriesAndNamesTheCause(t *testing.T) {
	t.Parallel()
	s := newShop(t, googleSQL, auto)
	s.StartWorker()
	edited := func(edit func(*tideline.Pipeline)) string {
		settings := s.Settings
		edit(&settings)
		return string(fileOf(t, settings))
	}
	good, start := string(fileOf(t, s.Settings)), s.Settings.Source.Start.Time
	elsewhere := "projects/local/instances/absent/databases/state"
	for name, c := range map[string]struct {
		file     string
		mentions []string
	}{
		"unknown field": {strings.Replace(good, `"stream"`, `"straem"`, 1), []string{"straem"}},
		"no input":      {"null", []string{"source"}},
		"no such database": {
			edited(func(p *tideline.Pipeline) { p.Source.Database += "x" }),
			[]string{"source.database", s.Source + "x"},
		},
		"no such stream": {
			edited(func(p *tideline.Pipeline) { p.Source.Stream = "chnges" }),
			[]string{"source.stream", `"chnges"`, `did you mean "changes"`},
		},
		"no such table": {
			edited(func(p *tideline.Pipeline) { p.Source.Tables.Include = []string{"itms"} }),
			[]string{"source.tables", `"itms"`},
		},
		"start too early": {
			edited(func(p *tideline.Pipeline) { p.Source.Start.Time = start.AddDate(0, 0, -40) }),
			[]string{"source.start", "retention"},
		},
		"start in future": {
			edited(func(p *tideline.Pipeline) { p.Source.Start.Time = start.AddDate(0, 0, 1) }),
			[]string{"source.start", "future"},
		},
		"end before start": {
			edited(func(p *tideline.Pipeline) { p.Source.End.Time = start.Add(-time.Second) }), []string{"source.end"},
		},
		"unknown sink": {
			edited(func(p *tideline.Pipeline) { p.Sink = tideline.SinkConfig{Type: "nats"} }),
			[]string{"sink.type", `"nats"`},
		},
		"no such instance": {
			edited(func(p *tideline.Pipeline) { p.Metadata.Database = elsewhere }),
			[]string{"metadata.database", elsewhere},
		},
	} {
		wait := launch(s.Bed, name, []byte(c.file))
		t.Run(name, func(t *testing.T) { requireRefused(t, wait(), c.mentions...) })
	}
}

func TestANameIsNotReusedForAnotherStreamOrSink(t *testing.T) {
	t.Parallel()
	s := newShop(t, postgreSQL, express)
	require.NoError(t, s.Spanner.UpdateDDL(t.Context(), s.Source, "CREATE CHANGE STREAM other FOR ALL"))
	s.write()
	s.EndAt(s.last)
	s.Run()
	original := s.Settings

	s.Settings.Source.Stream = "other"
	s.Start()
	_, err := s.Result()
	requireRefused(t, err, s.Name, "stream changes", "stream other")

	s.Settings = original
	s.Settings.Sink = tideline.SinkConfig{Type: "jsonl", Path: "other.jsonl"}
	s.Start()
	_, err = s.Result()
	requireRefused(t, err, s.Name, "other.jsonl")

	stored, err := s.Store().Pipeline(t.Context(), s.Name)
	require.NoError(t, err)
	require.EqualValues(t, 1, stored.Epoch, "a refused start takes no epoch")
}

func TestAnExecutionThatEndedDuringItsChecksTakesNoEpoch(t *testing.T) {
	t.Parallel()
	s := newShop(t, googleSQL, express)
	s.StartWorker()
	s.Start()
	s.UntilStatus("it runs", func(status protocol.Status) bool { return status.Epoch == 1 })

	late := protocol.BeginInput{Pipeline: s.Name, Owner: "an earlier run", File: fileOf(t, s.Settings)}
	_, err := preflight.Begin(t.Context(), launcher.Temporal{Client: s.Client},
		late, preflight.Sinks{FileRoot: s.Dir},
		func(context.Context, string) (*metadata.Store, error) { return s.Store(), nil })

	require.ErrorIs(t, err, metadata.ErrSuperseded)
	stored, err := s.Store().Pipeline(t.Context(), s.Name)
	require.NoError(t, err)
	require.EqualValues(t, 1, stored.Epoch)
}
