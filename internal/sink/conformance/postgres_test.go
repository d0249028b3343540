package conformance

import (
	"crypto/tls"
	"io"
	"net"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// postgresCases are promises that only PostgreSQL has to make, by name.
type postgresCases map[string]func(*fixture)

func (cases postgresCases) run(t *testing.T, prepare func(*fixture)) {
	for name, run := range cases {
		t.Run(name, func(t *testing.T) { run(newFixture(t, backend{"postgres", prepare})) })
	}
}

// asOwner makes the sink connect as a user who owns the database and what the
// fixture then creates, but is no superuser.
func (f *fixture) asOwner() {
	f.exec("CREATE ROLE "+f.id+" LOGIN", "ALTER DATABASE "+f.id+" OWNER TO "+f.id, "SET ROLE "+f.id)
	f.config.URL = postgresURL(f.id, postgresServer.link.addr(), f.id)
}

// blames requires an error to name the source table and the change, or with "" none.
func (f *fixture) blames(err error, table, changeID string) {
	f.Helper()
	require.Equal(f, table, sink.Classify(err).Table, "%v", err)
	require.Equal(f, changeID, sink.Classify(err).ChangeID, "%v", err)
}

func manyUsers(first, tick int, name string) (changes []tideline.Change) {
	for id := first; id < first+60; id++ {
		changes = append(changes, insert(id, tick, user(name, "Oslo")))
	}
	return changes
}

func TestPostgresConnections(t *testing.T) {
	postgresCases{
		"an acknowledged write survives a crash, whatever synchronous_commit is": survivesCrash,
		"a server without TLS, or with an untrusted certificate, needs an operator": func(f *fixture) {
			f.config.URL = strings.Replace(f.config.URL, "disable", "require", 1)
			f.fails(f.check(), tideline.NeedsOperator, "TLS", "sslmode")
			addr := f.untrustedServer()
			for _, mode := range []string{"verify-ca", "verify-full"} {
				f.config.URL = strings.Replace(postgresURL("postgres", addr, f.id), "disable", mode, 1)
				f.fails(f.check(), tideline.NeedsOperator, "certificate", "sslrootcert")
			}
		},
		"too many connections slow the writer down": func(f *fixture) {
			f.asOwner()
			f.exec("RESET ROLE", "ALTER ROLE "+f.id+" CONNECTION LIMIT 0")
			err := f.try(insert(1, 1, user("Ann", "Oslo")))
			f.fails(err, tideline.Transient, "connection", "pool_max_conns")
			require.True(f, sink.Classify(err).SlowDown)
			f.blames(err, "", "")
		},
	}.run(t, preparePostgres)
}

func survivesCrash(f *fixture) {
	server, err := devstack.StartPostgres(f.ctx)
	require.NoError(f, err)
	f.Cleanup(server.Stop)
	f.config.URL = server.URL + "&synchronous_commit=off"
	changes := append(manyUsers(1, 1, "Ann"), insert(100, 1, user("Bo", "Bern")))
	f.write(changes[:60]...)
	f.write(changes[60])
	require.NoError(f, server.Restart(f.ctx))
	f.opened = nil
	f.delivered(users, changes...)
}

// untrustedServer agrees to TLS as PostgreSQL does, with a certificate that no root has signed.
func (f *fixture) untrustedServer() (addr string) {
	donor := httptest.NewTLSServer(nil)
	donor.Close()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(f, err)
	f.Cleanup(func() { _ = listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			const requestBytes = 8
			_, _ = io.CopyN(io.Discard, conn, requestBytes)
			_, _ = io.WriteString(conn, "S")
			_ = tls.Server(conn, &tls.Config{Certificates: donor.TLS.Certificates}).Handshake()
			_ = conn.Close()
		}
	}()
	return listener.Addr().String()
}

func TestPgBouncerInTransactionMode(t *testing.T) {
	testbed.LongIf(t, true)
	bouncer, err := devstack.StartPgBouncer(t.Context(), postgresServer.await(t).Addr)
	require.NoError(t, err)
	t.Cleanup(bouncer.Stop)
	link, err := newLink()
	require.NoError(t, err)
	t.Cleanup(func() { _ = link.listener.Close() })
	go link.serve(bouncer.Addr)
	t.Setenv("TIDELINE_SECRET_POOLED", devstack.PgBouncerPassword)

	cases := postgresCases{
		"many writers share few server connections": func(f *fixture) {
			workers, changes := []tideline.Sink{f.open(), f.open()}, manyUsers(1, 1, "Ann")
			var writes errgroup.Group
			for i, change := range changes {
				writes.Go(func() error { return workers[i%2].Write(f.ctx, []tideline.Change{change}) })
			}
			require.NoError(f, writes.Wait())
			f.delivered(users, changes...)
		},
		"a rotated password is followed": func(f *fixture) {
			f.Setenv("TIDELINE_SECRET_POOLED", planted)
			change := insert(1, 1, user("Ann", "Oslo"))
			f.fails(f.try(change), tideline.NeedsOperator, "login")
			f.Setenv("TIDELINE_SECRET_POOLED", devstack.PgBouncerPassword)
			f.write(change)
		},
		"what the pooler refuses at login needs an operator": func(f *fixture) {
			f.config.URL += "&search_path=shop"
			f.fails(f.check(), tideline.NeedsOperator, "parameter", "ALTER ROLE")
			f.config.URL = postgresURL("stranger", link.addr(), f.id)
			f.fails(f.check(), tideline.NeedsOperator, "login")
			f.config.URL = postgresURL("postgres", link.addr(), "nowhere")
			f.fails(f.check(), tideline.NeedsOperator, "does not exist")
		},
	}
	pooled := func(f *fixture) {
		preparePostgres(f)
		f.config.URL = postgresURL("postgres", link.addr(), f.id)
		f.config.PasswordSecret = "pooled"
		f.cut = link.cut
	}
	cases.run(t, pooled)
	runPromises(t, backend{"postgres", pooled})
}
