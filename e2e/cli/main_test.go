// Package cli_test runs the built tideline command against real servers.
package cli_test

import (
	"context"
	"encoding/json"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

func TestMain(m *testing.M) { testbed.Main(m, testbed.Options{}) }

// The exit codes of docs/reference/cli.md.
const (
	ok = iota
	failed
	badInput
	unhealthy
	notFound
)

type row = simulator.Row

var items = simulator.NewTable("items",
	simulator.Key("shop", simulator.String), simulator.Key("id", simulator.Int64), simulator.Col("n", simulator.Int64))

// An operator types commands in a bed's directory.
type operator struct {
	*testbed.Bed
	env []string
}

func newOperator(t *testing.T) *operator {
	t.Parallel()
	return &operator{Bed: testbed.New(t, tideline.SequencingAuto)}
}

type result struct {
	code           int
	stdout, stderr string
}

func (o *operator) command(ctx context.Context, program string, args ...string) *exec.Cmd {
	command := exec.CommandContext(ctx, program, args...)
	command.Dir, command.Env = o.Dir, append(append(os.Environ(), o.Env()...), o.env...)
	return command
}

func (o *operator) exec(program string, args ...string) result {
	o.T.Helper()
	ctx, cancel := context.WithTimeout(o.T.Context(), testbed.Patience)
	defer cancel()
	var stdout, stderr strings.Builder
	command := o.command(ctx, program, args...)
	command.Stdout, command.Stderr = &stdout, &stderr
	err := command.Run()
	require.NotNil(o.T, command.ProcessState, "%v", err)
	r := result{command.ProcessState.ExitCode(), stdout.String(), stderr.String()}
	require.NotContains(o.T, r.stdout+r.stderr, "\x1b", "an escape sequence outside a terminal")
	return r
}

func (o *operator) binary() string {
	o.T.Helper()
	path, err := testbed.Binary(o.T.Context(), "./starter")
	require.NoError(o.T, err)
	return path
}

// run requires the exit code, and returns all that the command printed.
func (o *operator) run(code int, args ...string) string {
	o.T.Helper()
	r := o.exec(o.binary(), args...)
	require.Equal(o.T, code, r.code, "tideline %s\n%s%s", strings.Join(args, " "), r.stdout, r.stderr)
	return r.stdout + r.stderr
}

// runJSON is run with --json. Any log noise would spoil the JSON.
func runJSON[T any](o *operator, code int, args ...string) (value T) {
	o.T.Helper()
	output := o.run(code, append(args, "--json")...)
	require.NoError(o.T, json.Unmarshal([]byte(output), &value), output)
	return value
}

// temporal runs the Temporal CLI.
func (o *operator) temporal(args ...string) string {
	o.T.Helper()
	r := o.exec(o.Temporal.CLI, args...)
	require.Zero(o.T, r.code, r.stderr)
	return r.stdout
}

// startWorker returns once a worker polls, which a busy host can delay for
// longer than the command waits.
func (o *operator) startWorker(env ...string) {
	o.T.Helper()
	o.StartWorker(env...)
	o.Until("a worker polls", func() bool {
		return strings.Contains(o.exec(o.binary(), "check", o.File()).stdout, "workers poll")
	})
}

type status = protocol.Status

// untilStatus also holds the exit code to the verdict.
func (o *operator) untilStatus(what string, condition func(status) bool) (s status) {
	o.T.Helper()
	o.Until(what, func() bool {
		r := o.exec(o.binary(), "status", o.Name, "--json")
		s = status{}
		require.NoError(o.T, json.Unmarshal([]byte(r.stdout), &s), r.stderr)
		require.Equal(o.T, map[bool]int{true: ok, false: unhealthy}[s.Healthy], r.code)
		return condition(s)
	})
	return s
}

func healthy(s status) bool { return s.Healthy }

func (o *operator) untilDelivered(n int) {
	o.T.Helper()
	o.Until("the sink has enough changes", func() bool { return len(o.Sink.Changes()) >= n })
}

func timeline(partitions ...string) *simulator.Timeline {
	return simulator.New(simulator.Config{Tables: []*simulator.Table{items}}, partitions...)
}

func item(id, n int) row { return row{"shop": "north", "id": id, "n": n} }

// label names a change of items as "id/n".
func label(c tideline.Change) string {
	n, _ := c.New.Get("n")
	return strings.ReplaceAll(string(c.Key[1].Value)+"/"+string(n), `"`, "")
}

// delivered returns the labels of a row's changes, in the sink's order.
func (o *operator) delivered(id string) (labels []string) {
	for _, c := range o.Sink.Changes() {
		if strings.HasPrefix(label(c), id+"/") {
			labels = append(labels, label(c))
		}
	}
	return labels
}
