package chaos_test

import (
	"context"
	"encoding/json"
	"maps"
	"slices"
	"sync"

	"github.com/stretchr/testify/assert"
	enumspb "go.temporal.io/api/enums/v1"
	"go.temporal.io/api/workflowservice/v1"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

// rowWorkflows are a workflow for each row, on the run's own Temporal server.
// Nobody runs them, and the signals in their histories are what was delivered.
type rowWorkflows struct {
	temper
	run *run

	sending sync.Mutex
	// sent counts the signals that were let through, by workflow ID. A history
	// that has as many need not be read again.
	sent map[string]int

	reading  sync.Mutex
	received map[string][]tideline.Change
}

func openTemporal(r *run) target {
	const method, signal = "SignalWithStartWorkflowExecution", "changed"
	w := &rowWorkflows{run: r, sent: make(map[string]int), received: make(map[string][]tideline.Change)}
	meddle := w.meddler(method, func(request []byte) []rowName {
		var c tideline.Change
		input := decode(r, request, &workflowservice.SignalWithStartWorkflowExecutionRequest{}).GetSignalInput()
		assert.NoError(r.T, json.Unmarshal(input.GetPayloads()[0].GetData(), &c))
		return []rowName{nameOf(c)}
	})
	r.env = append(r.env, "TEMPORAL_ADDRESS="+
		r.proxy(r.Temporal.Addr, func(ctx context.Context, called string, request []byte) *simulator.Outage {
			if called != method {
				return nil
			}
			call := decode(r, request, &workflowservice.SignalWithStartWorkflowExecutionRequest{})
			if call.GetSignalName() != signal { // the worker calls its drainer in the same way
				return nil
			}
			outage := meddle(ctx, called, request)
			if outage == nil || outage.LoseReply {
				w.sending.Lock()
				defer w.sending.Unlock()
				w.sent[call.GetWorkflowId()]++
			}
			return outage
		}))
	r.Settings.Sink = tideline.SinkConfig{
		Type:      "temporal",
		Workflow:  "Row",
		TaskQueue: r.Name + "-rows",
		Signal:    signal,
		Payload:   "change",
	}
	return w
}

func (w *rowWorkflows) contents() (contents, error) {
	w.reading.Lock()
	defer w.reading.Unlock()
	w.sending.Lock()
	sent := maps.Clone(w.sent)
	w.sending.Unlock()
	for id, signals := range sent {
		if len(w.received[id]) == signals {
			continue
		}
		err := w.run.insist(func(ctx context.Context) (err error) {
			w.received[id], err = w.signalsOf(ctx, id)
			return err
		})
		if err != nil && !isGone(err) {
			return nil, err
		}
	}
	return deliveries(slices.Collect(maps.Values(w.received))), nil
}

func (w *rowWorkflows) signalsOf(ctx context.Context, id string) (changes []tideline.Change, err error) {
	for history := w.run.Client.GetWorkflowHistory(ctx, id,
		"", false, enumspb.HISTORY_EVENT_FILTER_TYPE_ALL_EVENT); history.HasNext(); {
		event, err := history.Next()
		if err != nil {
			return nil, err
		}
		for _, payload := range event.GetWorkflowExecutionSignaledEventAttributes().GetInput().GetPayloads() {
			var c tideline.Change
			if err := json.Unmarshal(payload.GetData(), &c); err != nil {
				return nil, err
			}
			changes = append(changes, c)
		}
	}
	return changes, nil
}

func (w *rowWorkflows) writes() (n int) {
	w.reading.Lock()
	defer w.reading.Unlock()
	for _, changes := range w.received {
		n += len(changes)
	}
	return n
}
