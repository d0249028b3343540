package main

import (
	"encoding/json"
	"net/http"
	"slices"
	"sync"

	"github.com/tideline-cdc/tideline"
)

// A receiver is a webhook that remembers each write that it accepts.
type receiver struct {
	mu       sync.Mutex
	accepted [][]tideline.Change
	ambush   func(worker string)
}

// ambushNext has the next write wait for strike, and then be lost. strike is
// given the number of the worker that is waiting for the answer.
func (r *receiver) ambushNext(strike func(worker string)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ambush = strike
}

func (r *receiver) writes() [][]tideline.Change {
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
	if len(body.Changes) == 0 { // the sink's check
		return
	}
	r.mu.Lock()
	strike := r.ambush
	r.ambush = nil
	if strike == nil {
		r.accepted = append(r.accepted, body.Changes)
	}
	r.mu.Unlock()
	if strike != nil {
		strike(request.Header.Get(workerHeader))
		w.WriteHeader(http.StatusServiceUnavailable)
	}
}
