package replica_test

import (
	"strconv"
	"strings"
	"testing"

	"cloud.google.com/go/spanner"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
)

func TestAnOverlapIntoAReplicaThatAnotherToolFilledConvergesAndVerifies(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	s := newShop(t, googleSQL, express, 10, "items")
	replica := intoPostgres(s)
	remove := func(id int) *spanner.Mutation { return spanner.Delete("items", spanner.Key{id}) }

	// Both tools deliver these. Each row's history is one that a replay could get wrong.
	start := s.apply(put("items", 0, "renamed", 1), restock("items", 1, 1),
		restock("items", 2, 1), remove(3), put("items", 20, "brief", 1), remove(4))
	s.apply(put("items", 0, "renamed again", 2), restock("items", 1, 2), remove(2),
		put("items", 3, "back", 2), remove(20), put("items", 21, "new", 2))

	conn, err := pgx.Connect(t.Context(), s.Settings.Sink.URL)
	require.NoError(t, err)
	defer conn.Close(t.Context())
	_, err = conn.Exec(t.Context(), "CREATE TABLE items (id bigint PRIMARY KEY, name text, stock bigint)")
	require.NoError(t, err)
	for row, it := range s.contents() {
		id, err := strconv.Atoi(strings.TrimPrefix(row, "items/"))
		require.NoError(t, err)
		_, err = conn.Exec(t.Context(), "INSERT INTO items VALUES ($1, $2, $3)", id, it.Name, it.Stock)
		require.NoError(t, err)
	}

	// The other tool has stopped before these.
	s.EndAt(s.apply(restock("items", 21, 3), remove(5), put("items", 2, "back too", 3)))
	s.Settings.Source.Start, s.Settings.Source.Snapshot = tideline.Moment{Time: start}, false
	s.Run()
	s.requireSameNames(replica)
	require.EqualValues(t, 9, s.requireVerify(0, nil).Rows)

	// What the other tool had got wrong before the overlap stays wrong until it is repaired.
	require.NoError(t, replica.name(9, "stale"))
	s.requireVerify(differs, []string{"differing items/9 name"})
}
