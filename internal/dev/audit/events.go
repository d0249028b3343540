package audit

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/tideline-cdc/tideline"
)

// A RowID names a row of a table whose key is one INT64 column, id.
type RowID struct {
	Table string
	ID    int
}

func (r RowID) String() string { return fmt.Sprintf("%s %d", r.Table, r.ID) }

// An Event is a change as a program wrote it to a real database, or as a sink got it.
type Event struct {
	RowID
	Op tideline.Op
	// Values has the INT64 and STRING columns outside the key, as text.
	Values map[string]string
	Commit time.Time
}

// EventOf returns a delivered change as an event.
func EventOf(change tideline.Change) (Event, error) {
	var key struct {
		ID int `json:"id,string"`
	}
	err := json.Unmarshal([]byte(change.Key.String()), &key)
	event := Event{RowID: RowID{change.Table, key.ID}, Op: change.Op, Commit: change.CommitTime}
	if err == nil && len(change.New) > 0 {
		err = json.Unmarshal(change.New, &event.Values)
	}
	if err != nil {
		return event, fmt.Errorf("a change of %s has a key or a value of the wrong type: %w", change.Table, err)
	}
	return event, nil
}

// Mutation returns the write that makes the event happen.
func (e Event) Mutation() *spanner.Mutation {
	columns := map[string]any{"id": e.ID}
	for name, value := range e.Values {
		columns[name] = value // an INT64 travels as text anyway
	}
	switch e.Op {
	case tideline.Insert:
		return spanner.InsertMap(e.Table, columns)
	case tideline.Update:
		return spanner.UpdateMap(e.Table, columns)
	default:
		return spanner.Delete(e.Table, spanner.Key{e.ID})
	}
}

func (e Event) String() string {
	words := []string{string(e.Op), e.RowID.String()}
	for _, column := range slices.Sorted(maps.Keys(e.Values)) {
		words = append(words, column+"="+e.Values[column])
	}
	return strings.Join(words, " ")
}

func (e Event) identity() string { return fmt.Sprintf("%s at %d", e, e.Commit.UnixNano()) }

// A Verdict holds what a sink got against what was written.
type Verdict struct {
	// Lost never arrived. Reordered first arrived before an earlier change of
	// their row. Unknown arrived, but nothing like them was written.
	Lost, Reordered, Unknown []Event
	// Repeats are no fault: an event sink gets each change at least once.
	Repeats int
}

// CheckEvents takes written in commit order, and delivered in order of arrival.
func CheckEvents(written, delivered []Event) (v Verdict) {
	known := make(map[string]bool)
	for _, e := range written {
		known[e.identity()] = true
	}
	arrival := make(map[string]int)
	for at, e := range delivered {
		if _, repeat := arrival[e.identity()]; repeat {
			v.Repeats++
		} else if known[e.identity()] {
			arrival[e.identity()] = at
		} else {
			v.Unknown = append(v.Unknown, e)
		}
	}
	latest := make(map[RowID]int)
	for _, e := range written {
		if at, arrived := arrival[e.identity()]; !arrived {
			v.Lost = append(v.Lost, e)
		} else if at < latest[e.RowID] {
			v.Reordered = append(v.Reordered, e)
		} else {
			latest[e.RowID] = at
		}
	}
	return v
}

// Err counts the faults and quotes one, or is nil if there are none.
func (v Verdict) Err() error {
	faults := slices.Concat(v.Lost, v.Reordered, v.Unknown)
	if len(faults) == 0 {
		return nil
	}
	return fmt.Errorf("%d changes were lost, %d reordered and %d never written; one is %q",
		len(v.Lost), len(v.Reordered), len(v.Unknown), faults[0])
}
