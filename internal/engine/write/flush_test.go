package write

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/metric/noop"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
	"github.com/tideline-cdc/tideline/internal/telemetry"
)

type flushedSink struct {
	flushes atomic.Int32
	isDown  atomic.Bool
}

func (*flushedSink) Write(context.Context, []tideline.Change) error { return nil }

func (s *flushedSink) Flush(context.Context) error {
	if s.isDown.Load() {
		return errors.New("down")
	}
	s.flushes.Add(1)
	return nil
}

// withFlushes runs a test on a fake clock, with a writer and its sink.
func withFlushes(t *testing.T, interval time.Duration, test func(*testing.T, *Writer, *flushedSink)) {
	synctest.Test(t, func(t *testing.T) {
		metrics, err := telemetry.New(noop.NewMeterProvider())
		require.NoError(t, err)
		target := new(flushedSink)
		config := Config{
			Open:    func(context.Context) (tideline.Sink, error) { return target, nil },
			Metrics: metrics.Pipeline("p"),
			Logger:  slog.New(slog.DiscardHandler),
		}
		config.Settings.Sink.Timeout = tideline.Duration(time.Second)
		config.Settings.Sink.FlushInterval = tideline.Duration(interval)
		w := New(config)
		defer w.Close()
		test(t, w, target)
	})
}

// timeToStore keeps taking receipts, as busy lanes do, if it is given a pause between them.
func timeToStore(w *Writer, receipt *Receipt, pause time.Duration) time.Duration {
	began := time.Now()
	for ; pause > 0 && !receipt.IsStored(); synctest.Wait() {
		w.Receipt()
		time.Sleep(pause)
	}
	<-receipt.Stored()
	return time.Since(began)
}

func TestAFlushComesEachIntervalOrSoonerIfSomethingWaits(t *testing.T) {
	for name, c := range map[string]struct {
		ask         func(*Receipt)
		pause, want time.Duration
	}{
		"nothing waits":     {func(*Receipt) {}, 0, time.Minute},
		"hurried when idle": {(*Receipt).Hurry, 0, lull},
		"hurried when busy": {(*Receipt).Hurry, lull / 2, 10 * time.Second},
		"forced when busy":  {(*Receipt).Force, lull / 2, lull / 2},
	} {
		withFlushes(t, time.Minute, func(t *testing.T, w *Writer, target *flushedSink) {
			receipt := w.Receipt()
			c.ask(receipt)
			require.InDelta(t, c.want, timeToStore(w, receipt, c.pause), float64(lull/2), name)
			require.EqualValues(t, 1, target.flushes.Load(), name)
		})
	}
}

func TestAFailingFlushShowsAndStoresNothingUntilItSucceeds(t *testing.T) {
	withFlushes(t, time.Second, func(t *testing.T, w *Writer, target *flushedSink) {
		target.isDown.Store(true)
		receipt := w.Receipt()
		time.Sleep(time.Minute)
		require.False(t, receipt.IsStored())
		require.Contains(t, w.Trouble().Hint, "cannot store")
		target.isDown.Store(false)
		<-receipt.Stored()
		require.Empty(t, w.Trouble().Hint)
	})
}

func TestWithNoIntervalEachWriteIsFlushed(t *testing.T) {
	withFlushes(t, 0, func(t *testing.T, w *Writer, target *flushedSink) {
		require.NoError(t, w.Write(t.Context(), &Run{Changes: []*rowcodec.Change{{}}}))
		require.EqualValues(t, 1, target.flushes.Load())
	})
}
