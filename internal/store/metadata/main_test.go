package metadata_test

import (
	"context"
	"fmt"
	"log"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/order/position"
	"github.com/tideline-cdc/tideline/internal/spannerdb"
	"github.com/tideline-cdc/tideline/internal/store/memory"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/store/rowstore"
	"github.com/tideline-cdc/tideline/internal/store/spannerstore"
)

var (
	emulator *devstack.Spanner
	// store is shared, so each test also runs beside the rows of other pipelines.
	store *metadata.Store
	// rows is the database beneath it.
	rows rowstore.DB
	// inMemory is true in the second run of the tests.
	inMemory bool
	names    atomic.Int64
)

func TestMain(m *testing.M) {
	if err := runTests(m); err != nil {
		log.Fatal(err)
	}
}

func runTests(m *testing.M) (err error) {
	ctx := context.Background()
	emulator, err = devstack.StartSpanner(ctx, devstack.SpannerOptions{})
	if err != nil {
		return err
	}
	defer emulator.Stop()
	if err := devstack.Setenv(emulator.Env()); err != nil {
		return err
	}
	store, err = spannerstore.OpenOrCreate(ctx, emulator.Instance+"/databases/shared")
	if err != nil {
		return err
	}
	defer store.Close()
	client, err := spannerdb.Open(ctx, emulator.Instance+"/databases/shared", "")
	if err != nil {
		return err
	}
	defer client.Close()
	rows = client.Rows()
	if m.Run() != 0 {
		return nil // its exit code stands
	}
	// The simulation relies on the store in memory, so that passes the same tests.
	db, err := memory.New(metadata.DDL())
	if err != nil {
		return err
	}
	store, rows, inMemory = metadata.New(db), db, true
	m.Run()
	return nil
}

// onlyOnSpanner is for a test that makes a database of its own.
func onlyOnSpanner(t *testing.T) {
	if inMemory {
		t.Skip("it has run on the emulator")
	}
}

func newName() string { return fmt.Sprint("name", names.Add(1)) }

// at has nanoseconds, which commit timestamps on the emulator lack.
func at(second int) time.Time { return time.Date(2020, 1, 1, 0, 0, second, 123456789, time.UTC) }

// A fixture is a pipeline that began at(0).
type fixture struct {
	t    *testing.T
	ctx  context.Context
	name string
	p    *metadata.Pipeline
	// shard is the lease under which the fixture reads every partition.
	shard metadata.ShardLease
}

func begin(t *testing.T, end time.Time) *fixture {
	f := &fixture{t: t, ctx: t.Context(), name: newName()}
	f.restart("first", end)
	return f
}

func (f *fixture) restart(owner string, end time.Time) {
	f.t.Helper()
	var err error
	f.p, err = store.Begin(f.ctx, f.name, owner,
		metadata.Definition{Identity: "a to b", End: end}, metadata.Origin{Start: at(0)})
	require.NoError(f.t, err)
}

// lease returns a checkpoint of the partition at a time, and gives its shard to a new attempt.
func (f *fixture) lease(token string, t time.Time) metadata.Checkpoint {
	f.t.Helper()
	f.shard, _ = f.leaseShard()
	return metadata.Checkpoint{PartitionID: metadata.PartitionID(token), Position: position.Position{Time: t}}
}

// commit leaves the partitions unassigned, so that a survey shows each of them.
func (f *fixture) commit(checkpoints ...metadata.Checkpoint) metadata.Receipt {
	f.t.Helper()
	return f.commitShard(&metadata.ShardCheckpoint{ShardLease: f.shard}, checkpoints...)
}

// commitShard gives the shard, and the fixture, the lease for the next commit.
func (f *fixture) commitShard(shard *metadata.ShardCheckpoint, checkpoints ...metadata.Checkpoint) metadata.Receipt {
	f.t.Helper()
	receipts, err := store.Checkpoint(f.ctx, f.p, checkpoints, *shard)
	require.NoError(f.t, err)
	if receipts[0].Err == nil {
		shard.Lease = receipts[0].Lease
		f.shard = shard.ShardLease
	}
	return receipts[0]
}

// ending is a partition's last checkpoint, after five changes.
func (f *fixture) ending(token string, t time.Time, children ...string) metadata.Checkpoint {
	c := f.lease(token, t)
	c.Finish, c.EndedAt, c.Changes = true, t, 5
	for _, child := range children {
		c.Announce = append(c.Announce, metadata.Announcement{Token: child, Parents: []string{token}, Start: t})
	}
	return c
}

func (f *fixture) finish(token string, t time.Time, children ...string) {
	f.t.Helper()
	require.NoError(f.t, f.commit(f.ending(token, t, children...)).Err)
}

func (f *fixture) partition(token string) metadata.Partition {
	f.t.Helper()
	p, err := store.Partition(f.ctx, f.name, metadata.PartitionID(token))
	require.NoError(f.t, err)
	return p
}

func (f *fixture) survey() *metadata.Survey {
	f.t.Helper()
	survey, err := store.Survey(f.ctx, f.name)
	require.NoError(f.t, err)
	return survey
}

func (f *fixture) complete() *metadata.Pipeline {
	f.t.Helper()
	_, err := store.Complete(f.ctx, f.p.Term)
	require.NoError(f.t, err)
	return f.survey().Pipeline
}
