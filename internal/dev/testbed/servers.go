// Package testbed runs pipelines for end-to-end tests: real worker processes,
// a real Temporal server and Google's Spanner emulator, with the simulator in
// front of it. A test package calls [Main], and each test calls [New].
package testbed

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/gofrs/flock"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/log"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
)

// Options configure a test package's servers.
type Options struct {
	Spanner  devstack.SpannerOptions
	Temporal devstack.TemporalOptions
}

// Servers are shared by a package's tests.
type Servers struct {
	Spanner  *devstack.Spanner
	Temporal *devstack.Temporal
	Client   client.Client
}

var shared Servers

// Main starts the servers, runs the tests and exits.
func Main(m *testing.M, options Options) {
	code, err := runTests(m, options)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		code = 1
	}
	os.Exit(code)
}

func runTests(m *testing.M, options Options) (code int, err error) {
	ctx := context.Background()
	shared.Spanner, err = devstack.StartSpanner(ctx, options.Spanner)
	if err != nil {
		return 0, err
	}
	defer shared.Spanner.Stop()
	shared.Temporal, err = devstack.StartTemporal(ctx, options.Temporal)
	if err != nil {
		return 0, err
	}
	defer shared.Temporal.Stop()
	// Clients in the test process go straight to the emulator, past any faults.
	if err := devstack.Setenv(shared.Spanner.Env()); err != nil {
		return 0, err
	}
	shared.Client, err = Dial(ctx, shared.Temporal)
	if err != nil {
		return 0, err
	}
	defer shared.Client.Close()
	return m.Run(), nil
}

// Dial returns a client of the server that logs nothing.
func Dial(ctx context.Context, server *devstack.Temporal) (client.Client, error) {
	return client.DialContext(ctx,
		client.Options{HostPort: server.Addr, Logger: log.NewStructuredLogger(slog.New(slog.DiscardHandler))})
}

var (
	building sync.Mutex
	built    = make(map[string]bool)
)

// Binary builds a main package of the checkout, such as "./worker", and returns
// its path. With TIDELINE_TEST_RELEASE=COMMIT it is ReleaseBinary, which shows
// whether a test fails on that release.
func Binary(ctx context.Context, pkg string, tags ...string) (string, error) {
	if release := os.Getenv("TIDELINE_TEST_RELEASE"); release != "" {
		return ReleaseBinary(ctx, devstack.Release(release), pkg, tags...)
	}
	root, err := devstack.CheckoutRoot()
	if err != nil {
		return "", err
	}
	return build(ctx, root, pkg, tags)
}

// ReleaseBinary builds a main package as it was in a release.
func ReleaseBinary(ctx context.Context, release devstack.Release, pkg string, tags ...string) (string, error) {
	root, err := release.Root(ctx)
	if err != nil {
		return "", err
	}
	return build(ctx, root, pkg, tags)
}

// build builds a program once for this process. Its path is the same for every
// test package, so that an unchanged program is not linked again.
func build(ctx context.Context, root, pkg string, tags []string) (string, error) {
	path := filepath.Join(root, ".tools", "test", strings.Join(append([]string{filepath.Base(pkg)}, tags...), "-"))
	building.Lock()
	defer building.Unlock()
	if built[path] {
		return path, nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return "", err
	}
	lock := flock.New(path + ".lock")
	if err := lock.Lock(); err != nil {
		return "", err
	}
	defer lock.Close()
	err := devstack.BuildIn(ctx, root, pkg, path, tags...)
	built[path] = err == nil
	return path, err
}
