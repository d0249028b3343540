package conformance

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
)

// lead sends new connections to addr, and leaves the open ones, as a change of DNS does.
func (l *link) lead(addr string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.detour = addr
}

// followsPrimary has the sink's address lead to the standby, and then to the primary.
func (f *fixture) followsPrimary(address *link, primary, standby string, change tideline.Change) {
	address.lead(standby)
	f.fails(f.try(change), tideline.NeedsOperator, "read-only")
	address.lead(primary)
	f.write(change)
}

func TestPostgresReadOnlyConnectionsAreDropped(t *testing.T) {
	primary, err := devstack.StartPostgres(t.Context())
	require.NoError(t, err)
	t.Cleanup(primary.Stop)
	standby, err := primary.StartStandby(t.Context())
	require.NoError(t, err)
	t.Cleanup(standby.Stop)

	// Each case has an address of its own, and a database that has reached the standby.
	var address *link
	prepare := func(f *fixture) {
		address, err = newLink()
		require.NoError(f, err)
		f.Cleanup(func() { _ = address.listener.Close() })
		go address.serve(primary.Addr)
		f.exec = func(statements ...string) {
			for _, statement := range statements {
				_, err := f.connect(primary.Addr, "postgres").Exec(f.ctx, statement)
				require.NoError(f, err)
			}
		}
		f.exec("CREATE DATABASE " + f.id)
		f.config = tideline.SinkConfig{Type: "postgres", URL: postgresURL("postgres", address.addr(), f.id)}
		f.write(insert(1, 1, user("Ann", "Oslo")))
		f.awaitReplay(primary, standby)
		f.opened = nil
	}
	pool := func(f *fixture) {
		bouncer, err := devstack.StartPgBouncer(f.ctx, address.addr())
		require.NoError(f, err)
		f.Cleanup(bouncer.Stop)
		f.Setenv("TIDELINE_SECRET_POOLED", devstack.PgBouncerPassword)
		f.config.URL = postgresURL("postgres", bouncer.Addr, f.id)
		f.config.PasswordSecret = "pooled"
	}
	row, newTable := update(1, 2, user("Bo", "Bern")), pgCart(1, 1, `"1"`)
	postgresCases{
		"after a write": func(f *fixture) {
			f.followsPrimary(address, primary.Addr, standby.Addr, row)
		},
		"after a schema change": func(f *fixture) {
			f.followsPrimary(address, primary.Addr, standby.Addr, newTable)
		},
		"by a pooler too, after a write": func(f *fixture) {
			pool(f)
			f.followsPrimary(address, primary.Addr, standby.Addr, row)
		},
		"by a pooler too, after a schema change": func(f *fixture) {
			pool(f)
			f.followsPrimary(address, primary.Addr, standby.Addr, newTable)
		},
		"when a primary was read-only for a while": func(f *fixture) {
			f.write(row)
			f.exec("ALTER DATABASE " + f.id + " SET default_transaction_read_only = on")
			address.cut()()
			later := update(1, 3, user("Cy", "Rome"))
			f.fails(f.persist(f.sink(), later), tideline.NeedsOperator, "read-only")
			f.holds(1, user("Bo", "Bern"))
			f.exec("ALTER DATABASE " + f.id + " RESET default_transaction_read_only")
			f.write(later)
		},
		"in favour of another host of the URL": func(f *fixture) {
			f.config.URL = postgresURL("postgres", standby.Addr+","+primary.Addr, f.id)
			require.NoError(f, f.check())
			f.write(row)
		},
	}.run(t, prepare)
}

// awaitReplay waits until the standby has all that the primary has committed.
func (f *fixture) awaitReplay(primary, standby *devstack.Postgres) {
	var position string
	require.NoError(f,
		f.connect(primary.Addr, "postgres").QueryRow(f.ctx, "SELECT pg_current_wal_flush_lsn()::text").Scan(&position))
	conn := f.connect(standby.Addr, "postgres")
	require.Eventually(f, func() bool {
		var replayed bool
		err := conn.QueryRow(f.ctx, "SELECT pg_last_wal_replay_lsn() >= $1::text::pg_lsn", position).Scan(&replayed)
		return err == nil && replayed
	}, patience, 20*time.Millisecond)
}
