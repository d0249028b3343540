package webhook

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/guard"
)

type message struct {
	Pipeline string
	Changes  []tideline.Change
	request  *http.Request
	body     []byte
}

func serve(
	t *testing.T, config tideline.SinkConfig, handle func(http.ResponseWriter, message),
) (*Sink, *httptest.Server) {
	t.Helper()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		assert.NoError(t, err)
		m := message{request: r, body: body}
		assert.NoError(t, json.Unmarshal(body, &m))
		handle(w, m)
	}))
	t.Cleanup(server.Close)
	config.URL = server.URL + "/hook?token=url-token"
	return open(t, config), server
}

func open(t *testing.T, config tideline.SinkConfig) *Sink {
	t.Helper()
	s, err := Open(t.Context(), sink.Env{Pipeline: "orders"}, config)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	return s
}

func numbered(count, valueBytes int) []tideline.Change {
	changes := make([]tideline.Change, count)
	for i := range changes {
		changes[i] = tideline.Change{
			ID:  strconv.Itoa(i),
			New: tideline.Values(`{"v":"` + strings.Repeat("x", valueBytes) + `"}`),
		}
	}
	return changes
}

func requireClass(t *testing.T, want tideline.ErrorClass, err error) tideline.SinkError {
	t.Helper()
	var classed *tideline.SinkError
	require.ErrorAs(t, err, &classed)
	require.Equal(t, want, classed.Class, "%v", err)
	require.NotContains(t, err.Error(), "url-token")
	return *classed
}

func TestARequestIsSignedAndKeepsItsIDWhenRepeated(t *testing.T) {
	const secret = "whsec_c2lnbmluZy1rZXktb2YtdGhlLXRlc3Q="
	t.Setenv("TIDELINE_SECRET_HOOK_KEY", secret+"\n")
	t.Setenv("TIDELINE_SECRET_TOKEN", "Bearer abc")
	verifier, err := standardwebhooks.NewWebhook(secret)
	require.NoError(t, err)
	ids := make(chan string, 3)
	s, _ := serve(t, tideline.SinkConfig{
		SigningSecret: "hook-key",
		Headers:       map[string]string{"x-team": "shop"},
		SecretHeaders: map[string]string{"Authorization": "token"},
	}, func(_ http.ResponseWriter, m message) {
		header := m.request.Header
		assert.NoError(t, verifier.Verify(m.body, header))
		assert.Equal(t, []string{"orders", "POST", "application/json", "shop", "Bearer abc"},
			[]string{
				m.Pipeline, m.request.Method, header.Get("Content-Type"),
				header.Get("X-Team"), header.Get("Authorization"),
			})
		ids <- header.Get("webhook-id")
	})
	for _, count := range []int{2, 2, 3} {
		require.NoError(t, s.Write(t.Context(), numbered(count, 1)))
	}
	first := <-ids
	require.Equal(t, first, <-ids)
	require.NotEqual(t, first, <-ids)
}

func TestALargeWriteIsSplitInOrder(t *testing.T) {
	for _, limit := range []int{maxRequestBytes, 100_000} {
		var accepted []string
		refused := 0
		s, _ := serve(t, tideline.SinkConfig{}, func(w http.ResponseWriter, m message) {
			if len(m.body) > limit {
				refused++
				w.WriteHeader(http.StatusRequestEntityTooLarge)
				return
			}
			for _, change := range m.Changes {
				accepted = append(accepted, change.ID)
			}
		})
		require.NoError(t, s.Write(t.Context(), numbered(100, 25_000)))
		require.Len(t, accepted, 100)
		for i, id := range accepted {
			require.Equal(t, strconv.Itoa(i), id)
		}
		require.Equal(t, limit < maxRequestBytes, refused > 0)

		refused = 0
		require.NoError(t, s.Write(t.Context(), numbered(10, 25_000)))
		require.Zero(t, refused, "the receiver's limit is remembered")

		accepted = nil
		changes := numbered(3, 1)
		changes[1].New = numbered(1, limit)[0].New
		requireClass(t, tideline.BadChange, s.Write(t.Context(), changes))
		require.Equal(t, []string{"0"}, accepted, "nothing overtakes the change that is too large")
	}
}

func TestAStatusGivesItsClassAndOnlyErrQuotesTheBody(t *testing.T) {
	t.Setenv("TIDELINE_SECRET_TOKEN", "Bearer hunter2")
	for class, statuses := range map[tideline.ErrorClass][]int{
		tideline.BadChange:     {400, 413, 422},
		tideline.NeedsOperator: {301, 302, 307, 308, 401, 403, 404, 405, 410},
		tideline.Transient:     {408, 429, 500, 502, 503},
	} {
		for _, status := range statuses {
			config := tideline.SinkConfig{SecretHeaders: map[string]string{"Authorization": "token"}}
			s, _ := serve(t, config, func(w http.ResponseWriter, m message) {
				assert.Equal(t, "/hook", m.request.URL.Path, "a redirect was followed")
				w.Header().Set("Location", "/elsewhere")
				w.Header().Set("Retry-After", "7")
				w.WriteHeader(status)
				fmt.Fprint(w, "row-value hunter2 ", strings.Repeat("x", 10_000))
			})
			err := requireClass(t, class, s.Write(t.Context(), numbered(1, 1)))
			require.Contains(t, err.Hint, strconv.Itoa(status))
			require.NotContains(t, err.Hint, "row-value")
			require.ErrorContains(t, err.Err, "row-value")
			require.NotContains(t, err.Error(), "hunter2")
			require.Less(t, len(err.Err.Error()), 2*keptBytes)
			require.Equal(t, 7*time.Second, err.RetryAfter)
			require.Equal(t, status == http.StatusTooManyRequests, err.SlowDown)
			require.Equal(t, class == tideline.BadChange, err.ChangeID == "0")
			checked := s.Check(t.Context())
			_, warns := errors.AsType[sink.Warning](checked)
			require.ErrorContains(t, checked, strconv.Itoa(status))
			require.Equal(t, class == tideline.BadChange, warns)
		}
	}
}

func TestRetryAfterIsReadInBothFormsAndBounded(t *testing.T) {
	now := time.Date(2026, 12, 1, 0, 0, 0, 0, time.UTC)
	for header, want := range map[string]time.Duration{
		"": 0, "soon": 0, "-5": 0, "120": 2 * time.Minute, "99999999999999999999": maxRetryAfter,
		"Tue, 01 Dec 2026 00:00:30 GMT": 30 * time.Second, "Mon, 30 Nov 2026 00:00:00 GMT": 0,
	} {
		require.Equal(t, want, retryAfter(header, now), header)
	}
}

func TestAnOutageIsTransientAndABadCertificateIsNot(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	s, server := serve(t, tideline.SinkConfig{}, func(_ http.ResponseWriter, m message) {
		cancel()
		<-m.request.Context().Done()
	})
	requireClass(t, tideline.Transient, s.Write(ctx, numbered(1, 1)))
	notTLS := open(t, tideline.SinkConfig{URL: strings.Replace(server.URL, "http", "https", 1)})
	requireClass(t, tideline.NeedsOperator, notTLS.Check(t.Context()))
	server.Close()
	require.Contains(t, requireClass(t, tideline.Transient, s.Check(t.Context())).Hint, "refuses connections")

	untrusted := httptest.NewTLSServer(http.NotFoundHandler())
	defer untrusted.Close()
	err := open(t, tideline.SinkConfig{URL: untrusted.URL}).Check(t.Context())
	require.Contains(t, requireClass(t, tideline.NeedsOperator, err).Hint, "certificate")
}

func TestConcurrentWritesKeepTheirConnections(t *testing.T) {
	var arrived sync.WaitGroup
	var peers sync.Map
	s, _ := serve(t, tideline.SinkConfig{}, func(w http.ResponseWriter, m message) {
		peers.Store(m.request.RemoteAddr, true)
		arrived.Done()
		arrived.Wait()
		fmt.Fprint(w, "thanks")
	})
	for range 3 {
		arrived.Add(guard.KeptConnections)
		var writers sync.WaitGroup
		for range guard.KeptConnections {
			writers.Go(func() { assert.NoError(t, s.Write(t.Context(), numbered(1, 1))) })
		}
		writers.Wait()
	}
	connections := 0
	for range peers.Range {
		connections++
	}
	require.Equal(t, guard.KeptConnections, connections)
}

func TestBadSettingsAreRefusedWithoutQuotingSecrets(t *testing.T) {
	t.Setenv("TIDELINE_SECRET_BAD", "hunter2\r\n!")
	const url = "http://127.0.0.1/"
	for _, config := range []tideline.SinkConfig{
		{URL: "http://u:hunter2@127.0.0.1/"},
		{URL: "hunter2"},
		{URL: url, SigningSecret: "unset"},
		{URL: url, SigningSecret: "bad"},
		{URL: url, SecretHeaders: map[string]string{"A": "unset"}},
		{URL: url, SecretHeaders: map[string]string{"A": "bad"}},
	} {
		_, err := Open(t.Context(), sink.Env{}, config)
		requireClass(t, tideline.NeedsOperator, err)
		require.NotContains(t, err.Error(), "hunter2")
	}
}
