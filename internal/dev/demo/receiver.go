package main

import (
	"encoding/json"
	"net/http"
	"slices"
	"sync"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/audit"
)

// A receiver is the demo's webhook.
type receiver struct {
	mu       sync.Mutex
	refused  audit.RowID
	accepted []audit.Event
}

// refuse makes the receiver turn down one row's changes; the zero row is none.
func (r *receiver) refuse(which audit.RowID) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.refused = which
}

func (r *receiver) delivered() []audit.Event {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clip(r.accepted)
}

func (r *receiver) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	var body struct{ Changes []tideline.Change }
	if err := json.NewDecoder(request.Body).Decode(&body); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	var events []audit.Event
	for _, c := range body.Changes {
		event, err := audit.EventOf(c)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		events = append(events, event)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if slices.ContainsFunc(events, func(e audit.Event) bool { return e.RowID == r.refused }) {
		http.Error(w, "this product is under review", http.StatusUnprocessableEntity)
		return
	}
	r.accepted = append(r.accepted, events...)
}
