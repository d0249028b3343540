package cli_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/store/spannerstore"
)

func TestCheckNamesEachFaultAndCreatesNothing(t *testing.T) {
	o := newOperator(t)
	o.Simulate(timeline("A")).SetRetention(time.Hour)
	require.Regexp(t, "FAILED +worker .*tideline-worker --task-queue "+o.Name, o.run(unhealthy, "check", o.File()))
	o.startWorker()

	good := o.Settings
	for _, c := range []struct {
		change func(*tideline.Pipeline)
		code   int
		want   string
	}{
		{func(*tideline.Pipeline) {}, ok, "No check failed"},
		{
			func(p *tideline.Pipeline) { p.Source.Stream = "changez" },
			unhealthy,
			`FAILED +stream .*did you mean "changes"`,
		},
		{
			func(p *tideline.Pipeline) { p.Source.Start = tideline.Moment{Relative: true, Ago: 2 * time.Hour} },
			unhealthy,
			"FAILED +position +source.start.*retention",
		},
		{
			func(p *tideline.Pipeline) { p.Metadata.Database = "projects/test/instances/nonesuch/databases/meta" },
			unhealthy,
			"FAILED +metadata .*does not exist",
		},
		{
			func(p *tideline.Pipeline) { p.Sink = tideline.SinkConfig{Type: "postgress"} },
			unhealthy,
			`FAILED +sink .*did you mean "postgres"`,
		},
		{
			func(p *tideline.Pipeline) { p.Sink = tideline.SinkConfig{Type: "warehouse"} },
			ok,
			"warning +sink .*worker of your own",
		},
		{
			func(p *tideline.Pipeline) { p.Sink.SigningSecret = "unset-here" },
			ok,
			"warning +sink .*TIDELINE_SECRET_UNSET_HERE",
		},
		{
			func(p *tideline.Pipeline) { p.Sink = tideline.SinkConfig{Type: "jsonl", Path: "out.jsonl"} },
			ok,
			"skipped +sink",
		},
	} {
		o.Settings = good
		c.change(&o.Settings)
		require.Regexp(t, c.want, o.run(c.code, "check", o.File()))
	}
	require.NoFileExists(t, filepath.Join(o.Dir, "out.jsonl"))
	require.ErrorIs(t, spannerstore.Check(t.Context(), o.Store(), o.Metadata), spannerstore.ErrNoSchema)

	o.Settings = good
	o.Settings.Metadata.Database = o.Database("byhand")
	ddl := strings.Split(strings.TrimSuffix(o.run(ok, "check", "--ddl"), ";\n"), ";")
	_, err := o.Spanner.CreateDatabase(t.Context(),
		filepath.Base(o.Settings.Metadata.Database), schema.GoogleSQL, ddl...)
	require.NoError(t, err)
	require.Contains(t, o.run(ok, "check", o.File()), "has Tideline's tables")

	o.Settings.Name = "from-file"
	require.Contains(t, o.run(ok, "check", o.File()), "pipeline from-file,")
	require.Contains(t, o.run(ok, "check", o.File(), "--name", "from-flag"), "pipeline from-flag,")
}

func TestARoleThatCannotSeeTheWholeSchemaIsRefusedWithTheGrant(t *testing.T) {
	o := newOperator(t)
	o.CreateSource(schema.GoogleSQL, "CREATE CHANGE STREAM changes FOR ALL")
	o.startWorker()
	o.Settings.Source.Role = "reader"
	o.Simulator.SetMemberships(o.Source)
	const grant = "GRANT ROLE spanner_info_reader TO ROLE reader"
	require.Contains(t, o.run(unhealthy, "check", o.File()), grant)
	require.Contains(t, o.run(badInput, "start", o.File()), grant)

	o.Simulator.SetMemberships(o.Source, simulator.Membership{Role: "spanner_info_reader", Grantee: "reader"})
	o.run(ok, "start", o.File())
}

func TestMistakesOnTheCommandLineAreNamed(t *testing.T) {
	o := newOperator(t)
	o.run(ok, "init")
	require.Contains(t, o.run(badInput, "init"), "already exists")
	written, err := os.ReadFile(filepath.Join(o.Dir, "pipeline.yaml"))
	require.NoError(t, err)
	require.Equal(t, string(written), o.run(ok, "init", "-"))
	require.Contains(t, o.run(unhealthy, "check", "pipeline.yaml"), "my-database does not exist")
	require.NoError(t, os.WriteFile(filepath.Join(o.Dir, "typo.yaml"),
		[]byte(strings.Replace(string(written), "  stream:", "  straem:", 1)), 0o600))

	for want, args := range map[string][]string{
		"line 8":           {"start", "typo.yaml"},
		"no such file":     {"start", "missing.yaml"},
		"--name":           {"start", "pipeline.yaml", "--name", "a b"},
		"Did you mean":     {"stauts"},
		"is missing":       {"status"},
		"name is 1 to 100": {"status", "x' OR 1=1"},
		"unknown flag":     {"list", "--wide"},
		`"to" not set`:     {"rewind", "orders"},
		"--to:":            {"rewind", "orders", "--to", "whenever"},
		"IDs or --all":     {"dead-letters", "purge", "orders"},
	} {
		require.Contains(t, o.run(badInput, args...), want)
	}
	require.NotEmpty(t, runJSON[struct{ Version string }](o, ok, "version").Version)
	require.Contains(t, o.run(ok, "completion", "bash"), "__start_tideline")
}
