// Package product_test checks what surrounds a pipeline: its metrics and alert
// rules, its pages in the Temporal UI, its secrecy, and the ways to install it.
package product_test

import (
	"io"
	"net/http"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

func TestMain(m *testing.M) {
	testbed.Main(m, testbed.Options{Temporal: devstack.TemporalOptions{UI: true}})
}

var orders = simulator.NewTable("Orders", simulator.Key("Id", simulator.Int64),
	simulator.Col("Status", simulator.String))

// shopTimeline has six records of one change each, in four partitions: P
// splits into A and B, which merge into C. Order 1 changes three times.
func shopTimeline() *simulator.Timeline {
	order := func(id int, status string) simulator.Row { return simulator.Row{"Id": id, "Status": status} }
	tl := simulator.New(simulator.Config{}, "P")
	tl.Commit(tl.At(1), orders.Insert("P", order(1, "placed")))
	tl.Split(tl.At(2), "P", "A", "B")
	tl.Commit(tl.At(3), orders.Update("A", order(1, "paid")))
	tl.Commit(tl.At(4), orders.Insert("B", order(2, "placed")))
	tl.Merge(tl.At(5), "C", "A", "B")
	tl.Commit(tl.At(6), orders.Update("C", order(1, "shipped")))
	tl.Commit(tl.At(7), orders.Update("C", order(2, "paid")))
	tl.Commit(tl.At(8), orders.Insert("C", order(3, "placed")))
	return tl
}

// holdFirstOrder starts the pipeline of a shopTimeline, and returns once all
// is delivered but the three changes of order 1.
func holdFirstOrder(b *testbed.Bed) protocol.Status {
	b.T.Helper()
	b.Sink.Refuse(http.StatusUnprocessableEntity, func(c tideline.Change) bool {
		return c.Key.String() == `{"Id":"1"}`
	})
	b.Start()
	return b.UntilStatus("only order 1 waits", func(s protocol.Status) bool {
		return s.HeldKeys == 1 && s.QueuedChanges == 3 && s.Changes == 6 && len(b.Sink.Changes()) == 3
	})
}

// startMeteredWorker returns once the worker's endpoint, at addr, is ready.
func startMeteredWorker(b *testbed.Bed, env ...string) (worker *devstack.Process, addr string) {
	b.T.Helper()
	addr, err := devstack.FreeAddr()
	require.NoError(b.T, err)
	worker = b.StartWorker(append(env, "TIDELINE_METRICS_ADDRESS="+addr)...)
	b.Until("the worker is ready", func() bool {
		status, _ := get(addr, "/readyz")
		return status == http.StatusOK
	})
	return worker, addr
}

// get returns status 0 and the error's text if there is no answer.
func get(addr, path string) (status int, body string) {
	response, err := http.Get("http://" + addr + path)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if err != nil {
		return 0, err.Error()
	}
	return response.StatusCode, string(text)
}

func checkout(t *testing.T) string {
	t.Helper()
	root, err := devstack.CheckoutRoot()
	require.NoError(t, err)
	return root
}

// run runs a command that must succeed, and returns its output.
func run(t *testing.T, dir string, env []string, program string, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Dir = dir
	cmd.Env = append(cmd.Environ(), env...)
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s\n%s", cmd, output)
	return string(output)
}

// start starts a process that ends with the test.
func start(t *testing.T, command devstack.Command) *devstack.Process {
	t.Helper()
	process, err := devstack.Start(command)
	require.NoError(t, err)
	t.Cleanup(func() {
		process.Kill()
		if t.Failed() {
			t.Logf("%s:\n%s", command.Path, process.LogTail())
		}
	})
	return process
}

func read(t *testing.T, file string) string {
	t.Helper()
	text, err := os.ReadFile(file)
	require.NoError(t, err)
	return string(text)
}
