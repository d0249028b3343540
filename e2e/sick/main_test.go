// Package sick_test holds Tideline to its promises while the sink is slow,
// limited or partly broken. Where a fault would only delay a change, the tests
// make the delay longer than their patience, so that none depends on speed.
package sick_test

import (
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

func TestMain(m *testing.M) { testbed.Main(m, testbed.Options{}) }

// forever outlasts any test.
const forever = time.Hour

var (
	items  = newTable("items")
	orders = newTable("orders")
)

func newTable(name string) *simulator.Table {
	return simulator.NewTable(name, simulator.Key("id", simulator.Int64), simulator.Col("n", simulator.Int64))
}

// A ward is a bed whose stream the test commits to while it is read.
type ward struct {
	*testbed.Bed
	timeline   *simulator.Timeline
	stream     *simulator.Stream
	partitions []string
}

func newWard(b *testbed.Bed, partitions int) *ward {
	w := &ward{Bed: b}
	for i := range partitions {
		w.partitions = append(w.partitions, "P"+strconv.Itoa(i))
	}
	w.timeline = simulator.New(simulator.Config{Tables: []*simulator.Table{items, orders}, GroupChildren: true},
		w.partitions...)
	w.stream = b.Simulate(w.timeline)
	return w
}

func inExpress(t *testing.T, partitions int) *ward {
	t.Parallel()
	return newWard(testbed.New(t, tideline.SequencingExpress), partitions)
}

// open starts the pipeline, and returns once every partition is being read.
func (w *ward) open() {
	w.T.Helper()
	w.StartWorker()
	w.Start()
	w.Until("every partition is being read", func() bool {
		return !slices.ContainsFunc(w.partitions, func(token string) bool { return len(w.stream.Queries(token)) == 0 })
	})
}

// commit sets n in the rows from first to last, in one transaction. A row's
// first n must be 1. Neighbouring rows are in different partitions.
func (w *ward) commit(table *simulator.Table, first, last, n int) {
	write := table.Update
	if n == 1 {
		write = table.Insert
	}
	var records []simulator.Record
	for id := first; id <= last; id++ {
		records = append(records, write(w.partitions[id%len(w.partitions)], simulator.Row{"id": id, "n": n}))
	}
	w.timeline.Commit(simulator.Now, records...)
}

// askToWait puts a Retry-After on each of the receiver's answers.
func (w *ward) askToWait(wait time.Duration) {
	front := httptest.NewServer(http.HandlerFunc(func(response http.ResponseWriter, request *http.Request) {
		response.Header().Set("Retry-After", strconv.Itoa(int(wait.Seconds())))
		w.Sink.ServeHTTP(response, request)
	}))
	w.T.Cleanup(front.Close)
	w.Settings.Sink.URL = front.URL
}

func idOf(c tideline.Change) int {
	id, _ := strconv.Atoi(strings.Trim(string(c.Key[0].Value), `"`)) // the audit finds a key that is no number
	return id
}

func idBelow(limit int) func(tideline.Change) bool {
	return func(c tideline.Change) bool { return idOf(c) < limit }
}

func isOf(table *simulator.Table) func(tideline.Change) bool {
	return func(c tideline.Change) bool { return c.Table == table.Name }
}

func anyChange(tideline.Change) bool { return true }

// delivered counts the matching changes that the sink has accepted.
func (w *ward) delivered(matches func(tideline.Change) bool) (n int) {
	for _, c := range w.Sink.Changes() {
		if matches(c) {
			n++
		}
	}
	return n
}

func (w *ward) untilDelivered(n int) {
	w.T.Helper()
	w.Until(strconv.Itoa(n)+" changes are delivered", func() bool { return len(w.Sink.Changes()) >= n })
}

// requireAllDelivered waits for every change, and allows no repeat.
func (w *ward) requireAllDelivered() {
	w.T.Helper()
	w.untilDelivered(w.timeline.Count())
	w.RequireDeliveredOnce(w.timeline)
}

// restartMended has a new execution finish the stream with a sink that takes
// everything.
func (w *ward) restartMended() {
	w.T.Helper()
	w.Stop()
	w.UntilAllWorkflowsClose()
	w.Sink.SetRule(nil)
	w.Start()
	w.untilDelivered(w.timeline.Count())
	w.UntilWatermarkPasses(w.timeline.Last())
	w.RequireDelivered(w.timeline)
}

// retryMended releases the one key that is held, whatever its Retry-After.
func (w *ward) retryMended() {
	w.T.Helper()
	w.UntilStatus("the key is held", func(s protocol.Status) bool { return s.HeldKeys == 1 })
	w.Sink.SetRule(nil)
	output, code := w.tideline("keys", "retry", w.Name, "--all")
	require.Zero(w.T, code, "%s", output)
	w.requireAllDelivered()
}

// keyWorkflows returns the IDs of the rows' workflows, one for each run so far.
func (w *ward) keyWorkflows() []string {
	w.T.Helper()
	return w.Workflows("WorkflowType = '" + protocol.SequenceKey + "'")
}

func (w *ward) untilProblem(text string) protocol.Status {
	w.T.Helper()
	return w.UntilStatus("status says "+text, func(s protocol.Status) bool {
		return strings.Contains(strings.Join(s.Problems, "\n"), text)
	})
}

// afterRounds waits for the detector to have looked at the pipeline twice more.
func (w *ward) afterRounds() protocol.Status {
	w.T.Helper()
	since := time.Now().Add(2 * time.Duration(w.Settings.ResumeDuration))
	return w.UntilStatus("two more rounds", func(s protocol.Status) bool { return s.At.After(since) })
}

// tideline runs the command, and returns its standard output and its exit code.
func (w *ward) tideline(args ...string) (output []byte, code int) {
	w.T.Helper()
	program, err := testbed.Binary(w.T.Context(), "./starter")
	require.NoError(w.T, err)
	ctx, cancel := context.WithTimeout(w.T.Context(), testbed.Patience)
	defer cancel()
	command := exec.CommandContext(ctx, program, args...)
	command.Dir = w.Dir
	command.Env = append(os.Environ(), w.Env()...)
	command.Stderr = w.T.Output()
	output, err = command.Output()
	require.NotNil(w.T, command.ProcessState, "%v", err)
	return output, command.ProcessState.ExitCode()
}

// A report is the part of `tideline status --json` that these tests read.
type report struct {
	Healthy       bool
	HeldKeys      int
	QueuedChanges int
	HeldTables    []struct {
		Table, Hint string
		Queued      int
	}
}

func (w *ward) untilReport(what string, condition func(report) bool) (r report) {
	w.T.Helper()
	w.Until(what, func() bool {
		output, _ := w.tideline("status", w.Name, "--json")
		r = report{}
		require.NoError(w.T, json.Unmarshal(output, &r))
		if condition(r) {
			return true
		}
		time.Sleep(time.Second) // each look starts a process
		return false
	})
	return r
}
