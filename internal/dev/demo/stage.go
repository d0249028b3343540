package main

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"cloud.google.com/go/spanner"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/log"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/schema"
)

// A stage is the servers, programs and files of a demo.
type stage struct {
	bin, dir string
	// pipeline is the one that was started last.
	pipeline string
	env      []string
	spanner  *devstack.Spanner
	temporal *devstack.Temporal
	client   client.Client
	worker   *devstack.Process
	cleanups []func()
}

func (s *stage) set(ctx context.Context, bin string, options devstack.SpannerOptions) (err error) {
	s.bin, err = filepath.Abs(bin)
	if err != nil {
		return err
	}
	if _, err := os.Stat(s.cli()); err != nil {
		return fmt.Errorf("run `make build` first: %w", err)
	}
	s.dir, err = os.MkdirTemp("", "tideline-demo-")
	if err != nil {
		return err
	}
	s.atEnd(func() { _ = os.RemoveAll(s.dir) })
	if err := forgetUserSettings(s.dir); err != nil {
		return err
	}

	heading("Starting local servers")
	s.spanner, err = devstack.StartSpanner(ctx, options)
	if err != nil {
		return err
	}
	s.atEnd(s.spanner.Stop)
	fmt.Println("  Spanner emulator  " + s.spanner.Addr)
	s.temporal, err = devstack.StartTemporal(ctx, devstack.TemporalOptions{UI: true})
	if err != nil {
		return err
	}
	s.atEnd(s.temporal.Stop)
	fmt.Println("  Temporal          " + s.temporal.Addr)
	fmt.Println("  Temporal UI       " + s.temporal.UIURL)
	s.env = slices.Concat(s.spanner.Env(), s.temporal.Env())

	s.client, err = client.DialContext(ctx, client.Options{
		HostPort: s.temporal.Addr, Logger: log.NewStructuredLogger(slog.New(slog.DiscardHandler)),
	})
	if err != nil {
		return err
	}
	s.atEnd(s.client.Close)
	return s.startWorker()
}

// forgetUserSettings keeps a user's real API key, TLS settings and task queue
// from the demo's programs.
func forgetUserSettings(emptyDir string) error {
	for _, variable := range os.Environ() {
		name, _, _ := strings.Cut(variable, "=")
		if strings.HasPrefix(name, "TEMPORAL_") || strings.HasPrefix(name, "TIDELINE_") {
			if err := os.Unsetenv(name); err != nil {
				return err
			}
		}
	}
	return os.Setenv("TEMPORAL_CONFIG_FILE", filepath.Join(emptyDir, "temporal.toml"))
}

func (s *stage) atEnd(cleanup func()) { s.cleanups = append(s.cleanups, cleanup) }

// strike ends all that the stage started, however far that came.
func (s *stage) strike() {
	for _, cleanup := range slices.Backward(s.cleanups) {
		cleanup()
	}
}

func (s *stage) cli() string { return filepath.Join(s.bin, "tideline") }

func (s *stage) startWorker() error {
	worker, err := devstack.Start(devstack.Command{
		Path:    filepath.Join(s.bin, "tideline-worker"),
		Env:     s.env,
		Dir:     s.dir,
		LogFile: filepath.Join(s.dir, "worker.log"),
	})
	if err != nil {
		return fmt.Errorf("start a worker: %w", err)
	}
	s.worker = worker
	s.atEnd(worker.Kill)
	return nil
}

func (s *stage) createDatabase(ctx context.Context, id string, ddl ...string) (*spanner.Client, error) {
	name, err := s.spanner.CreateDatabase(ctx, id, schema.GoogleSQL, ddl...)
	if err != nil {
		return nil, err
	}
	db, err := s.spanner.Client(ctx, name)
	if err == nil {
		s.atEnd(db.Close)
	}
	return db, err
}

// startPipeline shows a pipeline file, and starts it as a user would.
func (s *stage) startPipeline(ctx context.Context, name, text string) error {
	s.pipeline = name
	file := name + ".yaml"
	if err := os.WriteFile(filepath.Join(s.dir, file), []byte(text), 0o600); err != nil {
		return err
	}
	fmt.Println("  $ cat " + file)
	indent(text)
	fmt.Println()
	return s.tideline(ctx, "start", file)
}

// tideline runs the CLI, and shows the command and its output.
func (s *stage) tideline(ctx context.Context, args ...string) error {
	line := "tideline " + strings.Join(args, " ")
	fmt.Println("  $ " + line)
	cmd := exec.CommandContext(ctx, s.cli(), args...)
	cmd.Dir, cmd.Env = s.dir, append(os.Environ(), s.env...)
	output, err := cmd.CombinedOutput()
	indent(string(output))
	if err != nil {
		return fmt.Errorf("%s: %w", line, err)
	}
	return nil
}

// explain adds the worker's log, which is about to be removed.
func (s *stage) explain(err error) error {
	return fmt.Errorf("%w\n\nThe end of the worker's log:\n%s", err, s.worker.LogTail())
}

func heading(text string) { fmt.Printf("\n== %s\n\n", text) }

func indent(text string) {
	for line := range strings.Lines(text) {
		fmt.Println(strings.TrimRight("  "+line, " \n"))
	}
}
