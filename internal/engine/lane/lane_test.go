package lane_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/metric/noop"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/engine/lane"
	"github.com/tideline-cdc/tideline/internal/engine/queue"
	"github.com/tideline-cdc/tideline/internal/engine/read/checkpoint"
	"github.com/tideline-cdc/tideline/internal/engine/write"
	"github.com/tideline-cdc/tideline/internal/order/gate"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/store/memory"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
	"github.com/tideline-cdc/tideline/internal/telemetry"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// start is where synctest's clock begins.
var start = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)

// A moodySink fails, panics and dawdles at random, and checks on each write
// that it continues every key exactly where that key stands.
type moodySink struct {
	t *testing.T

	mu       sync.Mutex
	random   *rand.Rand
	refusals map[string]int // by change ID, how many more times
	last     map[string]int
	writing  map[string]bool
}

func (s *moodySink) Write(_ context.Context, changes []tideline.Change) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	next := make(map[string]int)
	for _, c := range changes {
		key := c.Key.String()
		if next[key] == 0 {
			assert.False(s.t, s.writing[key], "key %s has two writes in flight", key)
			s.writing[key], next[key] = true, s.last[key]
			defer delete(s.writing, key)
		}
		next[key]++
		assert.Equal(s.t, key+strconv.Itoa(next[key]), c.ID, "out of order, repeated or lost")
	}
	mood, delay := s.random.IntN(40), time.Duration(s.random.IntN(3000))*time.Microsecond
	s.mu.Unlock()
	time.Sleep(delay)
	s.mu.Lock()
	switch mood {
	case 0:
		panic("a row's value")
	case 1, 2:
		return errors.New("throttled")
	}
	for _, c := range changes {
		if s.refusals[c.ID] > 0 {
			s.refusals[c.ID]--
			return sink.BadChange(nil, "refused")
		}
	}
	for key, n := range next {
		s.last[key] = n
	}
	return nil
}

type segment struct {
	changes []rowcodec.Change
	mark    checkpoint.Mark
}

// segments makes changes of a few keys, one of them hot, a microsecond apart.
func (s *moodySink) segments(n int) (segments []*segment, totals map[string]int) {
	totals = make(map[string]int)
	var mark checkpoint.Mark
	for range n {
		segment := new(segment)
		for range s.random.IntN(30) {
			key := tideline.Key{
				{
					Column: tideline.Column{Name: "k", Type: tideline.TypeFloat64},
					Value:  []byte(strconv.Itoa(max(0, s.random.IntN(40)-20))),
				},
			}
			totals[key.String()]++
			mark.Changes++
			at := start.Add(time.Duration(mark.Changes) * time.Microsecond)
			c := tideline.Change{
				ID:         key.String() + strconv.Itoa(totals[key.String()]),
				Table:      "t",
				Op:         tideline.Delete,
				Key:        key,
				CommitTime: at,
			}
			if s.random.IntN(200) == 0 {
				s.refusals[c.ID] = 15
			}
			mark.Position.Close(at)
			segment.changes = append(segment.changes,
				rowcodec.Change{Change: c, Row: rowcodec.RowOf("t", key.String())})
		}
		segment.mark = mark
		segments = append(segments, segment)
	}
	return segments, totals
}

// keyWorkflows stands in for Temporal: one loop at a time for each key.
type keyWorkflows struct {
	t      *testing.T
	queues *queue.Queues
	locks  sync.Map
}

func (w *keyWorkflows) admit(_ context.Context, _ string, keys []protocol.Key) error {
	for _, key := range keys {
		lock, _ := w.locks.LoadOrStore(key.Hash, make(chan struct{}, 1))
		go func() {
			lock.(chan struct{}) <- struct{}{}
			defer func() { <-lock.(chan struct{}) }()
			for w.t.Context().Err() == nil {
				result, _ := w.queues.Release(w.t.Context(), protocol.ApplyInput{Key: key}) // a workflow tries again
				assert.NotContains(w.t, result.Detail, "a row's value")
				if result.Outcome == protocol.Finished {
					return
				}
				_ = wait.Sleep(w.t.Context(), time.Duration(result.Pause))
			}
		}()
	}
	return nil
}

// beginPipeline returns a running pipeline, on a store in memory.
func beginPipeline(t *testing.T, sequencing tideline.Sequencing) (*metadata.Store, *metadata.Pipeline) {
	db, err := memory.New(metadata.DDL())
	require.NoError(t, err)
	store := metadata.New(db)
	settings := tideline.Pipeline{
		Sequencing: sequencing, FailoverTimeout: tideline.Duration(5 * time.Second),
		Sink:   tideline.SinkConfig{Timeout: tideline.Duration(time.Minute)},
		Limits: tideline.Limits{KeysInFlight: 4, HeldKeys: 100, QueuedBytes: 1 << 30},
	}
	p, err := store.Begin(t.Context(), "p",
		"owner", metadata.Definition{Settings: settings}, metadata.Origin{Start: start})
	require.NoError(t, err)
	return store, p
}

// A worker is one worker's lane, with one shard that reads the root partition.
type worker struct {
	t      *testing.T
	queues *queue.Queues
	ledger *checkpoint.Ledger
	feed   lane.Feed
	config lane.Config
}

// newWorker looks for other workers' queues only until ctx ends.
func newWorker(
	ctx context.Context, t *testing.T, store *metadata.Store, p *metadata.Pipeline, shard int64, out tideline.Sink,
) *worker {
	metrics, err := telemetry.New(noop.NewMeterProvider())
	require.NoError(t, err)
	writer := write.New(write.Config{
		Settings: p.Settings,
		Serial:   p.IsTransactional(),
		Metrics:  metrics.Pipeline("p"),
		Logger:   slog.New(slog.DiscardHandler),
		Open:     func(context.Context) (tideline.Sink, error) { return out, nil },
	})
	notes, workflows := func() metadata.Notes { return metadata.Notes{} }, &keyWorkflows{t: t}
	workflows.queues = queue.New(ctx, queue.Config{
		Pipeline: p, Store: store, Writer: writer, Admit: workflows.admit, WakeDetector: func() {}, Notes: notes,
	})
	queues := workflows.queues
	queues.AddParent("shard")
	way := lane.NewWay(queues, notes)
	committer := checkpoint.NewCommitter(checkpoint.Config{
		Store:      store,
		Pipeline:   p,
		Board:      gate.NewBoard(t.Context(), nil),
		Appended:   queues.Appended,
		ByDetector: way.ByDetector,
		Permit:     writer.Permit,
	})
	leased, err := store.LeaseShard(t.Context(), p, shard, "worker")
	require.NoError(t, err)
	root, err := store.Partition(t.Context(), p.Pipeline, metadata.RootID)
	require.NoError(t, err)
	leased.Partitions = []metadata.Partition{root}
	fail := func(err error) { t.Error(err) }
	record, partitions := committer.OpenShard(leased, time.Now(), checkpoint.Owner{Lost: fail})
	config := lane.Config{
		Queues: queues,
		Buffer: lane.NewBuffer(queues.Index),
		Leased: t.Context(),
		Append: record.Append,
		Fail:   fail,
	}
	keyed := lane.NewKeyed(config, way, write.FromStream)
	t.Cleanup(func() {
		keyed.Close()
		committer.Close()
		require.NoError(t, writer.Close())
	})
	return &worker{
		t:      t,
		queues: queues,
		ledger: partitions[0].Ledger,
		feed:   keyed.Open(partitions[0].Ledger),
		config: config,
	}
}

func TestEveryWayDeliversEachChangeOnceAndInOrderThroughAMoodySink(t *testing.T) {
	for seed := range uint64(30) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { deliverThroughMoods(t, seed) })
		})
	}
}

func deliverThroughMoods(t *testing.T, seed uint64) {
	moody := &moodySink{
		t:        t,
		random:   rand.New(rand.NewPCG(seed, 0)),
		refusals: map[string]int{},
		last:     map[string]int{},
		writing:  map[string]bool{},
	}
	segments, totals := moody.segments(80)
	settings := []tideline.Sequencing{tideline.SequencingWorkflow, tideline.SequencingExpress, tideline.SequencingAuto}
	store, p := beginPipeline(t, settings[seed%3])
	w := newWorker(t.Context(), t, store, p, 0, moody)
	feed, ledger := w.feed, w.ledger
	go func() {
		for t.Context().Err() == nil {
			_ = w.queues.Drain(t.Context(), t.Context()) // a workflow runs it again
		}
	}()
	for _, segment := range segments {
		// Together these are many times the buffer, so one that is never freed stops the test.
		require.NoError(t, feed.Reserve(t.Context(), 400<<10))
		require.NoError(t, feed.Add(&stream.Record{Changes: segment.changes}))
		feed.Send(segment.mark)
		time.Sleep(time.Millisecond)
	}
	require.NoError(t, feed.End(t.Context()))
	require.Eventually(t, func() bool {
		keys, err := store.Keys(t.Context(), p.Pipeline)
		return err == nil && len(keys) == 0
	}, time.Hour, 50*time.Millisecond)

	moody.mu.Lock()
	defer moody.mu.Unlock()
	require.Equal(t, totals, moody.last)
	require.Equal(t, segments[len(segments)-1].mark, ledger.Mark())
}
