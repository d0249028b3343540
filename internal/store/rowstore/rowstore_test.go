package rowstore_test

import (
	"context"
	"database/sql"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/spannerdb"
	"github.com/tideline-cdc/tideline/internal/store/memory"
	"github.com/tideline-cdc/tideline/internal/store/rowstore"
)

var ddl = []string{
	"CREATE TABLE IF NOT EXISTS T (A STRING(MAX) NOT NULL, B INT64 NOT NULL, " +
		"N INT64 NOT NULL, S INT64, W TIMESTAMP) PRIMARY KEY (A, B)",
	"CREATE INDEX IF NOT EXISTS ByS ON T (A, S, W)",
}

func openBoth(t *testing.T) (onSpanner, inMemory rowstore.DB) {
	emulator, err := devstack.StartSpanner(t.Context(), devstack.SpannerOptions{})
	require.NoError(t, err)
	t.Cleanup(emulator.Stop)
	require.NoError(t, devstack.Setenv(emulator.Env()))
	name, err := emulator.CreateDatabase(t.Context(), "rows-test", schema.GoogleSQL, ddl...)
	require.NoError(t, err)
	db, err := spannerdb.Open(t.Context(), name, "")
	require.NoError(t, err)
	t.Cleanup(db.Close)
	inMemory, err = memory.New(ddl)
	require.NoError(t, err)
	return db.Rows(), inMemory
}

// A generator draws from so few keys that they meet often.
type generator struct{ *rand.Rand }

func (g generator) name() string { return []string{"", "a", "a\x00", "ab", "é"}[g.IntN(5)] }

func (g generator) number() int64 { return g.Int64N(5) - 2 }

func (g generator) keys() rowstore.KeySet {
	switch a := g.name(); g.IntN(5) {
	case 0:
		return rowstore.Prefix{a}
	case 1:
		return rowstore.Range{Start: rowstore.Key{a, g.number()}, End: rowstore.Key{a, 2}}
	case 2:
		return rowstore.Union{rowstore.Prefix{a}, rowstore.Key{g.name(), g.number()}}
	default:
		return rowstore.Keys{{a, g.number()}, {g.name(), g.number()}}
	}
}

func (g generator) mutation() rowstore.Mutation {
	if g.IntN(8) == 0 {
		return rowstore.Delete("T", g.keys())
	}
	cells := rowstore.Cells{
		"A": g.name(), "B": g.number(), "N": g.Int64(),
		"S": sql.NullInt64{Int64: g.number(), Valid: g.IntN(3) > 0},
		"W": sql.NullTime{Time: time.Unix(g.number(), g.Int64N(1e9)), Valid: g.IntN(3) > 0},
	}
	delete(cells, []string{"N", "S", "W", "", "", ""}[g.IntN(6)])
	return rowstore.Mutation{Op: rowstore.Op(g.IntN(3)), Table: "T", Cells: cells}
}

func (g generator) read() rowstore.Read {
	read := rowstore.Read{Table: "T", Keys: g.keys(), Columns: []string{"A", "B", "S", "W"}, Limit: g.IntN(4)}
	switch s := (sql.NullInt64{Int64: g.number(), Valid: g.IntN(3) > 0}); g.IntN(4) {
	case 0:
		read.Index, read.Keys = "ByS", rowstore.Prefix{g.name(), s}
	case 1:
		a := g.name()
		read.Index = "ByS"
		read.Keys = rowstore.Range{Start: rowstore.Key{a, s}, End: rowstore.Key{a, s, time.Unix(1, 0)}}
	case 2:
		read.Keys = rowstore.Prefix{}
	}
	return read
}

type row struct {
	A string
	B int64
	S sql.NullInt64
	W sql.NullTime
}

func rowsOf(t *testing.T, from rowstore.Reader, read rowstore.Read) (rows []row) {
	require.NoError(t, from.Read(t.Context(), read, func(r rowstore.Row) error {
		var next row
		for i, into := range []any{&next.A, &next.B, &next.S, &next.W} {
			require.NoError(t, r.Column(i, into))
		}
		rows = append(rows, next)
		return nil
	}))
	return rows
}

func commit(ctx context.Context, db rowstore.DB, mutations ...rowstore.Mutation) error {
	return db.Transact(ctx, func(_ context.Context, txn rowstore.Txn) error { return txn.Write(mutations...) })
}

func TestTheStoreInMemoryAnswersAsSpannerDoes(t *testing.T) {
	const seed = 1
	onSpanner, inMemory := openBoth(t)
	g := generator{rand.New(rand.NewPCG(seed, 0))}
	refused, found := 0, 0
	for step := range 400 {
		mutations := []rowstore.Mutation{g.mutation(), g.mutation()}[:1+g.IntN(2)]
		want := commit(t.Context(), onSpanner, mutations...)
		got := commit(t.Context(), inMemory, mutations...)
		require.Equal(t, want == nil, got == nil, "seed %d, step %d: %+v gave %v and %v",
			seed, step, mutations, want, got)
		if want != nil {
			refused++
		}
		read := g.read()
		rows := rowsOf(t, onSpanner.Snapshot(), read)
		require.Equal(t, rows, rowsOf(t, inMemory.Snapshot(), read), "seed %d, step %d: %+v", seed, step, read)
		found += len(rows)
	}
	require.Greater(t, refused, 20)
	require.Greater(t, found, 100)
}

func TestTransactionsAreSerializableAndASnapshotStaysAsItWas(t *testing.T) {
	const writers, rounds = 4, 10
	onSpanner, inMemory := openBoth(t)
	counter := rowstore.Read{Table: "T", Keys: rowstore.Key{"a", 1}, Columns: []string{"N"}}
	count := func(ctx context.Context, from rowstore.Reader) (n int64, err error) {
		err = from.Read(ctx, counter, func(r rowstore.Row) error { return r.Column(0, &n) })
		return n, err
	}
	increment := func(ctx context.Context, txn rowstore.Txn) error {
		n, err := count(ctx, txn)
		if err != nil {
			return err
		}
		time.Sleep(time.Millisecond) // for another to commit
		return txn.Write(rowstore.Upsert("T", rowstore.Cells{"A": "a", "B": 1, "N": n + 1}))
	}
	for name, db := range map[string]rowstore.DB{"Spanner": onSpanner, "memory": inMemory} {
		before := db.Snapshot()
		_, err := count(t.Context(), before)
		require.NoError(t, err, name)
		var all errgroup.Group
		all.SetLimit(writers)
		for range writers * rounds {
			all.Go(func() error { return db.Transact(t.Context(), increment) })
		}
		require.NoError(t, all.Wait(), name)
		for snapshot, want := range map[rowstore.Snapshot]int64{before: 0, db.Snapshot(): writers * rounds} {
			n, err := count(t.Context(), snapshot)
			require.NoError(t, err, name)
			require.Equal(t, want, n, name)
		}
	}
}
