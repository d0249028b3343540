package cli_test

import (
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/schema"
)

func TestAReplicaStaysRightThroughARedriveAndARewind(t *testing.T) {
	testbed.LongIf(t, true)
	o := newOperator(t)
	ctx := t.Context()
	server, err := devstack.StartPostgres(ctx)
	require.NoError(t, err)
	t.Cleanup(server.Stop)
	target, err := pgx.Connect(ctx, server.URL)
	require.NoError(t, err)
	defer target.Close(ctx)
	sql := func(statement string) {
		_, err := target.Exec(ctx, statement)
		require.NoError(t, err)
	}
	replica := func() []string {
		rows, _ := target.Query(ctx, "SELECT id || '/' || n FROM items ORDER BY id") // CollectRows reports the error
		all, err := pgx.CollectRows(rows, pgx.RowTo[string])
		require.NoError(t, err)
		return all
	}
	db := o.CreateSource(schema.GoogleSQL, "CREATE TABLE items (id INT64 NOT NULL, n INT64) PRIMARY KEY (id)",
		"CREATE CHANGE STREAM changes FOR ALL")
	commit := func(mutations ...*spanner.Mutation) time.Time {
		at, err := db.Apply(ctx, mutations)
		require.NoError(t, err)
		return at
	}
	set := func(id, n int) *spanner.Mutation {
		return spanner.InsertOrUpdate("items", []string{"id", "n"}, []any{id, n})
	}
	beforeSnapshot := commit(set(1, 1), set(2, 1))
	o.Settings.Source.Start, o.Settings.Source.Snapshot = tideline.Moment{}, true
	o.Settings.Sink = tideline.SinkConfig{Type: "postgres", URL: server.URL}
	o.Settings.OnBadChange = tideline.DeadLetter
	o.startWorker()

	sql("CREATE TABLE items (id bigint PRIMARY KEY, " +
		"n bigint CONSTRAINT one_each UNIQUE CONSTRAINT small CHECK (n < 100))")
	require.Regexp(t, "FAILED +sink .*one_each", o.run(unhealthy, "check", o.File()))
	sql("ALTER TABLE items DROP CONSTRAINT one_each")
	require.Regexp(t, "ok +sink", o.run(ok, "check", o.File()))
	o.run(ok, "start", o.File())
	afterSnapshot := commit(set(1, 2), set(3, 1))
	commit(set(1, 3), spanner.Delete("items", spanner.Key{3}))
	last := commit(set(2, 100))
	o.untilStatus("the refused change is a dead letter", func(s status) bool {
		return s.DeadLetters == 1 && s.Watermark.After(last)
	})
	require.Equal(t, []string{"1/3", "2/1"}, replica())

	// Only a repair can bring the row's later value, since nothing reads it before the end.
	o.run(ok, "stop", o.Name)
	end := runJSON[status](o, unhealthy, "status", o.Name).Watermark
	commit(set(2, 7))
	require.Contains(t, o.run(ok, "dead-letters", "redrive", o.Name, "--all"), "not running")
	o.EndAt(end)
	o.run(ok, "start", o.File(), "--wait")
	require.Equal(t, []string{"1/3", "2/7"}, replica())

	require.Contains(t, o.run(badInput, "rewind", o.Name, "--to", beforeSnapshot.Format(time.RFC3339Nano)),
		"before the snapshot")
	before := runJSON[status](o, ok, "status", o.Name).Changes
	o.run(ok, "rewind", o.Name, "--to", afterSnapshot.Format(time.RFC3339Nano))
	// Ending at the oldest changes leaves nothing to cover up a row that went back.
	o.EndAt(afterSnapshot)
	o.run(ok, "start", o.File(), "--wait")
	require.Equal(t, before+2, runJSON[status](o, ok, "status", o.Name).Changes)
	require.Equal(t, []string{"1/3", "2/7"}, replica())
}
