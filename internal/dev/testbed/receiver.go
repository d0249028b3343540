package testbed

import (
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline"
)

// A Rule decides the HTTP status of a request. It may block until ctx ends.
type Rule func(ctx context.Context, changes []tideline.Change) int

// A Receiver is a webhook on loopback that records what it accepts.
type Receiver struct {
	URL    string
	server *httptest.Server

	mu       sync.Mutex
	rule     Rule
	accepted []tideline.Change
	requests int
	inFlight map[string]int
	overlaps int
	// late counts the changes that were accepted behind a watermark which covers them.
	watermark time.Time
	late      int
}

// NewReceiver returns a receiver that accepts everything.
func NewReceiver() *Receiver {
	r := &Receiver{inFlight: make(map[string]int)}
	r.server = httptest.NewServer(r)
	r.URL = r.server.URL
	return r
}

// Close stops the receiver.
func (r *Receiver) Close() {
	r.server.CloseClientConnections()
	r.server.Close()
}

// SetRule replaces the rule; nil accepts everything.
func (r *Receiver) SetRule(rule Rule) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.rule = rule
}

// Refuse answers with the status each request that has a matching change.
func (r *Receiver) Refuse(status int, matches func(tideline.Change) bool) {
	r.SetRule(func(_ context.Context, changes []tideline.Change) int {
		if slices.ContainsFunc(changes, matches) {
			return status
		}
		return http.StatusOK
	})
}

func (r *Receiver) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	var body struct {
		Changes   []tideline.Change
		Watermark time.Time
	}
	if err := json.NewDecoder(request.Body).Decode(&body); err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	if len(body.Changes) == 0 { // the sink's check, or a watermark
		r.mu.Lock()
		defer r.mu.Unlock()
		r.watermark = slices.MaxFunc([]time.Time{r.watermark, body.Watermark}, time.Time.Compare)
		return
	}
	rows := make(map[string]bool)
	for _, c := range body.Changes {
		rows[c.Table+c.Key.String()] = true
	}
	r.mu.Lock()
	rule := r.rule
	r.requests++
	for row := range rows {
		r.inFlight[row]++
		if r.inFlight[row] > 1 {
			r.overlaps++
		}
	}
	r.mu.Unlock()

	status := http.StatusOK
	if rule != nil {
		status = rule(request.Context(), body.Changes)
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	for row := range rows {
		r.inFlight[row]--
		if r.inFlight[row] == 0 {
			delete(r.inFlight, row)
		}
	}
	if status == http.StatusOK {
		for _, c := range body.Changes {
			if !c.CommitTime.After(r.watermark) {
				r.late++
			}
		}
		r.accepted = append(r.accepted, body.Changes...)
		return
	}
	// Like many real receivers, it quotes the row that it does not take.
	http.Error(w, "refused: "+body.Changes[0].Key.String()+
		string(body.Changes[0].New[:min(len(body.Changes[0].New), 200)]), status)
}

// Changes returns the accepted changes, in the order of their acceptance.
func (r *Receiver) Changes() []tideline.Change {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clip(r.accepted)
}

// Requests counts the requests with changes, accepted or not.
func (r *Receiver) Requests() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.requests
}

// Overlaps counts the times that a key was in two requests at once.
func (r *Receiver) Overlaps() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.overlaps
}

// Watermark returns the latest one, and how many changes have come behind one that covers them.
func (r *Receiver) Watermark() (through time.Time, late int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.watermark, r.late
}
