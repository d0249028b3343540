package conformance

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"

	"cloud.google.com/go/bigtable"
	"cloud.google.com/go/firestore"
	"cloud.google.com/go/spanner"
	"github.com/gofrs/flock"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/schema"
)

func prepareSpanner(dialect schema.Dialect) func(*fixture) {
	return func(f *fixture) {
		spannerServer.await(f.T)
		name, err := spannerEmulator.CreateDatabase(f.ctx, f.id, dialect)
		require.NoError(f, err)
		f.Cleanup(func() { require.NoError(f, spannerEmulator.DropDatabase(f.ctx, name)) })
		f.config = tideline.SinkConfig{Type: "spanner", Database: name}
		f.cut = spannerServer.link.cut
		f.exec = func(statements ...string) {
			require.NoError(f, spannerEmulator.UpdateDDL(f.ctx, name, statements...))
		}
		apply := func(m *spanner.Mutation) {
			_, err := f.spanner().Apply(f.ctx, []*spanner.Mutation{m})
			require.NoError(f, err)
		}
		f.plant = func(id int, name string) {
			apply(spanner.InsertOrUpdate("Users", []string{"Id", "Name"}, []any{id, name}))
		}
		f.uproot = func(id int) { apply(spanner.Delete("Users", spanner.Key{id})) }
	}
}

func (f *fixture) spanner() *spanner.Client {
	client, err := spannerEmulator.Client(f.ctx, f.config.Database)
	require.NoError(f, err)
	f.Cleanup(client.Close)
	return client
}

func postgresURL(user, addr, database string) string {
	return "postgres://" + user + "@" + addr + "/" + database + "?sslmode=disable"
}

func preparePostgres(f *fixture) {
	_, err := f.postgres("postgres").Exec(f.ctx, "CREATE DATABASE "+f.id)
	require.NoError(f, err)
	conn := f.postgres(f.id)
	exec := func(sql string, arguments ...any) {
		_, err := conn.Exec(f.ctx, sql, arguments...)
		require.NoError(f, err)
	}
	f.config = tideline.SinkConfig{Type: "postgres", URL: postgresURL("postgres", postgresServer.link.addr(), f.id)}
	f.cut = postgresServer.link.cut
	f.exec = func(statements ...string) {
		for _, statement := range statements {
			exec(statement)
		}
	}
	f.plant = func(id int, name string) {
		exec(`INSERT INTO "Users" ("Id", "Name") VALUES ($1, $2) ON CONFLICT ("Id") DO UPDATE SET "Name" = $2`,
			id, name)
	}
	f.uproot = func(id int) { exec(`DELETE FROM "Users" WHERE "Id" = $1`, id) }
}

func (f *fixture) postgres(database string) *pgx.Conn {
	return f.connect(postgresServer.await(f.T).Addr, database)
}

func (f *fixture) connect(addr, database string) *pgx.Conn {
	conn, err := pgx.Connect(f.ctx, postgresURL("postgres", addr, database))
	require.NoError(f, err)
	f.Cleanup(func() { _ = conn.Close(f.ctx) })
	return conn
}

func prepareBigtable(f *fixture) {
	bigtableServer.await(f.T)
	f.config = tideline.SinkConfig{
		Type:  "bigtable",
		Table: "projects/" + devstack.Project + "/instances/local/tables/" + f.id,
	}
	f.cut = bigtableServer.link.cut
	apply := func(id int, change func(*bigtable.Mutation)) {
		mutation := bigtable.NewMutation()
		change(mutation)
		require.NoError(f, f.bigtable().Apply(f.ctx, "Users#"+strconv.Itoa(id), mutation))
	}
	f.plant = func(id int, name string) {
		apply(id, func(m *bigtable.Mutation) {
			m.DeleteCellsInColumn("row", "Name")
			m.Set("row", "Name", bigtable.ServerTime, []byte(name))
		})
	}
	f.uproot = func(id int) { apply(id, func(m *bigtable.Mutation) { m.DeleteCellsInFamily("row") }) }
}

func (f *fixture) bigtable() *bigtable.Table {
	client, err := bigtable.NewClientWithConfig(f.ctx, devstack.Project,
		"local", bigtable.ClientConfig{DisableDirectAccess: true, DisableSession: true})
	require.NoError(f, err)
	f.Cleanup(func() { _ = client.Close() })
	return client.Open(f.id)
}

func prepareFirestore(f *fixture) {
	firestoreServer.await(f.T)
	f.config = tideline.SinkConfig{Type: "firestore", Database: "projects/" + f.id + "/databases/(default)"}
	f.cut = firestoreServer.link.cut
	f.plant = func(id int, name string) {
		_, err := f.firestore().Doc("Users/"+strconv.Itoa(id)).Set(f.ctx,
			map[string]string{"Name": name}, firestore.MergeAll)
		require.NoError(f, err)
	}
	f.uproot = func(id int) {
		_, err := f.firestore().Doc("Users/" + strconv.Itoa(id)).Delete(f.ctx)
		require.NoError(f, err)
	}
}

func (f *fixture) firestore() *firestore.Client {
	client, err := firestore.NewClient(f.ctx, f.id)
	require.NoError(f, err)
	f.Cleanup(func() { _ = client.Close() })
	return client
}

func prepareJSONL(f *fixture) {
	f.env.FileRoot = f.TempDir()
	f.config = tideline.SinkConfig{Type: "jsonl", Path: "changes.jsonl"}
	path := filepath.Join(f.env.FileRoot, f.config.Path)
	f.cut = func() func() { // as a stalled process would
		lock := flock.New(path)
		require.NoError(f, lock.Lock())
		return func() { require.NoError(f, lock.Unlock()) }
	}
	f.received = func(int) (changes []tideline.Change) {
		content, err := os.ReadFile(path)
		require.NoError(f, err)
		for line := range bytes.Lines(content) {
			changes = append(changes, f.parse(line))
		}
		return changes
	}
}

func (f *fixture) parse(data []byte) (change tideline.Change) {
	require.NoError(f, json.Unmarshal(data, &change))
	return change
}

// prepareWebhook starts a receiver that refuses any request with a planted value.
func prepareWebhook(f *fixture) {
	var mu sync.Mutex
	var changes []tideline.Change
	receiver := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var request struct{ Changes []tideline.Change }
		body, err := io.ReadAll(r.Body)
		if err != nil || bytes.Contains(body, []byte(planted)) || json.Unmarshal(body, &request) != nil {
			http.Error(w, "refused "+planted, http.StatusUnprocessableEntity)
			return
		}
		mu.Lock()
		defer mu.Unlock()
		changes = append(changes, request.Changes...)
	}))
	f.Cleanup(receiver.Close)
	link, err := newLink()
	require.NoError(f, err)
	f.Cleanup(func() { _ = link.listener.Close() })
	go link.serve(receiver.Listener.Addr().String())
	f.config, f.cut = tideline.SinkConfig{Type: "webhook", URL: "http://" + link.addr()}, link.cut
	f.received = func(int) []tideline.Change {
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(changes)
	}
}
