package run_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
)

// noTemporal is the environment of someone who has set no address.
var noTemporal = []string{"TEMPORAL_ADDRESS=", "TEMPORAL_CONFIG_FILE=" + os.DevNull}

// A command is the tideline program, running in a bed's directory.
type command struct {
	*devstack.Process
	b   *testbed.Bed
	log string
}

func launch(b *testbed.Bed, env []string, args ...string) *command {
	b.T.Helper()
	path, err := testbed.Binary(b.T.Context(), "./starter")
	require.NoError(b.T, err)
	c := &command{b: b, log: filepath.Join(b.T.TempDir(), "output")}
	c.Process, err = devstack.Start(devstack.Command{
		Path:    path,
		Args:    args,
		Env:     append(b.Env(), env...),
		Dir:     b.Dir,
		LogFile: c.log,
	})
	require.NoError(b.T, err)
	b.T.Cleanup(func() {
		c.Kill()
		if b.T.Failed() {
			b.T.Logf("tideline %v:\n%s", args, c.LogTail())
		}
	})
	return c
}

// says waits for the command to print a match, and returns its first group.
func (c *command) says(pattern string) string {
	c.b.T.Helper()
	var match []string
	c.b.Until("it says "+pattern, func() bool {
		exited := c.State() != nil
		match = regexp.MustCompile(pattern + "()").FindStringSubmatch(read(c.b.T, c.log))
		require.False(c.b.T, exited && match == nil, "it exited without saying %s", pattern)
		return match != nil
	})
	return match[1]
}

func (c *command) exits(code int, pattern string) {
	c.b.T.Helper()
	c.b.Until("it exits", func() bool { return c.State() != nil })
	require.Equal(c.b.T, code, c.State().ExitCode())
	c.says(pattern)
}

// interrupt does what a terminal does for Ctrl-C.
func (c *command) interrupt() { require.NoError(c.b.T, syscall.Kill(-c.Pid(), syscall.SIGINT)) }

func pipelineFile(b *testbed.Bed) string {
	data, err := json.Marshal(b.Settings)
	require.NoError(b.T, err)
	return write(b.T, b.Dir, b.Name+".json", string(data))
}

func untilDelivered(b *testbed.Bed, n int) {
	b.T.Helper()
	b.Until(fmt.Sprint(n, " changes have come"), func() bool { return len(b.Sink.Changes()) >= n })
}

func TestRunStopsOnCtrlCAndResumesOnItsOwnTemporal(t *testing.T) {
	t.Parallel()
	b, tl := testbed.New(t, tideline.SequencingAuto), counter(4)
	goOn := b.Simulate(tl).Hold(simulator.AnyPartition, tl.At(2.5))
	b.EndAt(tl.Last())
	file := pipelineFile(b)

	first := launch(b, noTemporal, "run", file)
	page := first.says(`(http://\S+/workflows/` + b.Name + `)\n`)
	status, _ := get(page)
	require.Equal(t, http.StatusOK, status)
	untilDelivered(b, 2)
	launch(b, noTemporal, "run", file).exits(1, "another `tideline run` is running "+b.Name)
	first.interrupt()
	first.exits(0, "Stopped "+b.Name)
	status, _ = get(page)
	require.Zero(t, status, "Temporal has ended too")

	second := launch(b, noTemporal, "run", file)
	ui := second.says(`(http://\S+?)/namespaces/`)
	// The UI starts before its server, and takes a moment to connect again.
	b.Until("Temporal shows the first run", func() bool {
		_, runs := get(ui + "/api/v1/namespaces/default/workflows")
		return strings.Contains(runs, "WORKFLOW_EXECUTION_STATUS_CANCELED")
	})
	goOn()
	second.exits(0, "Completed "+b.Name+": 4 changes")
	b.RequireDeliveredOnce(tl)
	require.Empty(t, b.Workflows("WorkflowType = 'DetectPartitions'"), "no other Temporal was used")
}

func TestRunUsesTheGivenTemporalAndResumesAfterAKill(t *testing.T) {
	t.Parallel()
	b, tl := testbed.New(t, tideline.SequencingExpress), counter(4)
	goOn := b.Simulate(tl).Hold(simulator.AnyPartition, tl.At(2.5))
	b.EndAt(tl.Last())
	b.Settings.FailoverTimeout = 5 * b.Settings.ResumeDuration
	file := pipelineFile(b)
	first := launch(b, nil, "run", file)
	untilDelivered(b, 2)
	first.Kill()
	require.True(t, b.IsRunning(b.Name))

	goOn()
	launch(b, nil, "run", file, "--json").exits(0, `(?s)"action":"none".*"changes":4`)
	b.RequireDelivered(tl)
	require.NoDirExists(t, filepath.Join(b.Dir, ".tideline"))
}

func TestANewcomerGetsFromTheirDDLToAFirstChange(t *testing.T) {
	t.Parallel()
	for dialect, ddl := range map[string]string{
		"googlesql": "-- the shop's; tables\nCREATE TABLE notes (id INT64, " +
			"note STRING(MAX)) PRIMARY KEY (id);\nCREATE INDEX by_note ON notes(note);",
		"postgresql": "CREATE TABLE notes (id bigint PRIMARY KEY, " +
			"note varchar);\nCREATE CHANGE STREAM everything FOR ALL;\n",
	} {
		t.Run(dialect, func(t *testing.T) {
			t.Parallel()
			b := testbed.New(t, tideline.SequencingAuto)
			launch(b, nil, "init", "shop.yaml").exits(0, "tideline run shop.yaml --emulator")
			require.Contains(t, read(t, filepath.Join(b.Dir, "shop.yaml")), "\nsequencing: auto\n")
			c := launch(b, nil, "run", "shop.yaml",
				"--emulator", write(b.T, b.Dir, "schema.sql", ddl), "--dialect", dialect)
			url := c.says(`curl (\S+) -d`)
			send := func(sql string) (int, string) {
				return answer(http.Post(url, "application/x-www-form-urlencoded", strings.NewReader(sql)))
			}
			status, body := send(
				"INSERT INTO notes (id, note) VALUES (1, 'a; b');\nINSERT INTO nothing (id) VALUES (1)")
			require.Equal(t, http.StatusBadRequest, status)
			require.Regexp(t, `(?s)^line 2: .*nothing.*Ran 1 statement, and changed 1 row`, body)
			b.Until("the change is in the file", func() bool {
				text, _ := os.ReadFile(filepath.Join(b.Dir, "changes.jsonl")) // the worker may be yet to create it
				return strings.Contains(string(text), `"new":{"note":"a; b"}`)
			})
			require.False(t, b.IsRunning("shop"), "an emulator's pipeline stays off the user's own Temporal")
			c.interrupt()
			c.exits(0, "Stopped shop")
		})
	}
}

func TestRunRefusesBadInputAndSaysWhy(t *testing.T) {
	t.Parallel()
	b := testbed.New(t, tideline.SequencingAuto)
	file := pipelineFile(b)
	for cause, args := range map[string][]string{
		"missing.sql: no such file":        {"--emulator", "missing.sql"},
		"neither googlesql nor postgresql": {"--emulator", "missing.sql", "--dialect", "mysql"},
		"give the emulator a file":         {"--dialect", "postgresql"},
		"holds no statement":               {"--emulator", write(b.T, b.Dir, "empty.sql", "-- nothing\n")},
		"line 3: .*TABEL": {
			"--emulator", write(b.T, b.Dir, "bad.sql", "CREATE TABLE a (id INT64) PRIMARY KEY (id);\n\nCREATE TABEL b"),
		},
		"did not start: .*" + b.Source: nil,
	} {
		launch(b, nil, append([]string{"run", file}, args...)...).exits(2, cause)
	}
}

func TestVariablesComeFromTheCommandAndNeverFromTheWorker(t *testing.T) {
	t.Parallel()
	b, tl := testbed.New(t, tideline.SequencingExpress), counter(1)
	b.Simulate(tl)
	b.EndAt(tl.Last())
	b.Settings.Source.Stream = "${STREAM}"
	b.Settings.Sink = tideline.SinkConfig{Type: "jsonl", Path: "${WHOSE}-$${WHOSE}.jsonl"}
	file := pipelineFile(b)
	launch(b, []string{"STREAM=changes"}, "start", file).exits(2, "sink.path: the variable WHOSE is not set")

	b.StartWorker("WHOSE=worker")
	b.Until("the worker polls", func() bool { return strings.Contains(b.WorkerLogs(), "worker started") })
	launch(b, []string{"STREAM=changes", "WHOSE=command"}, "start", file, "--wait").exits(0, "Completed")
	require.FileExists(t, filepath.Join(b.Dir, "command-${WHOSE}.jsonl"))
}
