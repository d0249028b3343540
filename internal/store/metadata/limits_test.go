package metadata_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"unicode/utf8"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/store/spannerstore"
	"github.com/tideline-cdc/tideline/internal/stream"
)

// Spanner's limits, which its emulator does not all enforce. The emulator takes
// minutes for as many rows as the first two need, so they are a quarter of that.
const (
	mostMutations  = 80_000 / 4
	mostTables     = 5000 / 4
	mostCharacters = 2_621_440
)

const (
	sweepPage    = 200
	finishedRows = 2 * sweepPage
)

// A strictStore refuses the commits that Spanner would, and can crash.
type strictStore struct {
	*metadata.Store
	// commitsLeft, unless it is negative, is how many more commits succeed.
	commitsLeft atomic.Int64
}

func newStrictStore(t *testing.T) *strictStore {
	onlyOnSpanner(t)
	proxy, err := simulator.Start(simulator.Options{Upstream: emulator.Addr})
	require.NoError(t, err)
	t.Cleanup(proxy.Stop)
	t.Setenv("SPANNER_EMULATOR_HOST", proxy.Addr)
	t.Cleanup(metadata.SetSweepPage(sweepPage))
	s := new(strictStore)
	s.commitsLeft.Store(-1)
	s.Store, err = spannerstore.OpenOrCreate(t.Context(), emulator.Instance+"/databases/"+newName())
	require.NoError(t, err)
	t.Cleanup(s.Close)
	proxy.Meddle(func(_ context.Context, method string, request []byte) *simulator.Outage {
		var commit spannerpb.CommitRequest
		if method != "Commit" || proto.Unmarshal(request, &commit) != nil || len(commit.GetMutations()) == 0 {
			return nil
		}
		if s.commitsLeft.Load() == 0 {
			return &simulator.Outage{Code: codes.PermissionDenied, Message: "crashed"}
		}
		s.commitsLeft.Add(-1)
		if excess := excessOf(&commit); excess != "" {
			return &simulator.Outage{Code: codes.InvalidArgument, Message: excess}
		}
		return nil
	})
	return s
}

func excessOf(commit *spannerpb.CommitRequest) string {
	mutations := 0
	for _, m := range commit.GetMutations() {
		if m.GetDelete().GetTable() == "TidelinePartitions" && len(m.GetDelete().GetKeySet().GetRanges()) > 0 {
			return "a range delete in a table with an index costs mutations for each row, however many there are"
		}
		mutations += 2 * len(m.GetDelete().GetKeySet().GetKeys())
		for _, write := range []*spannerpb.Mutation_Write{m.GetInsert(), m.GetUpdate(), m.GetInsertOrUpdate()} {
			for _, row := range write.GetValues() {
				mutations += len(row.GetValues()) + 1 // and an index entry
				for _, cell := range row.GetValues() {
					if utf8.RuneCountInString(cell.GetStringValue()) > mostCharacters {
						return "a string is too long"
					}
				}
			}
		}
	}
	if mutations > mostMutations {
		return fmt.Sprintf("the commit has %d mutations", mutations)
	}
	return ""
}

func tasksOf(prefix string, tables int) (tasks []metadata.Announcement) {
	for i := range tables {
		name := fmt.Sprint(prefix, i)
		tasks = append(tasks, metadata.Announcement{Token: name, Start: at(0), SnapshotTable: name})
	}
	return tasks
}

func (s *strictStore) rows(t *testing.T) int {
	t.Helper()
	partitions, err := s.Partitions(t.Context(), "p")
	require.NoError(t, err)
	return len(partitions)
}

func TestMoreTablesThanFitACommitAreCopiedAndDeletedThroughCrashes(t *testing.T) {
	s, ctx := newStrictStore(t), t.Context()
	begin := func(tasks []metadata.Announcement) (*metadata.Pipeline, error) {
		return s.Begin(ctx, "p", newName(), metadata.Definition{},
			metadata.Origin{Start: at(0), Snapshot: true, Tasks: tasks})
	}

	s.commitsLeft.Store(1)
	_, err := begin(tasksOf("abandoned", mostTables))
	require.ErrorContains(t, err, "crashed")
	_, err = s.Pipeline(ctx, "p")
	require.ErrorIs(t, err, metadata.ErrNotFound, "a pipeline with only some of its tables")
	s.commitsLeft.Store(-1)
	p, err := begin(tasksOf("snapshot", mostTables))
	require.NoError(t, err)
	require.Equal(t, mostTables+1, s.rows(t))

	require.NoError(t, s.AddTasks(ctx, p.Term, tasksOf("backfill", mostTables), func(*metadata.Notes) {}))
	require.Equal(t, 2*mostTables+1, s.rows(t))

	s.commitsLeft.Store(1)
	require.ErrorContains(t, s.Delete(ctx, "p"), "crashed")
	s.commitsLeft.Store(-1)
	_, err = begin(nil)
	require.NoError(t, err)
	require.Equal(t, 1, s.rows(t), "rows of the deleted pipeline")
}

// beginWithFinishedRows returns a pipeline that has read to its end, in more
// partitions than one commit deletes.
func (s *strictStore) beginWithFinishedRows(t *testing.T) *metadata.Pipeline {
	ctx := t.Context()
	p, err := s.Begin(ctx, "p", "first", metadata.Definition{End: at(100)}, metadata.Origin{Start: at(0)})
	require.NoError(t, err)
	shard, err := s.LeaseShard(ctx, p, 0, "worker")
	require.NoError(t, err)
	commit := func(checkpoints ...metadata.Checkpoint) {
		receipts, err := s.Checkpoint(ctx, p, checkpoints, metadata.ShardCheckpoint{ShardLease: shard.ShardLease})
		require.NoError(t, err)
		shard.Lease = receipts[0].Lease
	}
	for page := range finishedRows / sweepPage {
		root := metadata.Checkpoint{PartitionID: metadata.RootID}
		var endings []metadata.Checkpoint
		for i := range sweepPage {
			token := fmt.Sprint(page, "/", i)
			root.Announce = append(root.Announce, metadata.Announcement{Token: token, Start: at(0)})
			endings = append(endings,
				metadata.Checkpoint{PartitionID: metadata.PartitionID(token), Finish: true, EndedAt: at(101)})
		}
		commit(root)
		commit(endings...)
	}
	commit(metadata.Checkpoint{PartitionID: metadata.RootID, Finish: true, EndedAt: at(0)})
	return p
}

func TestANewSpanMeetsNoRowOfTheOldHoweverManyThoughItsFirstTryCrashed(t *testing.T) {
	t.Run("a rewind", func(t *testing.T) {
		s, ctx := newStrictStore(t), t.Context()
		p := s.beginWithFinishedRows(t)

		s.commitsLeft.Store(1)
		require.ErrorContains(t, s.Rewind(ctx, p.Term, at(0)), "crashed")
		s.commitsLeft.Store(-1)
		_, err := s.Begin(ctx, "p", "second", metadata.Definition{}, metadata.Origin{})

		require.NoError(t, err)
		require.Equal(t, 1, s.rows(t))
	})
	t.Run("a later end", func(t *testing.T) {
		s, ctx := newStrictStore(t), t.Context()
		s.beginWithFinishedRows(t)
		p, err := s.Begin(ctx, "p", "second", metadata.Definition{End: at(200)}, metadata.Origin{})
		require.NoError(t, err)

		s.commitsLeft.Store(1)
		_, err = s.Complete(ctx, p.Term)
		require.ErrorContains(t, err, "crashed")
		s.commitsLeft.Store(-1)
		survey, err := s.Complete(ctx, p.Term)

		require.NoError(t, err)
		require.Equal(t, stream.Span{Start: at(100).Add(1), End: at(200)}, survey.Pipeline.ReadSpan)
		require.EqualValues(t, finishedRows+1, survey.Pipeline.RemovedPartitions)
		require.Equal(t, 1, s.rows(t))
	})
}

func TestTheOutlineOfALargeSchemaIsStoredWhole(t *testing.T) {
	s, ctx := newStrictStore(t), t.Context()
	p, err := s.Begin(ctx, "p", "first", metadata.Definition{}, metadata.Origin{Start: at(0)})
	require.NoError(t, err)
	old := ""
	for _, next := range []string{strings.Repeat("é1", mostCharacters/2+1), "small"} {
		require.NoError(t, s.ReplaceBaseline(ctx, p.Term, old, next, func(*metadata.Notes) {}))
		old, err = s.Baseline(ctx, "p")
		require.NoError(t, err)
		require.True(t, old == next, "%d bytes came back as %d", len(next), len(old))
	}
}
