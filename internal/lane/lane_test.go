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
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/metric/noop"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/changestream"
	"github.com/tideline-cdc/tideline/internal/checkpoint"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/gate"
	"github.com/tideline-cdc/tideline/internal/keyqueue"
	"github.com/tideline-cdc/tideline/internal/lane"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/rowcodec"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/telemetry"
	"github.com/tideline-cdc/tideline/internal/writer"
)

var start = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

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
			key := tideline.Key{{Column: tideline.Column{Name: "k", Type: tideline.TypeFloat64}, Value: []byte(strconv.Itoa(max(0, s.random.IntN(40)-20)))}}
			totals[key.String()]++
			mark.Changes++
			at := start.Add(time.Duration(mark.Changes) * time.Microsecond)
			c := tideline.Change{ID: key.String() + strconv.Itoa(totals[key.String()]), Table: "t", Op: tideline.Delete, Key: key, CommitTime: at}
			if s.random.IntN(200) == 0 {
				s.refusals[c.ID] = 15
			}
			mark.Position.Close(at)
			segment.changes = append(segment.changes, rowcodec.Change{Change: c, Row: rowcodec.RowOf("t", key.String())})
		}
		segment.mark = mark
		segments = append(segments, segment)
	}
	return segments, totals
}

// keyWorkflows stands in for Temporal: one loop at a time for each key.
type keyWorkflows struct {
	t      *testing.T
	queues *keyqueue.Queues
	locks  sync.Map
}

func (w *keyWorkflows) admit(_ context.Context, keys []protocol.Key) error {
	for _, key := range keys {
		lock, _ := w.locks.LoadOrStore(key.Hash, new(sync.Mutex))
		go func() {
			lock.(*sync.Mutex).Lock()
			defer lock.(*sync.Mutex).Unlock()
			for w.t.Context().Err() == nil {
				result, _ := w.queues.Release(w.t.Context(), protocol.ApplyInput{Key: key}) // a workflow tries again
				if assert.NotContains(w.t, result.Detail, "a row's value"); result.Outcome == protocol.Finished {
					return
				}
			}
		}()
	}
	return nil
}

// openStore returns a store on an emulator of its own.
func openStore(t *testing.T) *metadata.Store {
	emulator, err := devstack.StartSpanner(t.Context(), devstack.SpannerOptions{})
	require.NoError(t, err)
	t.Cleanup(emulator.Stop)
	require.NoError(t, devstack.Setenv(emulator.Env()))
	store, err := metadata.OpenOrCreate(t.Context(), emulator.Instance+"/databases/metadata")
	require.NoError(t, err)
	t.Cleanup(store.Close)
	return store
}

func TestBothLanesDeliverEachChangeOnceAndInOrderThroughAMoodySink(t *testing.T) {
	store := openStore(t)
	for seed := range uint64(4) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { deliverThroughMoods(t, store, seed) })
	}
}

func deliverThroughMoods(t *testing.T, store *metadata.Store, seed uint64) {
	moody := &moodySink{t: t, random: rand.New(rand.NewPCG(seed, 0)), refusals: map[string]int{}, last: map[string]int{}, writing: map[string]bool{}}
	segments, totals := moody.segments(80)
	settings := tideline.Pipeline{
		Sequencing: tideline.SequencingExpress, Sink: tideline.SinkConfig{Timeout: tideline.Duration(time.Minute)},
		Limits: tideline.Limits{KeysInFlight: 4, HeldKeys: 100, QueuedBytes: 1 << 30},
	}
	if seed%3 == 0 {
		settings.Sequencing = tideline.SequencingWorkflow
	}
	p, err := store.Begin(t.Context(), t.Name(), "owner", metadata.Definition{Settings: settings}, metadata.Origin{Start: start})
	require.NoError(t, err)
	row, lease, err := store.Lease(t.Context(), p, metadata.RootID)
	require.NoError(t, err)
	metrics, err := telemetry.New(noop.NewMeterProvider())
	require.NoError(t, err)
	w := writer.New(writer.Config{
		Settings: settings, Metrics: metrics.Pipeline("p"), Logger: slog.New(slog.DiscardHandler),
		Open: func(context.Context) (tideline.Sink, error) { return moody, nil },
	})
	defer w.Close()
	workflows, fail := &keyWorkflows{t: t}, func(err error) { t.Error(err) }
	queues := keyqueue.New(t.Context(), keyqueue.Config{Pipeline: p, Store: store, Writer: w, Drain: workflows.admit})
	workflows.queues = queues
	committer := checkpoint.NewCommitter(store, p, gate.NewBoard(t.Context(), nil), func() {})
	defer committer.Close()
	ledger, buffer := committer.Open(row, lease, fail), lane.NewBuffer(queues.Census)

	var way lane.Lane = lane.NewExpress(buffer, queues, writer.FromStream, fail)
	if !p.IsSharded() {
		way = lane.NewWorkflow(buffer, queues, workflows.admit, fail)
	}
	defer way.Close()
	feed := way.Open(ledger)
	for _, segment := range segments {
		// Together these are many times the buffer, so one that is never freed stops the test.
		require.NoError(t, feed.Reserve(t.Context(), 400<<10))
		require.NoError(t, feed.Add(&changestream.Record{Changes: segment.changes}))
		feed.Send(segment.mark)
		time.Sleep(time.Millisecond)
	}
	require.NoError(t, feed.End(t.Context()))
	require.Eventually(t, func() bool { return superviseOnce(t, workflows, p) == 0 }, time.Minute, 50*time.Millisecond)

	moody.mu.Lock()
	defer moody.mu.Unlock()
	require.Equal(t, totals, moody.last)
	require.Equal(t, segments[len(segments)-1].mark, ledger.Mark())
}

// superviseOnce gives every queue a workflow, and returns how many there are.
func superviseOnce(t *testing.T, w *keyWorkflows, p *metadata.Pipeline) int {
	keys, err := w.queues.Store.Keys(t.Context(), p.Pipeline)
	assert.NoError(t, err)
	for _, key := range keys {
		if lock, _ := w.locks.LoadOrStore(key.Hash, new(sync.Mutex)); lock.(*sync.Mutex).TryLock() {
			lock.(*sync.Mutex).Unlock()
			assert.NoError(t, w.admit(t.Context(), []protocol.Key{{Table: key.Table, Hash: key.Hash}}))
		}
	}
	return len(keys)
}
