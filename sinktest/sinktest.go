// Package sinktest is for those who write a [tideline.Sink]. It builds changes from your
// structs, and has the suite that the built-in sinks pass. It needs no server.
//
//	func TestIndex(t *testing.T) {
//		sinktest.Run(t, func(t *testing.T) sinktest.Target {
//			index := newIndex()
//			return sinktest.Target{Sink: index, Read: index.documents, KeepsRows: true}
//		})
//	}
package sinktest

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/tideline-cdc/tideline"
)

// A Target is a sink with an empty destination, and the way to look into that.
type Target struct {
	// Sink is flushed before it is read, if it is a [tideline.BufferedSink].
	Sink tideline.Sink
	// Read returns what the destination has of a table: each change in the order of its
	// arrival, with or without repeats. Only Key and New are looked at, and New is nil for a delete.
	// It is called again for some seconds while what it returns is wrong.
	Read func(table string) []tideline.Change
	// KeepsRows says that Read returns each row that exists once, as it is now.
	KeepsRows bool

	// Equal, if not nil, reports whether stored is what the sink makes of a value, for one
	// that cannot keep all exactly. By default the two must be the same JSON.
	Equal func(t tideline.Type, sent, stored json.RawMessage) bool
	// Refuses, if not nil, reports whether the sink has no use for a type, which is then not sent.
	Refuses func(tideline.Type) bool
}

// patience is how long a write may outlast its context, and a destination may lag.
const patience = 10 * time.Second

// Run calls open for each of these cases, as a subtest:
//
//   - order: each row's changes arrive in their order, within a write and across writes.
//   - repeats: changes that are sent again, as after a crash, do no harm.
//   - concurrent keys: different rows are written at once. Run it with -race.
//   - a cancelled write: Write returns when its context ends, and the retry loses nothing.
//   - every type: each of Spanner's types and its array, with extreme values and NULL.
//
// In all of them, the sink must not modify the changes or keep their slice. The table of the
// last is Types. The others use Users, with the key Id (INT64), and Name and City (STRING).
func Run(t *testing.T, open func(t *testing.T) Target) {
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			if err := c.try(t.Context(), open(t), patience); err != nil {
				t.Fatal(err)
			}
		})
	}
}
