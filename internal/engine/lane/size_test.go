package lane_test

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/engine/lane"
	"github.com/tideline-cdc/tideline/internal/engine/read/checkpoint"
	"github.com/tideline-cdc/tideline/internal/order/gate"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// These tests count writes and read a fake clock, so the host's speed does not matter.

// A slowSink takes 20 ms over each write.
type slowSink struct {
	writes, changes atomic.Int64
	// refuses is the ID of a change that it does not take.
	refuses atomic.Value
}

func (s *slowSink) Write(_ context.Context, changes []tideline.Change) error {
	time.Sleep(20 * time.Millisecond)
	if id := changes[0].ID; id == s.refuses.Load() {
		return &tideline.SinkError{Class: tideline.BadChange, ChangeID: id, Hint: "refused"}
	}
	s.writes.Add(1)
	s.changes.Add(int64(len(changes)))
	return nil
}

// nthRecord is a transaction of its own, which changes one key.
func nthRecord(n, key int, values tideline.Values) *stream.Record {
	at := start.Add(time.Duration(n+1) * time.Microsecond)
	column := tideline.Column{Name: "k", Type: tideline.TypeFloat64}
	change := tideline.Change{
		ID: strconv.Itoa(n), Table: "t", Op: tideline.Insert, CommitTime: at, New: values,
		Key:         tideline.Key{{Column: column, Value: []byte(strconv.Itoa(key))}},
		Transaction: tideline.Transaction{ID: strconv.Itoa(n)},
	}
	row := rowcodec.RowOf(change.Table, change.Key.String())
	return &stream.Record{
		Time:        at,
		Transaction: change.Transaction,
		Changes:     []rowcodec.Change{{Change: change, Row: row}},
	}
}

func send(t *testing.T, feed lane.Feed, record *stream.Record) {
	var mark checkpoint.Mark
	mark.Position.Close(record.Time)
	assert.NoError(t, feed.Reserve(t.Context(), record.Changes[0].Size()))
	assert.NoError(t, feed.Add(record))
	feed.Send(mark)
}

// unrecorded returns partitions whose ledgers are never committed.
func unrecorded(t *testing.T, p *metadata.Pipeline, n int) []checkpoint.Partition {
	committer := checkpoint.NewCommitter(checkpoint.Config{
		Pipeline: p, Board: gate.NewBoard(t.Context(), nil), Permit: func(_, _ time.Time) {},
	})
	committer.Close()
	var shard metadata.LeasedShard
	for i := range n {
		row := metadata.PartitionStatus{ID: fmt.Sprint("p", i), Watermark: start}
		shard.Partitions = append(shard.Partitions, metadata.Partition{PartitionStatus: row})
	}
	_, partitions := committer.OpenShard(shard, start, checkpoint.Owner{})
	return partitions
}

func TestABacklogOfTransactionsOnThousandsOfPartitionsGoesInFullWrites(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const partitions, each = 4000, 10
		values := tideline.Values(`{"v":"` + strings.Repeat("x", 8<<10) + `"}`)
		store, p := beginPipeline(t, tideline.SequencingTransaction)
		out := new(slowSink)
		w := newWorker(t.Context(), t, store, p, 0, out)
		merged := lane.NewTransaction(w.config, time.Time{}, func() metadata.Notes { return metadata.Notes{} })
		defer merged.Close()
		var feeds []lane.Feed
		for _, partition := range unrecorded(t, p, partitions) {
			feeds = append(feeds, merged.Open(partition.Ledger))
		}
		merged.Start()

		var readers sync.WaitGroup
		for i, feed := range feeds {
			readers.Go(func() {
				for n := range each {
					send(t, feed, nthRecord(n*partitions+i, i, values))
				}
				var end checkpoint.Mark
				end.Position.Close(start.Add(time.Second))
				feed.Send(end)
			})
		}
		readers.Wait()

		require.Eventually(t, func() bool { return out.changes.Load() == partitions*each }, time.Hour, time.Second)
		require.Greater(t, out.changes.Load()/out.writes.Load(), int64(300), "changes in a write, of 500 that fit")
	})
}

func TestAHotKeysLongQueueKeepsNoOtherKeyWaitingAsItDrains(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const hot, queued, later = 0, 30_000, 1000
		store, p := beginPipeline(t, tideline.SequencingExpress)
		out := new(slowSink)
		out.refuses.Store("0")
		w := newWorker(t.Context(), t, store, p, 0, out)
		for n := range queued {
			send(t, w.feed, nthRecord(n, hot, tideline.Values("{}")))
		}
		require.NoError(t, w.feed.Flush(t.Context()))
		out.refuses.Store("")
		ctx, stop := context.WithCancel(t.Context())
		var drainer sync.WaitGroup
		defer drainer.Wait()
		defer stop()
		drainer.Go(func() { _ = w.queues.Drain(ctx, ctx) }) // it ends with the test
		require.Eventually(t, func() bool { return out.changes.Load() > 1 }, time.Minute, time.Millisecond)

		// These are twice the partition's buffer, so whatever comes after them waits for them.
		began := time.Now()
		large := tideline.Values(`{"v":"` + strings.Repeat("x", 8<<10) + `"}`)
		for n := range later {
			send(t, w.feed, nthRecord(queued+n, hot, large))
		}

		require.Less(t, time.Since(began), 500*time.Millisecond)
	})
}
