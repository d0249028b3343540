package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"time"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

// A bench is what lasts from one scenario to the next.
type bench struct {
	options
	root string // of the checkout
	dir  string // for outputs and logs
	// The programs are built before any scenario's time limit begins.
	self, workerPath, cliPath, tailPath string
	report                              report
	// servers is nil until a scenario needs them.
	*servers

	// Several scenarios share the standard backlog, and compare with its readers' runs.
	backlog  *simulator.Timeline
	readings map[readingOf]measurement
	// long returns the long backlog.
	long func() (*simulator.Timeline, error)
	// next names the scenario after the present one.
	next string
}

func newBench(ctx context.Context, o options) (b *bench, err error) {
	b = &bench{options: o, readings: map[readingOf]measurement{}}
	b.long = b.generateLong
	b.root, err = devstack.CheckoutRoot()
	if err != nil {
		return nil, err
	}
	b.self, err = os.Executable()
	if err != nil {
		return nil, err
	}
	b.results = cmp.Or(b.results, b.built("results.json"))
	b.report.Setup = setup{
		Scale:    o.scale,
		Profiled: o.profile != "",
		Cores:    runtime.NumCPU(),
		Go:       runtime.Version(),
		Platform: runtime.GOOS + "/" + runtime.GOARCH,
	}
	if o.add {
		if err := b.report.load(b.results); err != nil {
			return nil, err
		}
	}
	b.workerPath, b.cliPath = b.built("tideline-worker"), b.built("tideline")
	err = errors.Join(devstack.Build(ctx, "./worker", b.workerPath), devstack.Build(ctx, "./starter", b.cliPath))
	if err != nil {
		return nil, err
	}
	b.tailPath, err = b.buildTail(ctx)
	if err != nil {
		return nil, err
	}
	b.dir, err = os.MkdirTemp("", "tideline-bench-")
	return b, err
}

func (b *bench) close() {
	b.stopServers()
	_ = os.RemoveAll(b.dir) // it is temporary in any case
}

func (b *bench) stopServers() {
	if b.servers != nil {
		b.stop()
		b.servers = nil
	}
}

// built returns a path that is kept between runs, so that a program is linked once.
func (b *bench) built(name string) string { return filepath.Join(b.root, ".tools", "bench", name) }

func (b *bench) buildTail(ctx context.Context) (string, error) {
	path := b.built("spanner-change-streams-tail")
	build := exec.CommandContext(ctx, "go", "build", "-o", path,
		"github.com/cloudspannerecosystem/spanner-change-streams-tail")
	build.Dir = filepath.Join(b.root, "tools", "tail")
	if output, err := build.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build tail: %w\n%s", err, output)
	}
	return path, nil
}

// run goes on after a scenario fails. A missed target or time limit is a result, not a failure.
func (b *bench) run(ctx context.Context, chosen []scenario) error {
	var failures []error
	began := time.Now()
	for i, s := range chosen {
		b.next = ""
		if i+1 < len(chosen) {
			b.next = chosen[i+1].name
		}
		fmt.Printf("\n%s: %s\n", s.name, s.about)
		result := b.runScenario(ctx, s)
		if ctx.Err() != nil {
			failures = append(failures, ctx.Err())
			break
		}
		if result.Error != "" {
			failures = append(failures, fmt.Errorf("scenario %s failed", s.name))
		}
		fmt.Printf("  (%.0f s)\n", result.Seconds)
		b.report.put(result)
		// An interrupted run keeps what it has measured.
		if err := b.report.save(b.results); err != nil {
			return err
		}
	}
	fmt.Printf("\n%s\nTook %s. The results are in %s.\n",
		b.report.targets(), time.Since(began).Round(time.Second), b.results)
	if b.page {
		failures = append(failures, b.report.writePage(b.root))
	}
	return errors.Join(failures...)
}

func (b *bench) runScenario(ctx context.Context, s scenario) *result {
	limit := time.Duration(float64(s.limit) * b.slack)
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	if s.servers == ownServers {
		b.stopServers()
	}
	began, r := time.Now(), &rig{bench: b, result: &result{Name: s.name, About: s.about}}
	err := r.start(ctx)
	if err == nil {
		err = s.run(r, ctx)
	}
	r.Seconds = time.Since(began).Seconds()
	switch {
	case err != nil && time.Since(began) >= limit-deadlineSkew:
		r.Exceeded = limit.Seconds()
		fmt.Printf("  OUT OF TIME after %s: %v\n", limit, err)
	case err != nil:
		r.Error = err.Error()
		fmt.Println("  FAILED:", err)
	}
	r.close()
	if err != nil || s.servers == ownServers {
		b.stopServers()
	}
	return r.result
}

// deadlineSkew is by how much a server may give up on a call before its caller does.
const deadlineSkew = 100 * time.Millisecond

// scaled applies -scale to a size, down to the least that still makes sense.
func (b *bench) scaled(size, least int) int { return max(int(float64(size)*b.scale), least) }
