package webhook

import (
	"context"
	"net/http"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

func TestTheStatusLineIsTheAnswer(t *testing.T) {
	s, _ := serve(t, tideline.SinkConfig{}, func(w http.ResponseWriter, m message) {
		assert.NoError(t, http.NewResponseController(w).Flush())
		<-m.request.Context().Done()
	})
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	require.NoError(t, s.Write(ctx, numbered(1, 1)))
	require.NoError(t, ctx.Err(), "the write waited for the body")
}

func TestAConflictIsABadChangeOnlyOnceItOutlastsARequest(t *testing.T) {
	const timeout = 50 * time.Millisecond
	var status atomic.Int64
	s, _ := serve(t, tideline.SinkConfig{Timeout: tideline.Duration(timeout)}, func(w http.ResponseWriter, _ message) {
		w.WriteHeader(int(status.Load()))
	})
	status.Store(http.StatusConflict)
	requireClass(t, tideline.Transient, s.Write(t.Context(), numbered(2, 1)))
	time.Sleep(timeout)
	require.Equal(t, "0", requireClass(t, tideline.BadChange, s.Write(t.Context(), numbered(1, 1))).ChangeID)
	requireClass(t, tideline.Transient, s.Write(t.Context(), numbered(3, 1)))
	require.NoError(t, s.Check(t.Context()))

	status.Store(http.StatusOK)
	require.NoError(t, s.Write(t.Context(), numbered(1, 1)))
	status.Store(http.StatusConflict)
	requireClass(t, tideline.Transient, s.Write(t.Context(), numbered(1, 1)))
}

func TestWholeTransactionsGoInOneRequestOrNone(t *testing.T) {
	var requests []int
	_, server := serve(t, tideline.SinkConfig{}, func(w http.ResponseWriter, m message) {
		requests = append(requests, len(m.Changes))
		if len(m.Changes) > 3 {
			w.WriteHeader(http.StatusRequestEntityTooLarge)
		}
	})
	s, err := Open(t.Context(), sink.Env{Transactional: true}, tideline.SinkConfig{URL: server.URL})
	require.NoError(t, err)
	defer s.Close()
	require.NoError(t, s.Write(t.Context(), numbered(3, maxRequestBytes)))
	copied := numbered(4, 1)
	require.ErrorIs(t, s.Write(t.Context(), copied), sink.ErrTooLarge)
	require.Equal(t, []int{3, 4}, requests)

	for i := range copied {
		copied[i].Snapshot = true
	}
	require.NoError(t, s.Write(t.Context(), copied), "rows of a snapshot are no transaction")
}

func TestARotatedSecretIsUsedAtOnce(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TIDELINE_SECRETS_DIR", dir)
	set := func(value string) {
		require.NoError(t, os.WriteFile(filepath.Join(dir, "token"), []byte(value), 0o600))
	}
	set("old")
	seen := make(chan string, 1)
	s, _ := serve(t, tideline.SinkConfig{SecretHeaders: map[string]string{"Authorization": "token"}},
		func(_ http.ResponseWriter, m message) {
			seen <- m.request.Header.Get("Authorization")
		})
	for _, value := range []string{"old", "new"} {
		set(value)
		require.NoError(t, s.Write(t.Context(), numbered(1, 1)))
		require.Equal(t, value, <-seen)
	}
}
