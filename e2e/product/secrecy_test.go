package product_test

import (
	"bytes"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"cloud.google.com/go/spanner"
	webhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"github.com/stretchr/testify/require"
	"go.temporal.io/api/enums/v1"
	"go.temporal.io/api/query/v1"
	"go.temporal.io/api/workflow/v1"
	"go.temporal.io/api/workflowservice/v1"
	"google.golang.org/protobuf/proto"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

const (
	plantedKey     = "ZebraKeyCanary"
	plantedNumber  = 8675309424242424242
	plantedValue   = "QuokkaValueCanary"
	plantedToken   = "NarwhalTokenCanary"
	plantedSigning = "AxolotlSigningCanary0123"
)

var planted = []string{plantedKey, fmt.Sprint(plantedNumber), plantedValue, plantedToken, plantedSigning}

// evidence is all that an observer of a run can read, by where it is from.
type evidence map[string][]byte

func (e evidence) add(place string, text []byte) { e[place] = append(e[place], text...) }

// find returns the places that hold a text as it is, in hex or in base64.
func (e evidence) find(texts ...string) (places []string) {
	for _, text := range texts {
		forms := []string{text, strings.ToLower(text), hex.EncodeToString([]byte(text))}
		for offset := range 3 { // base64 depends on where in a group of three the text begins
			whole := text[offset : offset+(len(text)-offset)/3*3]
			forms = append(forms, base64.StdEncoding.EncodeToString([]byte(whole)),
				base64.URLEncoding.EncodeToString([]byte(whole)))
		}
		for place, content := range e {
			if slices.ContainsFunc(forms, func(form string) bool { return bytes.Contains(content, []byte(form)) }) {
				places = append(places, place)
			}
		}
	}
	slices.Sort(places)
	return slices.Compact(places)
}

// addMessage uses the wire form, which has every string and payload verbatim.
func (e evidence) addMessage(t *testing.T, place string, message proto.Message) {
	wire, err := proto.Marshal(message)
	require.NoError(t, err)
	e.add(place, wire)
}

// addWorkflows adds what Temporal shows of each run so far.
func (e evidence) addWorkflows(b *testbed.Bed) {
	t, ctx := b.T, b.T.Context()
	asked := make(map[string]bool)
	for _, run := range runs(b) {
		id := run.GetExecution().GetWorkflowId()
		runID := run.GetExecution().GetRunId()
		kind := run.GetType().GetName()
		e.addMessage(t, "listing of "+kind, run)
		description, err := b.Client.DescribeWorkflow(ctx, id, runID)
		require.NoError(t, err)
		e.addMessage(t, "description of "+kind, description.RawResponse)
		for history := b.Client.GetWorkflowHistory(ctx, id, runID, false,
			enums.HISTORY_EVENT_FILTER_TYPE_ALL_EVENT); history.HasNext(); {
			event, err := history.Next()
			require.NoError(t, err)
			e.addMessage(t, "history of "+kind, event)
		}
		if asked[id] {
			continue
		}
		asked[id] = true
		// The second query is the UI's, for the current details.
		for _, name := range []string{protocol.QueryStatus, "__temporal_workflow_metadata"} {
			b.Until(id+" answers "+name, func() bool {
				answer, err := b.Client.WorkflowService().QueryWorkflow(ctx, &workflowservice.QueryWorkflowRequest{
					Namespace: "default", Execution: run.GetExecution(), Query: &query.WorkflowQuery{QueryType: name},
				})
				e.addMessage(t, "queries of "+kind, answer)
				return err == nil
			})
		}
	}
}

func runs(b *testbed.Bed) (all []*workflow.WorkflowExecutionInfo) {
	request := &workflowservice.ListWorkflowExecutionsRequest{Query: "TaskQueue = '" + b.Name + "'"}
	for {
		page, err := b.Client.ListWorkflow(b.T.Context(), request)
		require.NoError(b.T, err)
		all = append(all, page.GetExecutions()...)
		request.NextPageToken = page.GetNextPageToken()
		if len(request.NextPageToken) == 0 {
			return all
		}
	}
}

// guardWebhook puts a check of both secrets in front of the receiver, and
// returns the worker's variables. A refusal quotes the row and the token.
func guardWebhook(b *testbed.Bed) (env []string) {
	key := "whsec_" + base64.StdEncoding.EncodeToString([]byte(plantedSigning))
	verifier, err := webhooks.NewWebhook(key)
	require.NoError(b.T, err)
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if err != nil || verifier.Verify(body, r.Header) != nil || r.Header.Get("Authorization") != plantedToken {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		r.Body = io.NopCloser(bytes.NewReader(body))
		b.Sink.ServeHTTP(w, r)
		_, _ = io.WriteString(w, "for "+plantedToken)
	}))
	b.T.Cleanup(front.Close)
	b.Settings.Sink = tideline.SinkConfig{
		Type:          "webhook",
		URL:           front.URL,
		SigningSecret: "key",
		SecretHeaders: map[string]string{"Authorization": "token"},
	}
	return []string{"TIDELINE_SECRET_KEY=" + key, "TIDELINE_SECRET_TOKEN=" + plantedToken}
}

func TestRowDataAndSecretsStayOutOfTemporalLogsAndMetrics(t *testing.T) {
	testbed.InKeyedSettings(t, func(t *testing.T, b *testbed.Bed) {
		db := b.CreateSource(schema.GoogleSQL,
			"CREATE TABLE Cards (Owner STRING(MAX), Number INT64, Note STRING(MAX)) PRIMARY KEY (Owner, Number)",
			"CREATE CHANGE STREAM changes FOR ALL")
		write := func(owner, note string) {
			_, err := db.Apply(t.Context(), []*spanner.Mutation{spanner.InsertOrUpdate("Cards",
				[]string{"Owner", "Number", "Note"}, []any{plantedKey + owner, plantedNumber, plantedValue + note})})
			require.NoError(t, err)
		}
		write("-ann", "-good")
		write("-bob", "-bad")
		b.Settings.Source.Snapshot, b.Settings.Source.Start = true, tideline.Moment{}
		b.Sink.Refuse(http.StatusUnprocessableEntity, func(c tideline.Change) bool {
			return bytes.Contains(c.New, []byte("-bad"))
		})
		_, addr := startMeteredWorker(b, append(guardWebhook(b), "TIDELINE_LOG_LEVEL=debug")...)
		b.Start()

		// One key is held from the snapshot, and one from the stream.
		b.UntilStatus("the snapshot's bad row is held", func(s protocol.Status) bool { return s.HeldKeys == 1 })
		write("-ann", "-bad")
		write("-ann", "-better")
		write("-cyd", "-good")
		status := b.UntilStatus("both keys are held", func(s protocol.Status) bool { return s.HeldKeys == 2 })
		seen := make(evidence)
		seen.addWorkflows(b)
		keys, err := b.Store().Keys(t.Context(), b.Name)
		require.NoError(t, err)
		held := keys[slices.IndexFunc(keys, func(k metadata.Key) bool { return k.Held })]
		require.Regexp(t, plantedKey+".*"+plantedValue, held.Error, "the worker was given an error that quotes the row")

		for _, key := range status.Held {
			b.Signal(key.WorkflowID, protocol.SignalSkip)
		}
		b.UntilStatus("the rest is delivered", func(s protocol.Status) bool {
			return s.DeadLetters == 2 && len(b.Sink.Changes()) == 3
		})
		_, metrics := get(addr, "/metrics")
		seen.add("metrics", []byte(metrics))
		b.Stop()
		b.UntilAllWorkflowsClose()
		seen.addWorkflows(b)
		seen.add("log", []byte(b.WorkerLogs()))

		require.Empty(t, seen.find(planted...))
		requireScanSees(b, seen)
	})
}

// requireScanSees shows that the scan found nothing because nothing is there.
func requireScanSees(b *testbed.Bed, seen evidence) {
	t := b.T
	require.Equal(t, []string{"log"}, seen.find("level=DEBUG"))
	require.Equal(t, []string{"metrics"}, seen.find("tideline_sink_errors_total"))
	require.Equal(t, []string{"queries of DetectPartitions"}, seen.find("2 keys held"), "current details")
	require.Subset(t, seen.find(`"class":"badChange"`),
		[]string{"history of SequenceKey", "queries of SequenceKey"}, "payloads")
	require.Contains(t, seen.find("Stream the shard's partitions"), "history of ReadShard", "summaries")
	require.Contains(t, seen.find(b.Metadata), "listing of DetectPartitions", "memos")

	// A []byte in a payload is base64, and this one starts out of step.
	b.Start()
	require.NoError(t, b.Client.SignalWorkflow(t.Context(), b.Name, "", protocol.SignalWake, []byte("x"+plantedValue)))
	b.Until("the scan finds a value that is leaked on purpose", func() bool {
		leaky := make(evidence)
		leaky.addWorkflows(b)
		return slices.Contains(leaky.find(planted...), "history of DetectPartitions")
	})
}
