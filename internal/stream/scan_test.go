package stream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/order/position"
)

func at(second int) time.Time { return time.Date(2026, 1, 1, 0, 0, second, 0, time.UTC) }

func data(second int, id position.RecordID) Record {
	return Record{Kind: Data, Time: at(second), ID: id}
}

func heartbeat(second int) Record { return Record{Kind: Heartbeat, Time: at(second)} }

func announcing(kind Kind, second int) Record {
	return Record{Kind: kind, Time: at(second), Partitions: []Partition{{Token: "child"}}}
}

// A witness notes what its follower asks of it.
type witness struct {
	Consumer
	Follower
	calls []string
	// gate is the answer to Leave.
	gate error
}

// newWitness follows a partition that began at second 10, in a span from 5 to 100.
func newWitness() *witness {
	w := &witness{Follower: Follower{Token: "us", Span: Span{Start: at(5), End: at(100)}}}
	w.Position.Time = at(10)
	w.begin()
	return w
}

func (w *witness) note(call string) error {
	w.calls = append(w.calls, call)
	return nil
}

func (w *witness) Leave(context.Context) error         { return cmp.Or(w.gate, w.note("leave")) }
func (w *witness) Data(context.Context, *Record) error { return w.note("data") }
func (w *witness) Move(context.Context, *Record) error { return w.note("move") }

func (w *witness) Announce(_ context.Context, _ []Partition, start time.Time, last bool) error {
	return w.note(fmt.Sprintf("announce %s, last %t", start.Sub(at(0)), last))
}

// take returns the calls that a record brings about.
func (w *witness) take(r Record) (string, error) {
	w.calls = nil
	err := w.step(context.Background(), w, &r)
	return strings.Join(w.calls, "; "), err
}

func (w *witness) mustTake(t *testing.T, r Record) string {
	t.Helper()
	calls, err := w.take(r)
	require.NoError(t, err)
	return calls
}

func TestEachRecordMovesThePositionOnlyAsFarAsItProves(t *testing.T) {
	for name, c := range map[string]struct {
		records       []Record
		want          string
		position, end time.Time
	}{
		"data":                       {[]Record{data(20, 1)}, "leave; data", at(20), at(20)},
		"data before the query":      {[]Record{data(9, 1)}, "", at(10), at(10)},
		"a heartbeat closes a time":  {[]Record{heartbeat(20)}, "leave", at(20).Add(1), at(20).Add(1)},
		"a quiet parent's children":  {[]Record{announcing(Children, 90)}, "announce 1m30s, last true", at(10), at(90)},
		"a child before the span":    {[]Record{announcing(Children, 1)}, "announce 5s, last true", at(10), at(10)},
		"a child past the end":       {[]Record{announcing(Children, 101)}, "", at(10), at(101)},
		"a heartbeat after children": {[]Record{announcing(Children, 20), heartbeat(50)}, "", at(10), at(20)},
		"a start beside this one": {
			[]Record{announcing(PartitionStart, 20)}, "announce 20s, last false", at(10), at(10),
		},
		"a start that was passed": {[]Record{announcing(PartitionStart, 9)}, "", at(10), at(10)},
		"a move":                  {[]Record{{Kind: Move, Time: at(20)}}, "leave; move", at(20), at(20)},
	} {
		w, calls := newWitness(), ""
		for _, r := range c.records {
			calls = w.mustTake(t, r)
		}
		require.Equal(t, c.want, calls, name)
		require.Equal(t, c.position, w.Position.Time, name)
		require.Equal(t, c.end, w.EndedAt(), name)
	}
}

func TestAQueryThatResumesInATieDeliversOnlyWhatIsNew(t *testing.T) {
	w := newWitness()
	w.mustTake(t, data(20, 1))
	w.begin()
	require.Empty(t, w.mustTake(t, data(20, 1)))
	require.Equal(t, "data", w.mustTake(t, data(20, 2)))
}

func TestOnlyARecordPastTheEndEndsThePartition(t *testing.T) {
	for _, last := range []Record{data(101, 2), heartbeat(100)} {
		w := newWitness()
		require.Equal(t, "leave; data", w.mustTake(t, data(100, 1)))
		calls, err := w.take(last)
		require.ErrorIs(t, err, errEnded)
		require.Equal(t, "leave", calls)
		require.Equal(t, at(100).Add(1), w.Position.Time)
	}
}

func TestARecordOutOfOrderStopsThePartitionBeforeIt(t *testing.T) {
	w := newWitness()
	w.mustTake(t, data(20, 1))
	before := w.Position
	_, err := w.take(data(15, 2))
	var stop *Stop
	require.ErrorAs(t, err, &stop)
	require.Equal(t, Disordered, stop.Cause)
	require.Equal(t, before, w.Position)
}

func TestAShutGateKeepsThePositionAtItsTimeButLetsThatTimesRecordsPass(t *testing.T) {
	w := newWitness()
	w.mustTake(t, Record{Kind: Move, Time: at(20)})
	w.gate = errors.New("shut")
	require.Equal(t, "data", w.mustTake(t, data(20, 1)))
	for _, later := range []Record{data(21, 2), heartbeat(20), data(101, 3)} {
		_, err := w.take(later)
		require.ErrorIs(t, err, w.gate)
		require.Equal(t, at(20), w.Position.Time)
	}
}
