// Package gate has the one rule that orders a key's changes across
// partitions: do not deliver past T until the partitions that had the key
// before T have handed over what came before.
package gate

import (
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/order/position"
)

// Progress is what the gate knows of another partition.
type Progress struct {
	Finished bool
	Position position.Position
}

// A Condition says whether another partition has come far enough.
type Condition func(Progress) bool

// Finished is what a child asks of its parents.
func Finished(p Progress) bool { return p.Finished }

// Reached is what a move-in at t asks of its sources before anything at t is
// delivered. A partition reaches t without waiting for anything at t, so two
// that swap keys do not wait for each other.
func Reached(t time.Time) Condition {
	return func(p Progress) bool { return p.Finished || !p.Position.Time.Before(t) }
}

// MovedOut is what a move-in at t asks of its sources before anything after t
// is delivered. By then the destination has published its own move-outs at t.
func MovedOut(t time.Time, destination string) Condition {
	return func(p Progress) bool {
		return p.Finished || p.Position.Time.After(t) ||
			p.Position.Time.Equal(t) && slices.Contains(p.Position.MovedTo, destination)
	}
}

// Everyone stands in a gate's On for all partitions. It has no row, so such a
// gate opens when the read position comes to it.
const Everyone = "all earlier partitions"

// A Gate stands at one time in one partition.
type Gate struct {
	At time.Time
	// On lists the partitions waited for.
	On    []string
	Until Condition
}

// Waiting returns the partitions that keep the gate shut.
//
// One that has no row has not been announced yet, or it is over: it ended before
// reading began, or its row has been removed. The read position, which is the
// least of all unfinished partitions, tells which. Once that has come to the
// gate, nothing before the gate is left to hand over.
func (g Gate) Waiting(known map[string]Progress, readPosition time.Time) []string {
	return slices.DeleteFunc(slices.Clone(g.On), func(id string) bool {
		progress, ok := known[id]
		if !ok {
			return !g.At.After(readPosition)
		}
		return g.Until(progress)
	})
}
