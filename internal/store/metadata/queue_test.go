package metadata_test

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

func item(second int) metadata.Item { return itemOfSize(second, 0) }

func keyOf(name string) tideline.Key {
	return tideline.Key{{Column: tideline.Column{Name: "id"}, Value: fmt.Appendf(nil, "%q", name)}}
}

func itemOfSize(second, size int) metadata.Item {
	filler := strings.Repeat("0123456", size/7) // no divisor of a piece, so their order shows
	return metadata.ItemOf(&tideline.Change{
		ID:         fmt.Sprint("change", 100-second),
		Table:      "T",
		Key:        keyOf("k"),
		CommitTime: at(second),
		New:        fmt.Appendf(nil, `{"v":%q}`, filler),
	})
}

func (f *fixture) hash(key string) string {
	return f.p.KeyHash(rowcodec.RowOf("T", keyOf(key).String()))
}

func (f *fixture) entry(key string, items ...metadata.Item) []metadata.Entry {
	return []metadata.Entry{{Hash: f.hash(key), Table: "T", KeyJSON: keyOf(key).String(), Items: items}}
}

// enqueue moves the root partition to at(60), and reports whether the queue is new.
func (f *fixture) enqueue(key string, items ...metadata.Item) bool {
	f.t.Helper()
	return len(f.append(f.entry(key, items...)).Begun) > 0
}

func (f *fixture) append(entries []metadata.Entry) metadata.Touched {
	f.t.Helper()
	root := f.lease("", at(60))
	receipt := f.commitShard(&metadata.ShardCheckpoint{ShardLease: f.shard, Append: entries}, root)
	require.NoError(f.t, receipt.Err)
	return receipt.Touched
}

func (f *fixture) key(key string) metadata.Key {
	f.t.Helper()
	stored, err := store.Key(f.ctx, f.name, f.hash(key))
	require.NoError(f.t, err)
	return stored
}

func (f *fixture) peek(key metadata.Key) []metadata.Item {
	f.t.Helper()
	items, err := store.Peek(f.ctx, f.name, 1<<30, metadata.Peek{Key: key.KeyStatus, N: 1000})
	require.NoError(f.t, err)
	return items[key.Hash]
}

func (f *fixture) record(settlement metadata.Settlement) (drained bool) {
	f.t.Helper()
	settled, err := store.Settle(f.ctx, f.p, settlement)
	require.NoError(f.t, err)
	return len(settled.Emptied) > 0
}

func (f *fixture) settle(key metadata.Key, items ...metadata.Item) (drained bool) {
	return f.record(metadata.Settlement{Key: key.KeyStatus, Done: items})
}

func burial(key metadata.Key, item metadata.Item) metadata.Settlement {
	return metadata.Settlement{
		Key:     key.KeyStatus,
		Done:    []metadata.Item{item},
		Letters: []metadata.Letter{{Item: item, Reason: metadata.Skipped, Cause: "cause\xff"}},
	}
}

func (f *fixture) bury(key string, item metadata.Item) { f.record(burial(f.key(key), item)) }

func (f *fixture) deadLetters() []metadata.DeadLetter {
	f.t.Helper()
	letters, err := store.DeadLetters(f.ctx, f.name)
	require.NoError(f.t, err)
	return letters
}

func TestAQueueKeepsItsOrderAndHoldsTheWatermark(t *testing.T) {
	f := begin(t, never)
	require.True(t, f.enqueue("k", item(1), item(2)))
	seen := f.key("k")
	require.False(t, f.enqueue("k", item(3)))
	require.Equal(t, at(60), f.survey().Position())
	require.Equal(t, at(1), f.survey().Watermark())
	require.Equal(t, []metadata.Item{item(1), item(2), item(3)}, f.peek(seen))

	require.False(t, f.settle(seen, item(1), item(2)), "a change came after the key was read")
	require.Equal(t, at(3), f.survey().Watermark())
	require.EqualValues(t, len(item(3).Data), f.key("k").QueuedBytes)

	require.True(t, f.settle(f.key("k"), item(3)))
	require.Empty(t, f.survey().Keys)
	require.Equal(t, at(60), f.survey().Watermark())
}

func TestAWorkerThatWakesLateTouchesNeitherALaterHeadNorANewQueue(t *testing.T) {
	f := begin(t, never)
	f.enqueue("k", item(1), item(2))
	stale := f.key("k")
	wakeLate := func(want metadata.Item) {
		require.Empty(t, f.peek(stale))
		require.False(t, f.settle(stale, item(1)))
		f.record(metadata.Settlement{Key: stale.KeyStatus, Failure: metadata.Failure{Held: true}})
		f.record(burial(stale, item(1)))

		require.Equal(t, []metadata.Item{want}, f.peek(f.key("k")))
		require.False(t, f.key("k").Held)
		require.Empty(t, f.deadLetters())
	}
	f.settle(stale, item(1))
	wakeLate(item(2))
	f.settle(f.key("k"), item(2))
	f.enqueue("k", item(3))
	wakeLate(item(3))
}

func TestAFailureBelongsToTheHeadAndGoesWithIt(t *testing.T) {
	f := begin(t, never)
	f.enqueue("k", item(1))
	failure := metadata.Failure{Held: true, Count: 3, Problem: metadata.Problem{Error: "x" + strings.Repeat("é", 9000)}}
	f.record(metadata.Settlement{Key: f.key("k").KeyStatus, Failure: failure})
	f.enqueue("k", item(2))

	require.True(t, f.key("k").Held)
	require.EqualValues(t, 2*len(item(1).Data), f.key("k").QueuedBytes)
	require.Less(t, len(f.key("k").Error), 5000)

	f.settle(f.key("k"), item(1))
	require.False(t, f.key("k").Held)
	require.Zero(t, f.key("k").Failures)
}

func TestAChangeLargerThanACellSurvivesQueueAndDeadLetters(t *testing.T) {
	f, large := begin(t, never), itemOfSize(1, 11<<20)
	f.enqueue("k", large, item(2))

	peeked, err := store.Peek(f.ctx, f.name, 1000, metadata.Peek{Key: f.key("k").KeyStatus, N: 100})
	require.NoError(t, err)
	items := peeked[f.hash("k")]
	require.Equal(t, 1, len(items), "the bound ends the batch, but never cuts a change")
	require.True(t, bytes.Equal(large.Data, items[0].Data))

	f.bury("k", large)
	require.Equal(t, []metadata.Item{item(2)}, f.peek(f.key("k")))
	letters := f.deadLetters()
	require.Len(t, letters, 1)
	_, buried, err := store.DeadLetter(f.ctx, f.name, letters[0].ID)
	require.NoError(t, err)
	require.True(t, bytes.Equal(large.Data, buried.Data))
}

func TestDeadLettersAreCountedOnceAndRedrivenToTheTail(t *testing.T) {
	f := begin(t, never)
	f.enqueue("k", item(1), item(1), item(2), item(3))
	for _, second := range []int{1, 1, 2} {
		f.bury("k", item(second))
	}
	letters := f.deadLetters()
	require.Len(t, letters, 2)
	require.Equal(t, at(1), letters[0].CommitTime)
	require.EqualValues(t, 2, f.survey().Pipeline.DeadLetters)
	require.NoError(t, store.Publish(f.ctx, f.p.Term, f.survey().Watermark()))

	require.NoError(t, store.Redrive(f.ctx, f.p, letters[0].ID, true))
	require.ErrorIs(t, store.Redrive(f.ctx, f.p, letters[0].ID, true), metadata.ErrNotFound)
	require.NoError(t, store.Purge(f.ctx, f.name, letters[1].ID))

	repair := item(1)
	repair.Repair = true
	require.Equal(t, []metadata.Item{item(3), repair}, f.peek(f.key("k")))
	require.Empty(t, f.deadLetters())
	require.Zero(t, f.survey().Pipeline.DeadLetters)
	f.settle(f.key("k"), item(3))
	require.Equal(t, at(3), f.survey().Watermark(), "a redriven change does not take the watermark back")
}

func TestARepairStampedWithTheWatermarkHoldsItForTheChangesBehind(t *testing.T) {
	f, repair := begin(t, never), item(0)
	repair.Repair, repair.CommitTime = true, f.survey().Watermark()
	require.NoError(t, store.EnqueueRepairs(f.ctx, f.name, f.entry("k", repair)))
	f.enqueue("k", item(5))
	require.Equal(t, at(0), f.survey().Watermark())

	f.settle(f.key("k"), repair)
	require.Equal(t, at(5), f.survey().Watermark())
}

func TestTheWatermarkWaitsForAnEarlierChangeBehindALaterOne(t *testing.T) {
	f := begin(t, never)
	f.enqueue("k", item(40), item(41)) // rows of a snapshot that was cut again
	f.enqueue("k", item(10), item(20), item(50))

	for _, second := range []int{40, 41, 10} {
		require.Equal(t, at(10), f.survey().Watermark())
		f.settle(f.key("k"), item(second))
	}
	require.Equal(t, at(20), f.survey().Watermark())
}

func TestATablesQueueTakesItsKeysChangesInPagesUntilItIsEmpty(t *testing.T) {
	f := begin(t, never)
	var burst []metadata.Item
	for i := range 600 {
		burst = append(burst, item(1+i/100))
	}
	behind := func() []metadata.Key {
		entries := f.entry("k", item(9))
		entries[0].Route = metadata.ToKeyBehindTable
		touched := f.append(entries)
		require.Len(t, slices.Concat(touched.Begun, touched.Extended), 1)
		return touched.Begun
	}
	f.append([]metadata.Entry{{Table: "T", Route: metadata.ToTable, Items: burst}})

	require.Empty(t, behind(), "it went to the table's queue")
	table, err := store.Key(f.ctx, f.name, f.p.TableHash("T"))
	require.NoError(t, err)
	require.True(t, table.IsTable())
	require.EqualValues(t, 601, table.Depth())
	pages := f.peek(table)
	require.Len(t, pages, 4)
	require.Equal(t, burst[250].Data, pages[1].Split()[0].Data)

	require.True(t, f.settle(table, pages...))
	require.Equal(t, f.hash("k"), behind()[0].Hash)
	require.Len(t, f.survey().Keys, 1)
}

func TestAQueueHasOneOwnerWhichOutlastsItsFailures(t *testing.T) {
	f := begin(t, never)
	f.enqueue("drained", item(1), item(2))
	entries := slices.Concat(f.entry("drained", item(3)), f.entry("new", item(3)))
	entries[0].ForWorkflow, entries[1].ForWorkflow = true, true
	f.append(entries)
	require.False(t, f.p.HasWorkflow(f.key("drained").KeyStatus), "the drainer may be applying it")
	require.True(t, f.p.HasWorkflow(f.key("new").KeyStatus))

	require.NoError(t, store.GiveToWorkflows(f.ctx, f.p.Term, []metadata.Key{
		f.key("drained"), {KeyStatus: metadata.KeyStatus{Hash: "gone"}},
	}))
	f.record(metadata.Settlement{
		Key:     f.key("drained").KeyStatus,
		Failure: metadata.Failure{Held: true, NotBefore: at(99)},
	})
	require.True(t, f.p.HasWorkflow(f.key("drained").KeyStatus))
	require.Equal(t, at(99), f.key("drained").NotBefore.Time)
}
