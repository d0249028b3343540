package shape

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/jsonscan"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// This file has the last word on a write's changes. It reads what they lack from the
// source, in rounds: each change names the one row that it needs next, and all are read at once.

// A History reads rows of the source, unshaped. It returns a Found for each Want.
type History func(context.Context, []Want) []Found

// A Want asks for a change's row at a time, or now if that is zero.
type Want struct {
	Change *tideline.Change
	At     time.Time
	// Has names columns that need not be read. With OnlyInputs, only the conditions' are.
	Has        []string
	OnlyInputs bool
}

// A Found is a row, which is a delete if it does not exist.
type Found struct {
	Row tideline.Change
	// Delivered has all the table's columns at the time, as a sink gets them.
	Delivered []tideline.Column
	Err       error
}

// ErrForgotten is a [History]'s error for a time that the source no longer keeps.
var ErrForgotten = errors.New("the change lacks the plain value of a column that the expression reads, " +
	"and is older than the source's version_retention_period")

func (f *Found) isForgotten() bool {
	return f != nil && (errors.Is(f.Err, ErrForgotten) || errors.Is(f.Err, schema.ErrNoTable))
}

// Decide judges the undecided changes under this shape, fills those that are to be whole,
// and returns what is to be written. It does not modify its input. If a condition
// fails, the error joins a [tideline.BadChange] for each such change.
func (s *Shape) Decide(
	ctx context.Context, changes []tideline.Change, replica bool, history History,
) ([]tideline.Change, error) {
	var decisions []*decision
	for i := range changes {
		if c := &changes[i]; IsUndecided(c) || c.Partial && s != nil && s.fills {
			decisions = append(decisions, s.newDecision(i, *c, replica))
		}
	}
	if decisions == nil {
		return changes, nil
	}
	for open := slices.Clone(decisions); len(open) > 0; {
		open = s.advance(ctx, open, history)
	}

	var refusals sink.Refusals
	decided := make([]tideline.Change, 0, len(changes))
	copied := 0
	for _, d := range decisions {
		if err := refusals.Add(d.err); err != nil {
			return nil, err
		}
		decided = append(decided, changes[copied:d.place]...)
		copied = d.place + 1
		if d.keep {
			decided = append(decided, *d.Change)
		} else {
			PassLast(decided, d.Change)
		}
	}
	if err := refusals.Err(); err != nil {
		return nil, err
	}
	return append(decided, changes[copied:]...), nil
}

// advance makes one round of reads, and returns the decisions that have asked for one.
func (s *Shape) advance(ctx context.Context, open []*decision, history History) []*decision {
	if s == nil { // the conditions are gone
		for _, d := range open {
			d.Columns = unmarked(d.Columns)
		}
		return nil
	}
	w := s.works.Get().(*work)
	defer s.release(w)
	var waiting []*decision
	var wants []Want
	for _, d := range open {
		d.advance(w)
		if d.next != nil {
			waiting = append(waiting, d)
			wants = append(wants, d.want)
		}
	}
	if wants == nil {
		return nil
	}
	for i, found := range history(ctx, wants) {
		d := waiting[i]
		*d.next = &found
		if found.Err != nil && !found.isForgotten() {
			d.err = sink.InChange(d.ID, found.Err)
		}
	}
	return waiting
}

// A decision is one change on its way through [Shape.Decide].
type decision struct {
	event
	shape   *Shape
	place   int
	replica bool
	// present is the row as it is now, for a commit that the source has forgotten.
	present *Found
	// next is where the row that is wanted goes. It is nil once the decision is made.
	next **Found
	want Want

	isUndecided, mustFill bool
	keep                  bool
	err                   error
}

func (s *Shape) newDecision(place int, c tideline.Change, replica bool) *decision {
	d := &decision{shape: s, place: place, replica: replica, keep: true, isUndecided: IsUndecided(&c)}
	if d.isUndecided {
		c.Op = c.Op[len(undecidedPrefix):]
	}
	d.event = event{Change: &c, table: s.table(c.Table), isShaped: true}
	if d.table == nil {
		d.table = new(table)
	}
	return d
}

func (d *decision) advance(w *work) {
	d.next = nil
	if d.isUndecided && d.err == nil {
		d.judge(w)
	}
	if !d.isUndecided && d.err == nil && d.keep && d.Partial && (d.mustFill || d.shape.fills) {
		d.fill(w)
	}
}

// readRow asks for what the change lacks of its row. That includes the inputs whose values it has masked.
func (d *decision) readRow(into **Found, at time.Time) {
	d.next, d.want = into, Want{Change: d.Change, At: at}
	inputs := d.table.inputs()
	for member := range jsonscan.Members(d.New) {
		name := string(member)
		if _, isPlain := d.own(name); isPlain && !at.IsZero() || !schema.Among(inputs, name) {
			d.want.Has = append(d.want.Has, name)
		}
	}
}

func (d *decision) judge(w *work) {
	seen := d.event
	if d.present != nil {
		seen.after = d.present
	}
	judged := *d.Change
	keep, failure := d.filterRow(w, &seen, &judged)
	if failure == nil && keep && d.table.when != nil {
		keep, failure = d.table.when.judge(w, &seen, afterIt)
	}
	lacksRow, lacksOld := errors.Is(failure, errLacksRow), errors.Is(failure, errLacksOld)
	switch {
	case failure == nil:
		*d.Change = judged
		d.Columns = unmarked(d.Columns)
		d.keep, d.isUndecided = keep, false
	case lacksRow && d.after == nil:
		d.readRow(&d.after, d.CommitTime)
	case lacksRow && d.after.isForgotten() && d.replica && d.present == nil:
		// The row's later changes follow, and the last of them leaves it like this.
		d.readRow(&d.present, time.Time{})
	case lacksOld && d.before == nil:
		d.next = &d.before
		d.want = Want{Change: d.Change, At: d.CommitTime.Add(-time.Nanosecond), OnlyInputs: true}
	default:
		condition, _ := errors.AsType[*conditionError](failure)
		if lacksRow && seen.after.isForgotten() {
			condition.cause = seen.after.Err
		} else if lacksOld && seen.before.isForgotten() {
			condition.cause = seen.before.Err
		}
		d.err = d.table.refusal(d.Change, failure)
	}
}

// filterRow is [table.applyFilter] for an event. It converts judged, and not the event's change.
func (d *decision) filterRow(w *work, e *event, judged *tideline.Change) (keep bool, failure error) {
	f := d.table.filter
	if f == nil {
		return true, nil
	}
	if f.readsOnly(e.Key) {
		return f.judge(w, e, afterIt)
	}
	d.mustFill = true
	var matches bool
	if e.Op != tideline.Delete {
		matches, failure = f.judge(w, e, afterIt)
		if failure != nil {
			return false, failure
		}
	}
	before, failure := d.priorMatch(w, e)
	switch {
	case failure != nil:
		return false, failure
	case e.Op != tideline.Delete:
		return convertAtFilterEdge(judged, before, matches, d.replica), nil
	case before == unreported, before == unclear:
		judged.Old = nil // it may be of a row that was kept back
	}
	return before != unmatched, nil
}

// priorMatch fails only with a lack that another read may mend.
func (d *decision) priorMatch(w *work, e *event) (priorMatch, error) {
	if e.Op == tideline.Insert || d.present != nil {
		return unreported, nil
	}
	matched, failure := d.table.filter.judge(w, e, beforeIt)
	switch {
	case !isLack(failure):
		return priorMatchOf(matched, failure), nil
	case errors.Is(failure, errLacksRow) && d.after == nil:
		return unreported, failure
	case d.replica:
		return unreported, nil
	case errors.Is(failure, errLacksOld) && d.before == nil:
		return unreported, failure
	case d.shape.fills: // its readers keep each key's latest row, and would keep one that has left
		return unclear, nil
	default:
		return unreported, nil
	}
}
