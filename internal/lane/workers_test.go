package lane_test

import (
	"context"
	"log/slog"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/metric/noop"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/changestream"
	"github.com/tideline-cdc/tideline/internal/checkpoint"
	"github.com/tideline-cdc/tideline/internal/keyqueue"
	"github.com/tideline-cdc/tideline/internal/lane"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/rowcodec"
	"github.com/tideline-cdc/tideline/internal/telemetry"
	"github.com/tideline-cdc/tideline/internal/writer"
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

// An expressWorker is one worker's part in a pipeline. It never looks for other
// workers' queues by itself, as in the moment between two looks.
type expressWorker struct {
	t      *testing.T
	writer *writer.Writer
	feed   lane.Feed
}

func newExpressWorker(t *testing.T, store *metadata.Store, p *metadata.Pipeline, out tideline.Sink) *expressWorker {
	metrics, err := telemetry.New(noop.NewMeterProvider())
	require.NoError(t, err)
	w := writer.New(writer.Config{
		Settings: p.Settings, Metrics: metrics.Pipeline("p"), Logger: slog.New(slog.DiscardHandler),
		Open: func(context.Context) (tideline.Sink, error) { return out, nil },
	})
	ended, end := context.WithCancel(t.Context())
	end()
	queues := keyqueue.New(ended, keyqueue.Config{
		Pipeline: p, Store: store, Writer: w,
		Drain: func(context.Context, []protocol.Key) error { return nil },
	})
	express := lane.NewExpress(lane.NewBuffer(queues.Census), queues, writer.FromStream, func(err error) { t.Error(err) })
	t.Cleanup(func() {
		express.Close()
		require.NoError(t, w.Close())
	})
	return &expressWorker{t: t, writer: w, feed: express.Open(nil)}
}

// handOver returns once a change of the key is in the sink or in a queue.
func (w *expressWorker) handOver(id, key string) {
	change := tideline.Change{
		ID: id, Table: "t", Op: tideline.Delete, CommitTime: start,
		Key: tideline.Key{{Column: tideline.Column{Name: "k", Type: tideline.TypeFloat64}, Value: []byte(key)}},
	}
	row := rowcodec.RowOf(change.Table, change.Key.String())
	require.NoError(w.t, w.feed.Add(&changestream.Record{Changes: []rowcodec.Change{{Change: change, Row: row}}}))
	w.feed.Send(checkpoint.Mark{})
	require.NoError(w.t, w.feed.Flush(w.t.Context()))
}

func TestAChangeFollowsItsKeyIntoAQueueThatAnotherWorkerBegan(t *testing.T) {
	store := openStore(t)
	settings := tideline.Pipeline{
		Sequencing: tideline.SequencingExpress,
		Sink:       tideline.SinkConfig{Timeout: tideline.Duration(time.Minute)},
		Limits:     tideline.Limits{KeysInFlight: 4, HeldKeys: 100, QueuedBytes: 1 << 30},
	}
	p, err := store.Begin(t.Context(), "p", "owner", metadata.Definition{Settings: settings}, metadata.Origin{Start: start})
	require.NoError(t, err)
	out := new(tableSink)
	first, second := newExpressWorker(t, store, p, out), newExpressWorker(t, store, p, out)
	first.handOver("begins the table's queue", "1")
	second.handOver("is appended to it", "2")

	out.mended.Store(true)
	second.writer.ReleaseTable("t")
	second.handOver("must follow", "2")

	require.Zero(t, out.accepted.Load(), "a change passed its key's earlier one")
	queue, err := store.Key(t.Context(), "p", p.TableHash("t"))
	require.NoError(t, err)
	require.EqualValues(t, 3, queue.Depth())
}
