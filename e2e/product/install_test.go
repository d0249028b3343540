package product_test

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/config/pipelinefile"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	_ "github.com/tideline-cdc/tideline/sinks"
)

// ownMake keeps the variables of a `make test` from the make that a test runs.
var ownMake = []string{"MAKEFLAGS="}

func TestProgramsFromAnArchiveRunAPipeline(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	dir := t.TempDir()
	run(t, checkout(t), ownMake, "make",
		"dist", "PLATFORMS="+runtime.GOOS+"/"+runtime.GOARCH, "DIST="+dir, "VERSION=v1.2.3",
		"DISTENV=") // or every dependency is compiled again
	name := "tideline_v1.2.3_" + runtime.GOOS + "_" + runtime.GOARCH
	sum := sha256.Sum256([]byte(read(t, filepath.Join(dir, name+".tar.gz"))))
	require.Equal(t, fmt.Sprintf("%x  %s.tar.gz\n", sum, name), read(t, filepath.Join(dir, "checksums.txt")))

	run(t, dir, nil, "tar", "-xzf", name+".tar.gz")
	require.FileExists(t, filepath.Join(dir, name, "LICENSE"))
	requireProgramsWork(t, filepath.Join(dir, name), "v1.2.3")
}

// This tests the last commit, not the working tree.
func TestProgramsInstalledFromACloneRunAPipeline(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	clone, prefix := t.TempDir(), filepath.Join(t.TempDir(), "with space")
	run(t, clone, nil, "git", "clone", "--quiet",
		"--depth=1", (&url.URL{Scheme: "file", Path: checkout(t)}).String(), ".")
	run(t, clone, ownMake, "make", "install", "PREFIX="+prefix)
	require.Empty(t, run(t, clone, nil, "git", "status", "--porcelain"), "a build leaves the checkout clean")
	version := strings.TrimSpace(run(t, clone, nil, "git", "describe", "--tags", "--always"))

	require.NoError(t, os.RemoveAll(clone))
	requireProgramsWork(t, filepath.Join(prefix, "bin"), version)
}

func requireProgramsWork(t *testing.T, bin, version string) {
	b := testbed.New(t, tideline.SequencingAuto)
	worker, cli := filepath.Join(bin, "tideline-worker"), filepath.Join(bin, "tideline")
	require.Contains(t, run(t, b.Dir, b.Env(), worker, "--version"), version)
	require.Contains(t, run(t, b.Dir, b.Env(), cli, "version"), version)

	tl := shopTimeline()
	b.Simulate(tl)
	b.EndAt(tl.Last())
	b.Settings.Name = b.Name
	b.Settings.Sink = tideline.SinkConfig{Type: "jsonl", Path: "changes.jsonl"}
	file, err := json.Marshal(b.Settings)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(b.Dir, "pipeline.json"), file, 0o600))
	start(t, devstack.Command{Path: worker, Env: b.Env(), Dir: b.Dir, LogFile: filepath.Join(b.Dir, "worker.log")})
	run(t, b.Dir, b.Env(), cli, "start", "pipeline.json")
	b.Complete()

	var delivered []tideline.Change
	for line := range strings.Lines(read(t, filepath.Join(b.Dir, "changes.jsonl"))) {
		var c tideline.Change
		require.NoError(t, json.Unmarshal([]byte(line), &c))
		delivered = append(delivered, c)
	}
	require.Empty(t, testbed.NewAudit(tl.Changes(), delivered).Faults())
}

func TestOwnSinkRunsFromAModuleOfItsOwn(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	root, module := checkout(t), t.TempDir()
	require.NoError(t, os.CopyFS(module, os.DirFS(filepath.Join(root, "examples", "ownsink"))))
	require.Less(t, strings.Count(read(t, filepath.Join(module, "sink.go")), "\n"), 30, "lines in the sink")
	// Under this path, Go refuses any import of Tideline's internal packages.
	run(t, module, nil, "go", "mod", "init", "example.com/mine")
	run(t, module, nil, "go", "work", "init", ".", root)
	run(t, module, nil, "go", "build", "-ldflags=-w", "-o", "mine", ".")

	b := testbed.New(t, tideline.SequencingAuto)
	tl := shopTimeline()
	b.Simulate(tl)
	b.EndAt(tl.Last())
	example, err := pipelinefile.Parse([]byte(read(t, filepath.Join(module, "pipeline.yaml"))))
	require.NoError(t, err)
	b.Settings.Sink = example.Sink
	output := filepath.Join(b.Dir, "output")
	start(t, devstack.Command{Path: filepath.Join(module, "mine"), Env: b.Env(), Dir: b.Dir, LogFile: output})
	b.Start() // on a task queue that is not the default
	b.Complete()

	require.Regexp(t, `(?s)shop: insert Orders {"Id":"1"} {"Status":"placed"}\n.*`+
		`shop: update Orders {"Id":"1"} {"Status":"paid"}\n.*`+
		`shop: update Orders {"Id":"1"} {"Status":"shipped"}\n`, read(t, output))
	require.Equal(t, len(tl.Changes()), strings.Count(read(t, output), "shop: "))
}
