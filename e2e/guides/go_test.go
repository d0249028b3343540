package guides_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/stream"
)

const module = "github.com/tideline-cdc/tideline"

// An outsider is a module of a user's own, with a copy of one example.
type outsider struct {
	*testing.T
	dir string
}

func copyExample(t *testing.T, name string) outsider {
	root, err := devstack.CheckoutRoot()
	require.NoError(t, err)
	o := outsider{t, t.TempDir()}
	require.NoError(t, os.CopyFS(o.dir, os.DirFS(filepath.Join(root, "examples", name))))
	for _, file := range []string{"go.mod", "go.sum"} { // so that nothing is downloaded
		content, err := os.ReadFile(filepath.Join(root, file))
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(filepath.Join(o.dir, file), content, 0o600))
	}
	o.runGo("mod", "edit", "-module", "example.com/"+name, "-require", module+"@v0.0.0", "-replace", module+"="+root)
	return o
}

func (o outsider) runGo(args ...string) string {
	command := exec.CommandContext(o.Context(), "go", args...)
	command.Dir = o.dir
	output, err := command.CombinedOutput()
	require.NoError(o, err, "%s", output)
	return string(output)
}

// build requires that the program links no sink's client, and none of the further packages.
func (o outsider) build(without ...string) (path string) {
	linked := o.runGo("list", "-deps", ".")
	clients := []string{"jackc/pgx", "franz-go", "parquet", "bigquery", "bigtable", "firestore", "pubsub"}
	for _, name := range append(clients, without...) {
		require.NotContains(o, linked, name)
	}
	o.runGo("build", "-ldflags=-w", "-o", "program", ".")
	return filepath.Join(o.dir, "program")
}

func TestReadAStreamFromGo(t *testing.T) {
	g := newShop(t)
	reader := copyExample(t, "reader").build("go.temporal.io")
	position := filepath.Join(g.Dir, "position")
	readOnce := func(state string, commit time.Time) {
		log := filepath.Join(g.Dir, state)
		process, err := devstack.Start(devstack.Command{
			Path: reader, Args: []string{g.Source, "Everything"}, Env: g.Env(), Dir: g.Dir, LogFile: log,
		})
		require.NoError(t, err)
		defer process.Kill()
		g.Until("the position has passed the commit", func() bool {
			saved, _ := os.ReadFile(position)
			return stream.Position(saved).Time().After(commit)
		})
		printed, err := os.ReadFile(log)
		require.NoError(t, err)
		require.Equal(t, `update Orders {"Id":"1"} {"State":"`+state+`"}`+"\n", string(printed))
	}
	paid := g.commit(set(1, "State", "PAID"))
	require.NoError(t, os.WriteFile(position, []byte(stream.At(paid)), 0o600))
	readOnce("PAID", paid)
	readOnce("SHIPPED", g.commit(set(1, "State", "SHIPPED")))
}

func TestWriteASink(t *testing.T) {
	t.Parallel()
	output := copyExample(t, "ownsink").runGo("test", "-vet=off", "-v", ".")
	require.Contains(t, output, "--- PASS: TestThePrinter/every_type")
}

func TestAddTidelineToYourTemporalWorker(t *testing.T) {
	g := newShop(t)
	example := copyExample(t, "embedded")
	main := filepath.Join(example.dir, "main.go")
	text, err := os.ReadFile(main)
	require.NoError(t, err)
	ours := strings.Replace(string(text), `Name:   "orders"`, `Name: "embedded"`, 1) // another guide has that name
	require.NoError(t, os.WriteFile(main, []byte(ours), 0o600))
	program := example.build()
	g.StartProgramWith(program, []string{g.Source})
	g.StartProgramWith(program, []string{g.Source})
	t.Cleanup(func() { _, _ = g.Tideline("stop", "--force", "embedded") }) // it only spares the CPU
	g.untilStatusSays("embedded", "running and healthy")
	g.commit(set(1, "State", "PAID"))
	g.tideline("wait", "embedded")
	lines, err := os.ReadFile(filepath.Join(g.Dir, "orders.jsonl"))
	require.NoError(t, err)
	require.Equal(t, 3, strings.Count(string(lines), "\n"))
}

func TestTheGoGuideShowsTheExamplesOwnLines(t *testing.T) {
	files, err := filepath.Glob("../../examples/*/*.go")
	require.NoError(t, err)
	var examples []string
	for _, file := range files {
		text, err := os.ReadFile(file)
		require.NoError(t, err)
		examples = append(examples, strings.Fields(string(text))...)
	}
	blocks := blocksOf(t, "go")["go"]
	require.NotEmpty(t, blocks)
	for _, block := range blocks {
		require.True(t, strings.Contains(strings.Join(examples, " "), strings.Join(strings.Fields(block), " ")), block)
	}
}
