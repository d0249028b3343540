package metadata_test

import (
	"bytes"
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

func shorten(_ context.Context, item metadata.Item) ([]byte, error) {
	return bytes.ReplaceAll(item.Data, []byte("0123456"), []byte("x")), nil
}

func TestRewritingKeepsAQueuesOrderAndItsSizeTrue(t *testing.T) {
	f := begin(t, time.Time{})
	items := []metadata.Item{itemOfSize(1, 70), itemOfSize(2, 2<<20), itemOfSize(3, 70), item(4)}
	f.enqueue("a", items...)
	f.append([]metadata.Entry{{Table: "T", Route: metadata.ToTable, Items: items}})
	keys, err := store.Keys(f.ctx, f.name)
	require.NoError(t, err)
	f.settle(f.key("a"), items[0]) // since the listing

	basis := metadata.Fact{Name: "shape"}
	require.NoError(t, store.RewriteQueues(f.ctx, f.p.Term, basis, keys, shorten))
	keys, err = store.Keys(f.ctx, f.name)
	require.NoError(t, err)
	require.Len(t, keys, 2)
	for _, key := range keys {
		var want, got []string
		for _, item := range items[len(items)-int(key.Depth()):] {
			data, _ := shorten(f.ctx, item)
			want = append(want, string(data))
		}
		size := 0
		for _, page := range f.peek(key) {
			size += len(page.Data)
			for _, item := range page.Split() {
				got = append(got, string(item.Data))
			}
		}
		require.True(t, len(got) >= 3 && slices.Equal(want, got), "the queue has other changes")
		require.EqualValues(t, size, key.QueuedBytes)
	}
}

func TestNothingIsRewrittenOnceAnotherHasFinished(t *testing.T) {
	f := begin(t, time.Time{})
	f.enqueue("a", itemOfSize(1, 70), itemOfSize(2, 70))
	f.bury("a", itemOfSize(1, 70))
	basis := metadata.Fact{Name: "shape"}
	require.NoError(t, store.ReplaceFact(f.ctx, f.p.Term, basis, "new"))

	err := store.RewriteQueues(f.ctx, f.p.Term, basis, []metadata.Key{f.key("a")}, shorten)
	require.ErrorIs(t, err, metadata.ErrFactChanged)
	err = store.RewriteDeadLetters(f.ctx, f.p.Term, basis, f.deadLetters(), shorten)
	require.ErrorIs(t, err, metadata.ErrFactChanged)
	require.Equal(t, itemOfSize(2, 70).Data, f.peek(f.key("a"))[0].Data)
}

func TestADeadLetterOfWhichNothingIsLeftIsDeleted(t *testing.T) {
	f := begin(t, time.Time{})
	f.enqueue("a", item(1))
	f.bury("a", item(1))
	nothing := func(context.Context, metadata.Item) ([]byte, error) { return nil, nil }
	require.NoError(t,
		store.RewriteDeadLetters(f.ctx, f.p.Term, metadata.Fact{Name: "shape"}, f.deadLetters(), nothing))
	require.Empty(t, f.deadLetters())
	require.Zero(t, f.survey().Pipeline.DeadLetters)
}
