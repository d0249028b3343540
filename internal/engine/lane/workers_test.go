package lane_test

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/engine/read/checkpoint"
	"github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// A tableSink refuses a whole table until it is mended.
type tableSink struct {
	mended   atomic.Bool
	accepted atomic.Int64
}

func (s *tableSink) Write(_ context.Context, changes []tideline.Change) error {
	if !s.mended.Load() {
		return &tideline.SinkError{Class: tideline.NeedsOperator, Table: changes[0].Table, Hint: "the table is missing"}
	}
	s.accepted.Add(int64(len(changes)))
	return nil
}

// handOver returns once a change of the key is in the sink or in a queue.
func (w *worker) handOver(id, key string) {
	change := tideline.Change{
		ID: id, Table: "t", Op: tideline.Delete, CommitTime: start,
		Key: tideline.Key{{Column: tideline.Column{Name: "k", Type: tideline.TypeFloat64}, Value: []byte(key)}},
	}
	row := rowcodec.RowOf(change.Table, change.Key.String())
	require.NoError(w.t, w.feed.Add(&stream.Record{Changes: []rowcodec.Change{{Change: change, Row: row}}}))
	w.feed.Send(checkpoint.Mark{})
	require.NoError(w.t, w.feed.Flush(w.t.Context()))
}

func TestAChangeFollowsItsKeyIntoAQueueThatAnotherWorkerBegan(t *testing.T) {
	store, p := beginPipeline(t, tideline.SequencingExpress)
	// Neither looks for the other's queues, as in the moment between two looks.
	ended, end := context.WithCancel(t.Context())
	end()
	out := new(tableSink)
	first, second := newWorker(ended, t, store, p, 0, out), newWorker(ended, t, store, p, 1, out)

	first.handOver("begins the table's queue", "1")
	second.handOver("is appended to it", "2")

	out.mended.Store(true)
	second.queues.Writer.ReleaseTable("t")
	second.handOver("must follow", "2")

	require.Zero(t, out.accepted.Load(), "a change passed its key's earlier one")
	queue, err := store.Key(t.Context(), "p", p.TableHash("t"))
	require.NoError(t, err)
	require.EqualValues(t, 3, queue.Depth())
}
