package chaos_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"

	"github.com/tideline-cdc/tideline"
)

// An endpoint takes writes over HTTP, from the webhook sink or from ownworker's.
type endpoint struct {
	temper
	inbox
}

// listen returns the endpoint's URL. answer tells the sender how its write fared.
func (e *endpoint) listen(r *run, answer func(http.ResponseWriter, mood, []tideline.Change)) string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		var body struct{ Changes []tideline.Change }
		if err := json.NewDecoder(request.Body).Decode(&body); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		m := e.meet(request.Context(), namesOf(body.Changes))
		if m.class == "" || m.accepts {
			e.take(body.Changes)
		}
		answer(w, m, body.Changes)
	}))
	r.T.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	return server.URL
}

var statuses = map[tideline.ErrorClass]int{
	"": http.StatusOK, tideline.Transient: http.StatusServiceUnavailable,
	tideline.BadChange: http.StatusUnprocessableEntity, tideline.NeedsOperator: http.StatusForbidden,
}

func openWebhook(r *run) target {
	e := &endpoint{}
	r.Settings.Sink = tideline.SinkConfig{Type: "webhook",
		URL: e.listen(r, func(w http.ResponseWriter, m mood, _ []tideline.Change) {
			status := statuses[m.class]
			if m.limited {
				w.Header().Set("Retry-After", fmt.Sprint(retryAfter.Seconds()))
				status = http.StatusTooManyRequests
			}
			w.WriteHeader(status)
		})}
	return e
}

func openOwnSink(r *run) target {
	e := &endpoint{}
	url := e.listen(r, func(w http.ResponseWriter, m mood, changes []tideline.Change) {
		_ = json.NewEncoder(w).Encode(refusals(m, changes)) // the sender may have given up
	})
	r.Settings.Sink = tideline.SinkConfig{Type: "puppet", Options: map[string]string{"url": url}}
	return e
}

// refusals says all that a sink can know: that it is a rate, a table, or these changes.
func refusals(m mood, changes []tideline.Change) (errs []tideline.SinkError) {
	refusal := tideline.SinkError{Class: m.class, Hint: "chaos"}
	switch {
	case m.class == "":
		return nil
	case m.limited:
		refusal.SlowDown, refusal.RetryAfter = true, retryAfter
	case m.scope == oneTable:
		refusal.Table = m.table
	case m.scope != allWrites:
		for _, c := range changes {
			refusal.ChangeID = c.ID
			if m.concerns(nameOf(c)) {
				errs = append(errs, refusal)
			}
		}
		return errs
	}
	return []tideline.SinkError{refusal}
}
