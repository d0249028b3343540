package workflows

import (
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

const (
	// The rate is taken over at least this long, since readers report once a second.
	rateWindow = 3 * time.Second
	// The lag must grow over this many samples in a row, this far apart.
	lagSamples  = 3
	lagInterval = 15 * time.Second
)

const fallingBehind = "the lag keeps growing: `sequencing: workflow` starts a workflow for every row, and cannot keep up with this stream; " +
	"restart the pipeline with `sequencing: express`"

// A trend is what only several statuses in a row can tell.
type trend struct {
	Rate        float64   `json:"rate,omitempty"`
	RateAt      time.Time `json:"rateAt,omitzero"`
	RateChanges int64     `json:"rateChanges,omitempty"`

	Lag     tideline.Duration `json:"lag,omitempty"`
	LagAt   time.Time         `json:"lagAt,omitzero"`
	Growths int               `json:"growths,omitempty"`
	Behind  bool              `json:"behind,omitempty"`
}

func (t *trend) observe(s protocol.Status) {
	if elapsed := s.At.Sub(t.RateAt); elapsed >= rateWindow {
		if !t.RateAt.IsZero() {
			t.Rate = float64(max(s.Changes-t.RateChanges, 0)) / elapsed.Seconds()
		}
		t.RateAt, t.RateChanges = s.At, s.Changes
	}
	// A held key or an outage makes the lag grow too, and is its own explanation.
	busy := s.State == protocol.Running && s.Sequencing == tideline.SequencingWorkflow &&
		s.QueuedKeys > 0 && s.HeldKeys == 0 && len(s.Problems) == 0 && len(s.Snapshot) == 0
	if s.At.Sub(t.LagAt) >= lagInterval {
		if busy && !t.LagAt.IsZero() && time.Duration(s.Lag-t.Lag) > time.Second {
			t.Growths++
		} else {
			t.Growths = 0
		}
		t.Lag, t.LagAt = s.Lag, s.At
	}
	t.Behind = busy && t.Growths >= lagSamples
}
