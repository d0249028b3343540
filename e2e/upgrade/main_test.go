// Package upgrade_test holds today's code to the first release: its running
// pipelines, its Go API, its files, its commands and its metrics.
package upgrade_test

import (
	"context"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m, testbed.Options{}) }

// A build gives the programs of one version.
type build func(ctx context.Context, pkg string, tags ...string) (string, error)

var today build = testbed.Binary

func release(ctx context.Context, pkg string, tags ...string) (string, error) {
	return testbed.ReleaseBinary(ctx, devstack.FirstRelease, pkg, tags...)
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
	released, err := devstack.FirstRelease.Root(t.Context())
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
	command.Dir, command.Stdout, command.Stderr = dir, &stdout, &stderr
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
