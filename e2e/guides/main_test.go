// Package guides_test follows each guide of the manual, with its own files and commands, on two workers.
package guides_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/schema"
)

func TestMain(m *testing.M) { testbed.Main(m, testbed.Options{}) }

const exampleDatabase = "projects/my-project/instances/main/databases/shop"

var fenced = regexp.MustCompile("(?s)```(\\w+)\n(.*?)```")

// blocksOf returns a guide's blocks of code, by their language.
func blocksOf(t *testing.T, name string) map[string][]string {
	page, err := os.ReadFile("../../docs/guides/" + name + ".md")
	require.NoError(t, err)
	blocks := make(map[string][]string)
	for _, match := range fenced.FindAllStringSubmatch(string(page), -1) {
		blocks[match[1]] = append(blocks[match[1]], match[2])
	}
	return blocks
}

// A guide is a reader who has the shop's database, with customer 1 and order 1.
type guide struct {
	*testbed.Bed
	db      *spanner.Client
	workers []*devstack.Process
	// blocks has those that are not used yet. names has pairs: the guide's name for something, and ours.
	blocks map[string][]string
	names  []string
	path   string
}

func newShop(t *testing.T) *guide {
	t.Parallel()
	g := &guide{Bed: testbed.New(t, "")}
	ddl, err := os.ReadFile("../../examples/shop.sql")
	require.NoError(t, err)
	_, statements, _ := strings.Cut(strings.TrimSuffix(strings.TrimSpace(string(ddl)), ";"), "\n")
	g.db = g.CreateSource(schema.GoogleSQL, strings.Split(statements, ";")...)
	g.commit(
		spanner.Insert("Customers", []string{"Id", "Name", "Email"}, []any{1, "Ann", "ann@example.com"}),
		order(1, "NEW"))
	return g
}

// follow fails the test at its end unless it has used all of the guide's files, commands and SQL.
func follow(t *testing.T, name string) *guide {
	g := newShop(t)
	g.blocks = blocksOf(t, name)
	g.rename(exampleDatabase, g.Source)
	cli, err := testbed.Binary(t.Context(), "./starter")
	require.NoError(t, err)
	bin := t.TempDir()
	require.NoError(t, os.Symlink(cli, filepath.Join(bin, "tideline")))
	require.NoError(t, os.Symlink(g.Temporal.CLI, filepath.Join(bin, "temporal")))
	g.path = "PATH=" + bin + string(os.PathListSeparator) + os.Getenv("PATH")
	g.workers = []*devstack.Process{g.StartWorker(), g.StartWorker()}
	g.Until("both workers have started", func() bool { return strings.Count(g.WorkerLogs(), "worker started") == 2 })
	t.Cleanup(func() {
		for _, language := range []string{"yaml", "sh", "sql"} {
			if !t.Failed() {
				require.Empty(t, g.blocks[language], "the guide has more than the test has followed")
			}
		}
	})
	return g
}

func (g *guide) rename(theirs, ours string) { g.names = append(g.names, theirs, ours) }

// next returns the guide's next block in a language.
func (g *guide) next(language string) string {
	require.NotEmpty(g.T, g.blocks[language], "the guide has no more %s", language)
	block := g.blocks[language][0]
	g.blocks[language] = g.blocks[language][1:]
	return strings.NewReplacer(g.names...).Replace(block)
}

// save saves the next file under the name in its first line. Tests that run at once cannot
// share the default metadata database, since the emulator has one transaction at a time.
func (g *guide) save() {
	file := g.next("yaml") + "metadata: {database: " + g.Metadata + "}\n"
	name, _, _ := strings.Cut(strings.TrimPrefix(file, "# "), "\n")
	require.NoError(g.T, os.WriteFile(filepath.Join(g.Dir, name), []byte(file), 0o600))
	g.T.Cleanup(func() { _, _ = g.Tideline("stop", "--force", strings.TrimSuffix(name, ".yaml")) }) // if it runs
}

// run runs the next block of commands, and returns what they print.
func (g *guide) run() string {
	g.T.Helper()
	output, err := g.shell(g.next("sh"))
	require.NoError(g.T, err)
	return output
}

func (g *guide) shell(script string) (string, error) {
	command := exec.CommandContext(g.T.Context(), "sh", "-exc", script)
	command.Dir = g.Dir
	command.Env = slices.Concat(os.Environ(), g.Env(), []string{g.path})
	output, err := command.Output()
	if failure, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("%w\n%s%s", err, output, failure.Stderr)
	}
	return string(output), err
}

func (g *guide) tideline(args ...string) string {
	g.T.Helper()
	output, err := g.Tideline(args...)
	require.NoError(g.T, err)
	return string(output)
}

// untilStatusSays does not mind whether the pipeline is healthy.
func (g *guide) untilStatusSays(name, pattern string) {
	g.Until("status says "+pattern, func() bool {
		status, _ := g.Tideline("status", name)
		return regexp.MustCompile(pattern).Match(status)
	})
}

func (g *guide) commit(mutations ...*spanner.Mutation) time.Time {
	at, err := g.db.Apply(g.T.Context(), mutations)
	require.NoError(g.T, err)
	return at
}

func (g *guide) migrate(statements string) {
	for statement := range strings.SplitSeq(strings.TrimSuffix(strings.TrimSpace(statements), ";"), ";") {
		require.NoError(g.T, g.Spanner.UpdateDDL(g.T.Context(), g.Source, statement))
	}
}

func order(id int, state string) *spanner.Mutation {
	return spanner.InsertOrUpdate("Orders", []string{"Id", "CustomerId", "State", "Total"}, []any{id, 1, state, "20"})
}

// set writes one column of an order, so the stream has only that.
func set(id int, column, value string) *spanner.Mutation {
	return spanner.Update("Orders", []string{"Id", column}, []any{id, value})
}
