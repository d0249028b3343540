package replica_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
)

// captureWholeRows has the stream's updates carry every column.
func (s *shop) captureWholeRows() {
	const ddl = "ALTER CHANGE STREAM changes SET OPTIONS (value_capture_type = 'NEW_ROW')"
	require.NoError(s.T, s.Spanner.UpdateDDL(s.T.Context(), s.Source, ddl))
}

func TestAReplicasOwnColumnOutlivesEveryKindOfWrite(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	for _, sequencing := range []tideline.Sequencing{workflow, express, tideline.SequencingTransaction} {
		t.Run(string(sequencing), func(t *testing.T) {
			testbed.LongIf(t, sequencing != express)
			t.Parallel()
			s := newShop(t, googleSQL, sequencing, 3, "items")
			s.captureWholeRows()
			s.Settings.Source.Columns = map[string]tideline.Filter{"items": {Exclude: []string{"stock"}}}
			replica := intoPostgres(s)
			conn := s.inReplica(`CREATE TABLE items (id bigint PRIMARY KEY, name text, stock bigint, review text);
				INSERT INTO items SELECT id, 'stale', 7, 'approved' FROM generate_series(0, 2) id`)
			s.StartWorker()
			s.Start()
			s.untilStreaming()
			s.UntilWatermarkPasses(s.apply(put("items", 1, "newer", 1)))
			s.must("backfill", s.Name, "items")
			require.NoError(t, replica.name(2, "damaged"))
			s.must("verify", s.Name, "--repair")
			s.requireSameNames(replica)

			var approved, leftOut int
			const count = "SELECT count(*) FILTER (WHERE review = 'approved'), count(stock) FROM items"
			require.NoError(t, conn.QueryRow(t.Context(), count).Scan(&approved, &leftOut))
			require.Equal(t, 3, approved)
			require.Zero(t, leftOut, "an excluded column is the source's, and not the replica's own")
		})
	}
}

func TestAStartIsRefusedForATriggerOrACascadeThatWouldChangeRows(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	s := newShop(t, googleSQL, tideline.SequencingTransaction, 0, "items", "parts")
	s.captureWholeRows()
	const tie = "ALTER TABLE parts ADD FOREIGN KEY (stock) REFERENCES items (id)"
	require.NoError(t, s.Spanner.UpdateDDL(t.Context(), s.Source, tie))
	intoPostgres(s)
	s.inReplica(`CREATE TABLE items (id bigint PRIMARY KEY, name text, stock bigint);
		CREATE TABLE parts (id bigint PRIMARY KEY, name text, stock bigint CONSTRAINT part_of REFERENCES items
			ON DELETE CASCADE);
		CREATE TRIGGER quiet BEFORE UPDATE ON parts FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()`)
	s.Settings.Source.Where = map[string]string{"items": "row.stock > 0"}
	s.StartWorker()
	_, err := s.Tideline("start", s.File())
	require.ErrorContains(t, err, `foreign key "part_of"`)
	require.ErrorContains(t, err, `trigger "quiet"`)

	// Without the filter, the source's own foreign key leaves the cascade nothing to do.
	s.Settings.Source.Where, s.Settings.Sink.AllowTriggers = nil, []string{"quiet"}
	s.must("start", s.File())
}
