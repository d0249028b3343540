// Package gate holds the one rule that orders a key's changes across
// partitions: do not deliver past T until the partitions that had the key
// before T have handed over what came before.
package gate

import (
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/position"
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

// A Gate stands at one time in one partition.
type Gate struct {
	At time.Time
	// On lists the partitions waited for.
	On    []string
	Until Condition
}

// Waiting returns the partitions that keep the gate shut. One that is not
// known yet does too, unless the gate stands where reading began: then it may
// have ended before that, and will never be announced.
func (g Gate) Waiting(known map[string]Progress, readingBegan time.Time) []string {
	return slices.DeleteFunc(slices.Clone(g.On), func(id string) bool {
		progress, ok := known[id]
		if !ok {
			return !g.At.After(readingBegan)
		}
		return g.Until(progress)
	})
}
