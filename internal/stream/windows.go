package stream

import "time"

// A query of a MUTABLE_KEY_RANGE stream must have an end, so a partition is read
// in windows. Two rules for that end are known. The lenient one, which Apache
// Beam follows, is at most 30 minutes past the later of the start and now. The
// strict one, of Google's newer emulators, is at most 30 minutes past the start.
const (
	narrowWindow = 29 * time.Minute
	// wideWindow counts from this host's now, and leaves room for its clock to be wrong.
	wideWindow = 20 * time.Minute
)

// Window returns the end to give a query of such a stream, and whether only the lenient rule allows it.
func (q Query) Window(now time.Time, strict bool) (end time.Time, wide bool) {
	end = q.Start.Add(narrowWindow)
	switch {
	case !q.End.IsZero() && q.End.Before(end):
		return q.End, false
	case q.End.IsZero() && q.toPresent && !strict && end.Before(now):
		return now.Add(wideWindow), true
	default:
		return end, false
	}
}

// Windows takes one partition past windows in which nothing happened. The zero
// value is ready, and does nothing for queries that have no end.
//
// Spanner promises no heartbeat inside a range that is past. So an empty window
// just closes, which is also what a query does that closes early with records
// left. To take that for the window's end would lose them; never to do so would
// repeat the window for ever. A clean close therefore counts only as a last resort:
//
//   - Not if the query brought progress. The next one starts from there.
//   - Not if the end had yet to come when the query began. Heartbeats will.
//   - Not the first time. The next query asks for an end in the future, and so
//     for a record or a heartbeat as proof. Under the lenient rule that is the
//     whole story, and no close is ever trusted.
//   - Under the strict rule no proof can be had, and the same window is asked for
//     again. Records are lost only if both queries close early, with OK, before
//     their first new record. Google's own connectors trust a single close.
type Windows struct {
	began time.Time
	// empty is the end of the window that has closed empty once.
	empty time.Time
}

// Prepare must be called with each query before it is opened.
func (w *Windows) Prepare(q *Query, now time.Time) {
	w.began = now
	q.toPresent = q.Start.Add(narrowWindow).Equal(w.empty)
}

// Closed takes note of a query that closed cleanly before its partition ended.
// end is [Cursor.End], and progressed is whether it moved the caller's position.
// It reports whether the caller may go on as after a heartbeat at end.
func (w *Windows) Closed(end time.Time, progressed bool) bool {
	if progressed || end.IsZero() || !end.Before(w.began) {
		return false
	}
	again := end.Equal(w.empty)
	w.empty = end
	return again
}
