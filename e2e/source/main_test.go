// Package source_test shapes streams and changes their schemas under real
// workers, and asks the real command what it makes of that.
package source_test

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/schema"
)

const maskKey = "the key of the tests' masks"

var sequencings = []tideline.Sequencing{
	tideline.SequencingWorkflow, tideline.SequencingExpress, tideline.SequencingTransaction,
}

func TestMain(m *testing.M) {
	if err := os.Setenv("TIDELINE_SECRET_MASK_KEY", maskKey); err != nil {
		log.Fatal(err)
	}
	testbed.Main(m, testbed.Options{})
}

func hashOf(text string) string {
	mac := hmac.New(sha256.New, []byte(maskKey))
	mac.Write([]byte(text))
	return hex.EncodeToString(mac.Sum(nil))
}

// A bed's source has tables with the same columns.
type bed struct {
	*testbed.Bed
	dialect schema.Dialect
	db      *spanner.Client
}

var columns = []string{"Id", "State", "ItemCount", "Email"}

// newBed creates the tables, and a stream with the clause, such as "FOR ALL".
func newBed(
	t *testing.T, sequencing tideline.Sequencing, dialect schema.Dialect, clause string, tables ...string,
) *bed {
	b := &bed{Bed: testbed.New(t, sequencing), dialect: dialect}
	var ddl []string
	for _, table := range tables {
		ddl = append(ddl, b.createTable(table))
	}
	if dialect == schema.PostgreSQL {
		clause = strings.Replace(clause, "OPTIONS", "WITH", 1)
	}
	b.db = b.CreateSource(dialect, append(ddl, "CREATE CHANGE STREAM changes "+clause)...)
	b.Settings.Name = b.Name
	return b
}

func (b *bed) createTable(name string) string {
	if b.dialect == schema.PostgreSQL {
		return `CREATE TABLE "` + name +
			`" ("Id" bigint PRIMARY KEY, "State" varchar, "ItemCount" bigint, "Email" varchar)`
	}
	return "CREATE TABLE " + name +
		" (Id INT64, State STRING(MAX), ItemCount INT64, Email STRING(MAX)) PRIMARY KEY (Id)"
}

func (b *bed) ddl(statements ...string) {
	b.T.Helper()
	for _, statement := range statements {
		require.NoError(b.T, b.Spanner.UpdateDDL(b.T.Context(), b.Source, statement))
	}
}

func (b *bed) apply(mutations ...*spanner.Mutation) time.Time {
	b.T.Helper()
	at, err := b.db.Apply(b.T.Context(), mutations)
	require.NoError(b.T, err)
	return at
}

func put(table string, values ...any) *spanner.Mutation {
	return spanner.InsertOrUpdate(table, columns[:len(values)], values)
}

func (b *bed) client(database string) *spanner.Client {
	client, err := b.Spanner.Client(b.T.Context(), database)
	require.NoError(b.T, err)
	b.T.Cleanup(client.Close)
	return client
}

// intoSpanner has the pipeline keep a replica, and returns a client of that.
func (b *bed) intoSpanner() *spanner.Client {
	database, err := b.Spanner.CreateDatabase(b.T.Context(), filepath.Base(b.Database("replica")), schema.GoogleSQL)
	require.NoError(b.T, err)
	b.T.Cleanup(func() { _ = b.Spanner.DropDatabase(context.Background(), database) }) // it only frees memory
	b.Settings.Sink = tideline.SinkConfig{Type: "spanner", Database: database}
	return b.client(database)
}

// query returns each row's cells as text, with NULL as "NULL".
func (b *bed) query(db *spanner.Client, sql string) (rows [][]string) {
	b.T.Helper()
	require.NoError(b.T, db.Single().Query(b.T.Context(), spanner.NewStatement(sql)).Do(func(row *spanner.Row) error {
		cells := make([]string, row.Size())
		for i := range cells {
			cells[i] = "NULL"
			if row.ColumnValue(i).AsInterface() != nil {
				cells[i] = fmt.Sprint(row.ColumnValue(i).AsInterface())
			}
		}
		rows = append(rows, cells)
		return nil
	}), sql)
	return rows
}

// must runs a command that has to succeed.
func (b *bed) must(args ...string) string {
	b.T.Helper()
	out, err := b.Tideline(args...)
	require.NoError(b.T, err)
	return string(out)
}

// says returns what a command prints on both streams, however it exits, with its lines joined.
func (b *bed) says(args ...string) string {
	path, err := testbed.Binary(b.T.Context(), "./starter")
	require.NoError(b.T, err)
	ctx, cancel := context.WithTimeout(b.T.Context(), testbed.Patience)
	defer cancel()
	command := exec.CommandContext(ctx, path, args...)
	command.Env = append(os.Environ(), b.Env()...)
	out, err := command.CombinedOutput()
	require.NotNil(b.T, command.ProcessState, err)
	return strings.Join(strings.Fields(string(out)), " ")
}

func (b *bed) untilStatusSays(texts ...string) {
	b.T.Helper()
	b.Until(fmt.Sprintf("status says %q", texts), func() bool {
		time.Sleep(time.Second) // each look is a process
		status := b.says("status", b.Name)
		return !slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(status, text) })
	})
}
