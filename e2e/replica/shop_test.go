package replica_test

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// A shop is a bed whose source has rows from before its stream. Its tables all
// have the columns id, name and stock.
type shop struct {
	*testbed.Bed
	db     *spanner.Client
	tables []string
}

var columns = []string{"id", "name", "stock"}

// newShop fills each table with the ids from 0, and asks for a snapshot.
func newShop(
	t *testing.T, dialect schema.Dialect, sequencing tideline.Sequencing, rows int, tables ...string,
) *shop {
	s := &shop{Bed: testbed.New(t, sequencing), tables: tables}
	var ddl []string
	for _, table := range tables {
		if dialect == schema.GoogleSQL {
			ddl = append(ddl, "CREATE TABLE "+table+" (id INT64, name STRING(MAX), stock INT64) PRIMARY KEY (id)")
		} else {
			ddl = append(ddl, "CREATE TABLE "+table+" (id bigint PRIMARY KEY, name varchar, stock bigint)")
		}
	}
	s.db = s.CreateSource(dialect, ddl...)
	for _, table := range tables {
		require.NoError(t, fill(t.Context(), s.db, table, rows, "item"))
	}
	require.NoError(t, s.Spanner.UpdateDDL(t.Context(), s.Source, "CREATE CHANGE STREAM changes FOR ALL"))
	s.Settings.Source.Start, s.Settings.Source.Snapshot = tideline.Moment{}, true
	return s
}

func fill(ctx context.Context, db *spanner.Client, table string, rows int, name string) error {
	const perCommit = 500 // the emulator is slow with more
	for first := 0; first < rows; first += perCommit {
		var mutations []*spanner.Mutation
		for id := first; id < min(rows, first+perCommit); id++ {
			mutations = append(mutations, put(table, id, name, 0))
		}
		if _, err := db.Apply(ctx, mutations); err != nil {
			return err
		}
	}
	return nil
}

func put(table string, id int, name string, stock int) *spanner.Mutation {
	return spanner.InsertOrUpdate(table, columns, []any{id, name, stock})
}

// restock is a partial update.
func restock(table string, id, stock int) *spanner.Mutation {
	return spanner.Update(table, []string{"id", "stock"}, []any{id, stock})
}

func (s *shop) apply(mutations ...*spanner.Mutation) time.Time {
	s.T.Helper()
	at, err := s.db.Apply(s.T.Context(), mutations)
	require.NoError(s.T, err)
	return at
}

// hot is the item that the load changes in every commit. The load also writes
// and deletes the few after it, and leaves all others alone.
const hot = 0

// load writes to the items until stop is called, which returns its commit times.
func (s *shop) load() (stop func() []time.Time) {
	var commits []time.Time
	var failure error
	var writer sync.WaitGroup
	done := make(chan struct{})
	writer.Go(func() {
		random := rand.New(rand.NewPCG(1, 2))
		for n := 1; failure == nil; n++ {
			id := hot + 1 + random.IntN(4)
			other := put("items", id, fmt.Sprint("name ", n), n)
			if random.IntN(3) == 0 {
				other = spanner.Delete("items", spanner.Key{id})
			}
			var at time.Time
			at, failure = s.db.Apply(context.Background(), []*spanner.Mutation{restock("items", hot, n), other})
			commits = append(commits, at)
			select {
			case <-done:
				return
			case <-time.After(100 * time.Millisecond):
			}
		}
	})
	stop = sync.OnceValue(func() []time.Time {
		close(done)
		writer.Wait()
		return commits
	})
	s.T.Cleanup(func() {
		stop()
		require.NoError(s.T, failure)
	})
	return stop
}

type item struct {
	Name  string `json:"name"`
	Stock int64  `json:"stock,string"`
}

// contents holds rows by table and id, such as "items/7".
type contents map[string]item

// contentsAt reads the source with Google's client alone.
func (s *shop) contentsAt(bound spanner.TimestampBound) contents {
	rows := make(contents)
	for _, table := range s.tables {
		read := s.db.Single().WithTimestampBound(bound).Read(s.T.Context(), table, spanner.AllKeys(), columns)
		require.NoError(s.T, read.Do(func(row *spanner.Row) error {
			var id int64
			var it item
			err := row.Columns(&id, &it.Name, &it.Stock)
			rows[fmt.Sprint(table, "/", id)] = it
			return err
		}))
	}
	return rows
}

func (s *shop) contents() contents { return s.contentsAt(spanner.StrongRead()) }

func rowOf(c tideline.Change) string {
	id, _ := strconv.Unquote(string(c.Key[0].Value))
	return c.Table + "/" + id
}

// replay applies changes in order, as a consumer would that drops repeats.
func replay(t *testing.T, changes []tideline.Change) contents {
	rows, seen := make(contents), make(map[string]bool)
	for _, c := range changes {
		if seen[c.ID] {
			continue
		}
		seen[c.ID] = true
		it, exists := rows[rowOf(c)]
		require.Equal(t, c.Op != tideline.Insert, exists, "%s of %s", c.Op, rowOf(c))
		if c.Op == tideline.Delete {
			delete(rows, rowOf(c))
			continue
		}
		require.NoError(t, json.Unmarshal(c.New, &it))
		rows[rowOf(c)] = it
	}
	return rows
}

func only(changes []tideline.Change, keep func(tideline.Change) bool) []tideline.Change {
	return slices.DeleteFunc(slices.Clone(changes), func(c tideline.Change) bool { return !keep(c) })
}

func (s *shop) untilSurvey(what string, condition func(*metadata.Survey) bool) (survey *metadata.Survey) {
	s.T.Helper()
	s.Until(what, func() bool {
		var err error
		survey, err = s.Store().Survey(s.T.Context(), s.Name)
		return err == nil && condition(survey)
	})
	return survey
}

// untilStreaming waits until the snapshot is over, and returns its time.
func (s *shop) untilStreaming() time.Time {
	s.T.Helper()
	return s.untilSurvey("the stream is being read", func(survey *metadata.Survey) bool {
		return survey.Position().Sub(survey.Pipeline.ReadSpan.Start) > time.Millisecond
	}).Pipeline.SnapshotAt
}

func (s *shop) untilOneKeyIsHeld(depth int64) metadata.KeyStatus {
	s.T.Helper()
	return s.untilSurvey("only a held key has a queue", func(survey *metadata.Survey) bool {
		return len(survey.Keys) == 1 && survey.Keys[0].Held && survey.Keys[0].Depth() == depth
	}).Keys[0]
}
