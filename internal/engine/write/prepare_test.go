package write

import (
	"context"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

type slowPreparer struct{ tideline.Sink }

func (slowPreparer) Prepare(context.Context) error {
	time.Sleep(time.Minute)
	return nil
}

func TestAWriterSaysThatTheSinkIsMakingTablesForAsLongAsItDoes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := New(Config{
			Logger: slog.New(slog.DiscardHandler),
			Open:   func(context.Context) (tideline.Sink, error) { return slowPreparer{}, nil },
		})
		defer w.Close()
		go func() { assert.NoError(t, w.Prepare(t.Context())) }()
		synctest.Wait()
		during := w.Trouble()
		require.NoError(t, w.Prepare(t.Context()))

		require.Equal(t, metadata.MakingTables, during.Hint)
		require.True(t, during.Slowed, "it is no failure")
		require.Empty(t, w.Trouble().Hint)
	})
}
