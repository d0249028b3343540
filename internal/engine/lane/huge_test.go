package lane_test

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/engine/lane"
	"github.com/tideline-cdc/tideline/internal/engine/read/checkpoint"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// The changes of these tests share their memory, so a huge transaction costs little.

func onlyFeed(t *testing.T, out tideline.Sink) lane.Feed {
	store, p := beginPipeline(t, tideline.SequencingTransaction)
	w := newWorker(t.Context(), t, store, p, 0, out)
	merged := lane.NewTransaction(w.config, time.Time{}, func() metadata.Notes { return metadata.Notes{} })
	t.Cleanup(merged.Close)
	feed := merged.Open(unrecorded(t, p, 1)[0].Ledger)
	merged.Start()
	return feed
}

func TestATransactionOfSmallRowsIsRefusedBeforeItTakesMoreThanTheLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		feed := onlyFeed(t, new(slowSink))
		record := nthRecord(0, 0, tideline.Values(`{"v":1}`))
		// A change is in its record, its transaction and its write, and then in the sink's request.
		leastEach := 3*int(unsafe.Sizeof(tideline.Change{})) + len(record.Changes[0].AppendJSON(nil))
		record.Changes = slices.Repeat(record.Changes, 1000)

		var err error
		for held := 0; err == nil; held += len(record.Changes) * leastEach {
			require.Less(t, held, lane.LargestTransaction)
			require.NoError(t, feed.Add(record))
			err = feed.Reserve(t.Context(), 1)
		}
		require.ErrorAs(t, err, new(*lane.Refusal))
	})
}

// A gatedSink takes a write for each value that it is sent.
type gatedSink chan struct{}

func (s gatedSink) Write(ctx context.Context, _ []tideline.Change) error {
	select {
	case <-s:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func TestAHugeTransactionIsNotReadWhileAnotherIsWritten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const transactions, records = 3, 300
		out := make(gatedSink)
		feed := onlyFeed(t, out)
		mebibyte := make(tideline.Values, 1<<20)
		var read atomic.Int64
		go func() {
			for n := range transactions * records {
				record := nthRecord(n/records, n, mebibyte)
				var mark checkpoint.Mark
				mark.Position.Time = record.Time
				if feed.Reserve(t.Context(), 1) != nil || feed.Add(record) != nil {
					return
				}
				feed.Send(mark)
				read.Add(1)
			}
		}()

		for n := 1; n < transactions; n++ {
			synctest.Wait()
			require.EqualValues(t, n*records+1, read.Load(), "only the record that shows it to be whole")
			out <- struct{}{}
		}
		synctest.Wait()
		require.EqualValues(t, transactions*records, read.Load())
	})
}
