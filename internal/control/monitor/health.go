package monitor

import (
	"cmp"
	"encoding/json"
	"net/http"
	"slices"

	"github.com/tideline-cdc/tideline/internal/protocol"
)

// ServeHTTP answers with the statuses of the pipelines that are watched, or of the
// one that ?pipeline= names. It is 503 if one that runs is not healthy.
func (m *Monitor) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	name := r.URL.Query().Get("pipeline")
	statuses := slices.DeleteFunc(append([]protocol.Status{}, m.Statuses()...), func(s protocol.Status) bool {
		return name != "" && s.Pipeline != name
	})
	slices.SortFunc(statuses, func(a, b protocol.Status) int { return cmp.Compare(a.Pipeline, b.Pipeline) })
	w.Header().Set("Content-Type", "application/json")
	switch {
	case name != "" && len(statuses) == 0:
		w.WriteHeader(http.StatusNotFound)
	case slices.ContainsFunc(statuses, func(s protocol.Status) bool {
		return s.State == protocol.Running && !s.Healthy
	}):
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	_ = json.NewEncoder(w).Encode(statuses) // the client may have gone
}
