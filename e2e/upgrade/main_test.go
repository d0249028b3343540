// Package upgrade_test holds today's code to the latest release: its Go API, its
// files, its commands and its metrics. What any release stored must still open,
// and its running pipelines must go on.
package upgrade_test

import (
	"context"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m, testbed.Options{}) }

// A build gives the programs of one version.
type build func(ctx context.Context, pkg string, tags ...string) (string, error)

const latest = devstack.SecondRelease

var (
	today   build = testbed.Binary
	release       = buildOf(latest)
)

func buildOf(r devstack.Release) build {
	return func(ctx context.Context, pkg string, tags ...string) (string, error) {
		return testbed.ReleaseBinary(ctx, r, pkg, tags...)
	}
}

// An origin is what an upgrade starts from.
type origin struct {
	release    devstack.Release
	sequencing tideline.Sequencing
	// dear leaves it to `make test-long`.
	dear bool
}

// from runs a test in parallel for each origin.
func from(t *testing.T, origins []origin, test func(t *testing.T, b *testbed.Bed, old build)) {
	t.Parallel()
	for _, o := range origins {
		t.Run(string(o.release)+"/"+string(o.sequencing), func(t *testing.T) {
			testbed.LongIf(t, o.dear)
			t.Parallel()
			test(t, testbed.New(t, o.sequencing), buildOf(o.release))
		})
	}
}

// upgrade replaces a worker with two of today's.
func upgrade(b *testbed.Bed, old *devstack.Process) {
	b.T.Helper()
	today.program(b.T, "./worker") // so that the pipeline does not wait for the compiler
	require.NoError(b.T, old.Stop())
	today.startWorker(b)
	today.startWorker(b)
}

// order runs a command that must succeed, and returns its output.
func (v build) order(b *testbed.Bed, args ...string) string {
	b.T.Helper()
	r := execute(b.T, b.Dir, b.Env(), v.program(b.T, "./starter"), args...)
	require.Zero(b.T, r.code, "tideline %v\n%s%s", args, r.stdout, r.stderr)
	return r.stdout
}

func (v build) program(t *testing.T, pkg string) string {
	t.Helper()
	path, err := v(t.Context(), pkg)
	require.NoError(t, err)
	return path
}

func (v build) startWorker(b *testbed.Bed, env ...string) *devstack.Process {
	b.T.Helper()
	return b.StartProgram(v.program(b.T, "./worker"), env...)
}

func roots(t *testing.T) (released, checkout string) {
	t.Helper()
	released, err := latest.Root(t.Context())
	require.NoError(t, err)
	checkout, err = devstack.CheckoutRoot()
	require.NoError(t, err)
	return released, checkout
}

type result struct {
	code           int
	stdout, stderr string
}

func execute(t *testing.T, dir string, env []string, program string, args ...string) result {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
	defer cancel()
	var stdout, stderr strings.Builder
	command := exec.CommandContext(ctx, program, args...)
	command.Dir = dir
	command.Stdout = &stdout
	command.Stderr = &stderr
	command.Env = append(command.Environ(), env...)
	err := command.Run()
	require.NotNil(t, command.ProcessState, "%v", err)
	return result{command.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

// succeed runs a command that must exit with 0.
func succeed(t *testing.T, dir, program string, args ...string) result {
	t.Helper()
	r := execute(t, dir, nil, program, args...)
	require.Zero(t, r.code, "%s %v\n%s", program, args, r.stderr)
	return r
}
