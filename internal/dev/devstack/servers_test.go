package devstack

import (
	"context"
	"io"
	"net"
	"net/http"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/schema"
)

func requireClosed(t *testing.T, addr string) {
	t.Helper()
	listener, err := net.Listen("tcp", addr)
	require.NoError(t, err, "the port is still taken")
	require.NoError(t, listener.Close())
}

func TestSpannerServesBothDialects(t *testing.T) {
	ctx := t.Context()
	s, err := StartSpanner(ctx, SpannerOptions{ChurnEvery: time.Second, ShortRetention: true})
	require.NoError(t, err)
	defer s.Stop()
	for id, dialect := range map[string]schema.Dialect{"google": schema.GoogleSQL, "pg": schema.PostgreSQL} {
		table := "CREATE TABLE t (k INT64) PRIMARY KEY (k)"
		stream := "CREATE CHANGE STREAM s FOR ALL OPTIONS (retention_period = '1s')"
		if dialect == schema.PostgreSQL {
			table = "CREATE TABLE t (k bigint PRIMARY KEY)"
			stream = "CREATE CHANGE STREAM s FOR ALL"
		}
		name, err := s.CreateDatabase(ctx, id, dialect, table, stream)
		require.NoError(t, err)
		client, err := s.Client(ctx, name)
		require.NoError(t, err)
		_, err = client.Apply(ctx, []*spanner.Mutation{spanner.Insert("t", []string{"k"}, []any{1})})
		client.Close()
		require.NoError(t, err)
		require.NoError(t, s.DropDatabase(ctx, name))
		require.Error(t, s.UpdateDDL(ctx, name, "DROP CHANGE STREAM s"))
	}

	require.NoError(t, s.Restart(ctx))
	_, err = s.CreateDatabase(ctx, "again", schema.GoogleSQL)
	require.NoError(t, err, "a restarted emulator has its instance")
	s.Stop()
	requireClosed(t, s.Addr)
	require.NoDirExists(t, s.Dir)
}

func TestTemporalKeepsWorkflowsAcrossARestart(t *testing.T) {
	s, err := StartTemporal(t.Context(), TemporalOptions{UI: true, DBFile: filepath.Join(t.TempDir(), "temporal.db")})
	require.NoError(t, err)
	defer s.Stop()
	temporal := func(args ...string) string {
		cmd := exec.CommandContext(t.Context(), s.CLI, args...)
		cmd.Env = append(cmd.Environ(), s.Env()...)
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", out)
		return string(out)
	}
	temporal("workflow", "start", "--type", "Kept", "--task-queue", "q", "--workflow-id", "w")
	require.NoError(t, s.Restart(t.Context()))
	require.Contains(t, temporal("workflow", "describe", "--workflow-id", "w"), "Kept")

	response, err := http.Get(s.UIURL)
	require.NoError(t, err)
	defer response.Body.Close()
	page, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	require.Contains(t, string(page), "<html")
}

func TestPostgresKeepsRowsAcrossAnOutage(t *testing.T) {
	ctx := t.Context()
	s, err := StartPostgres(ctx)
	require.NoError(t, err)
	defer s.Stop()
	execute := func(sql string) error {
		conn, err := pgx.Connect(ctx, s.URL)
		if err != nil {
			return err
		}
		defer conn.Close(ctx)
		_, err = conn.Exec(ctx, sql)
		return err
	}
	require.NoError(t, execute("CREATE TABLE kept (k int)"))
	s.Halt()
	require.Error(t, execute("SELECT 1"))
	require.NoError(t, s.Restart(ctx))
	require.NoError(t, execute("SELECT k FROM kept"))
}

func TestEmulatorsComeBackOnTheirPort(t *testing.T) {
	for name, start := range map[string]func(context.Context) (*Emulator, error){
		"BIGTABLE": StartBigtable, "FIRESTORE": StartFirestore, "PUBSUB": StartPubSub,
	} {
		t.Run(name, func(t *testing.T) {
			s, err := start(t.Context())
			require.NoError(t, err)
			defer s.Stop()
			addr := s.Addr
			require.Equal(t, []string{name + "_EMULATOR_HOST=" + addr}, s.Env())
			s.Halt()
			requireClosed(t, addr)
			require.NoError(t, s.Restart(t.Context()))
			require.NoError(t, speaksGRPC(t.Context(), addr))
		})
	}
}

func TestAServerThatExitsIsReportedWithItsLog(t *testing.T) {
	_, err := startEmulator(t.Context(), "broken", "", "/bin/sh", "-c", "echo no such flag; exit 3")
	require.ErrorContains(t, err, "exit status 3")
	require.ErrorContains(t, err, "no such flag")
}
