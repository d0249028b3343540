package verify_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"iter"
	"slices"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/replica/verify"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/store/spannerstore"
)

// A script is a pipeline with a replica of one row, caught in moments that real
// ones show only by chance. Each lookup takes the next state; the last one stays.
type script struct {
	sink.Replica
	states  []sink.Row
	running bool
	// repairs has the state that each repair leaves.
	repairs []sink.Row
	// finishTasks stands in for the workers.
	finishTasks func(context.Context) error
}

func (s *script) Lookup(_ context.Context, _ schema.Table, keys []tideline.Key) ([]sink.Row, error) {
	row := s.states[0]
	if len(s.states) > 1 {
		s.states = s.states[1:]
	}
	return []sink.Row{row}[:len(keys)], nil
}

func (*script) Keys(context.Context, schema.Table) iter.Seq2[tideline.Key, error] {
	return func(func(tideline.Key, error) bool) {}
}

func (*script) Equal(_ tideline.Type, a, b json.RawMessage) bool { return bytes.Equal(a, b) }

func (s *script) Owns(context.Context, metadata.Term) (bool, error) { return s.running, nil }

func (s *script) Wake(ctx context.Context) error {
	s.states, s.repairs = s.repairs[:1], s.repairs[1:]
	return s.finishTasks(ctx)
}

// stored is a replica at rest, with rows by the value of their key, and a stray one before them.
type stored struct {
	script
	rows map[string]sink.Row
}

func (s *stored) Lookup(_ context.Context, _ schema.Table, keys []tideline.Key) (rows []sink.Row, _ error) {
	for _, key := range keys {
		rows = append(rows, s.rows[string(key[0].Value)])
	}
	return rows, nil
}

func (s *stored) Keys(_ context.Context, table schema.Table) iter.Seq2[tideline.Key, error] {
	return func(yield func(tideline.Key, error) bool) {
		more := yield(replica.DecodeKey(table.KeyColumns(), "notes"))
		for id := range s.rows {
			more = more && yield(tideline.Key{{Column: table.KeyColumns()[0], Value: json.RawMessage(id)}}, nil)
		}
	}
}

func row(value int, version time.Time) sink.Row {
	return sink.Row{Found: true, Version: version, Values: fmt.Appendf(nil, `{"v":"%d"}`, value)}
}

func TestARowIsJudgedAtItsOwnVersion(t *testing.T) {
	ctx := t.Context()
	emulator, err := devstack.StartSpanner(ctx, devstack.SpannerOptions{})
	require.NoError(t, err)
	defer emulator.Stop()
	require.NoError(t, devstack.Setenv(emulator.Env()))
	name, err := emulator.CreateDatabase(ctx, "shop", schema.GoogleSQL,
		"CREATE TABLE t (id INT64, v INT64) PRIMARY KEY (id)", "CREATE CHANGE STREAM s FOR ALL")
	require.NoError(t, err)
	client, err := emulator.Client(ctx, name)
	require.NoError(t, err)
	defer client.Close()
	var at [4]time.Time // at[v] is when the row became v
	for v := range at {
		at[v], err = client.Apply(ctx,
			[]*spanner.Mutation{spanner.InsertOrUpdate("t", []string{"id", "v"}, []any{1, v})})
		require.NoError(t, err)
	}
	db, err := source.Open(ctx, tideline.Source{Database: name, Stream: "s"})
	require.NoError(t, err)
	defer db.Close()
	store, err := spannerstore.OpenOrCreate(ctx, emulator.Instance+"/databases/metadata")
	require.NoError(t, err)
	defer store.Close()

	const wrong = 9
	stoppedAfter1, future := at[1].Add(time.Nanosecond), at[3].Add(time.Hour)
	for name, c := range map[string]struct {
		script   script
		position time.Time
		want     verify.Summary
	}{
		"right at the watermark": {script{states: []sink.Row{row(1, at[1])}}, stoppedAfter1, verify.Summary{}},
		"ahead of the watermark": {script{states: []sink.Row{row(2, at[2])}}, stoppedAfter1, verify.Summary{}},
		"behind the watermark": {
			script{states: []sink.Row{row(0, at[0])}}, stoppedAfter1, verify.Summary{Differing: 1},
		},
		"ahead and wrong": {
			script{states: []sink.Row{row(3, at[2])}}, stoppedAfter1, verify.Summary{Differing: 1},
		},
		"between two tied changes": {
			script{states: []sink.Row{row(wrong, at[2]), row(wrong, at[2]), row(2, at[2])}},
			stoppedAfter1,
			verify.Summary{},
		},
		"with a version in the future": {
			script{states: []sink.Row{row(wrong, future)}}, stoppedAfter1, verify.Summary{Unchecked: 1},
		},
		"whose repair does not help": {
			script{running: true, states: []sink.Row{row(wrong, at[2])}, repairs: []sink.Row{row(wrong, at[3])}},
			future, verify.Summary{Differing: 1},
		},
	} {
		t.Run(name, func(t *testing.T) {
			p, err := store.Begin(ctx, name, "owner", metadata.Definition{}, metadata.Origin{Start: c.position})
			require.NoError(t, err)
			c.script.finishTasks = func(ctx context.Context) error {
				rows, err := store.Unassigned(ctx, name)
				require.NoError(t, err)
				id := rows[slices.IndexFunc(rows, metadata.PartitionStatus.IsUnfinishedSnapshot)].ID
				shard, err := store.LeaseShard(ctx, p, 0, "worker")
				require.NoError(t, err)
				done := []metadata.Checkpoint{{PartitionID: id, IsTask: true, Finish: true}}
				_, err = store.Checkpoint(ctx, p, done, metadata.ShardCheckpoint{ShardLease: shard.ShardLease})
				require.NoError(t, err)
				return nil
			}
			got, err := verify.Job{
				Pipeline: name, Store: store, Source: db, Detector: &c.script, Target: &c.script,
				Repair: c.script.running, Patience: time.Minute, Report: func(verify.Finding) error { return nil },
			}.Run(ctx)
			require.NoError(t, err)
			c.want.Tables = 1
			c.want.Rows = 1
			c.want.AsOf = got.AsOf
			require.Equal(t, c.want, got)
		})
	}

	t.Run("a shaped replica, with a stray row", func(t *testing.T) {
		var mutations []*spanner.Mutation
		for id, v := range map[int]int{2: 1, 3: 1, 4: 100, 5: 100, 6: 0} {
			mutations = append(mutations, spanner.Insert("t", []string{"id", "v"}, []any{id, v}))
		}
		written, err := client.Apply(ctx, mutations)
		require.NoError(t, err)
		shaped, err := source.Open(ctx, tideline.Source{
			Database: name,
			Stream:   "s",
			Where:    map[string]string{"t": "10 / row.v > 0"},
			Mask:     map[string]map[string]tideline.Mask{"t": {"v": tideline.MaskRedact}},
		})
		require.NoError(t, err)
		defer shaped.Close()
		_, err = store.Begin(ctx, "shaped", "owner", metadata.Definition{},
			metadata.Origin{Start: written.Add(time.Nanosecond)})
		require.NoError(t, err)
		masked := sink.Row{Found: true, Version: written, Values: tideline.Values(`{"v":null}`)}
		target := &stored{rows: map[string]sink.Row{`"1"`: masked, `"2"`: row(1, written), `"4"`: masked}}
		var found []string
		got, err := verify.Job{
			Pipeline: "shaped", Store: store, Source: shaped, Detector: target, Target: target, Patience: time.Minute,
			Report: func(f verify.Finding) error {
				found = append(found, fmt.Sprintf("%s %s%s", f.Kind, f.Key, f.ID))
				return nil
			},
		}.Run(ctx)
		require.NoError(t, err)
		require.ElementsMatch(t, []string{
			`differing {"id":"2"}`, `missing {"id":"3"}`, `extra {"id":"4"}`, `unchecked {"id":"6"}`, `extra {}notes`,
		}, found)
		require.EqualValues(t, 4, got.Rows, "rows that the filter leaves out do not count")
	})
}
