package shape

import (
	"bytes"
	"slices"
	"time"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/jsonscan"
)

// This file is source.wholeRows.

// fill makes a partial change whole, or asks for the row that it takes. If the source has
// forgotten the commit, it takes the present row and says so. With no such row, the change stays partial.
func (d *decision) fill(w *work) {
	switch {
	case d.after == nil:
		d.readRow(&d.after, d.CommitTime)
		return
	case !d.after.isForgotten():
		d.fillFrom(w, d.after)
	case d.replica && !d.mustFill: // it has the rest of the row already
	case d.present == nil:
		d.readRow(&d.present, time.Time{})
		return
	case d.present.Err == nil && d.isStillChosen(w):
		d.fillFrom(w, d.present)
		if !d.Partial {
			d.FilledAt = d.present.Row.CommitTime
		}
	}
	if d.Partial {
		d.Op = tideline.Update // though its row may have just entered the filter
	}
}

// HasMissed reports whether [Shape.Decide] could not give all these changes their rows as of their commits.
func (s *Shape) HasMissed(decided []tideline.Change) bool {
	for i := 0; s != nil && i < len(decided); i++ {
		if decided[i].Partial && s.fills || !decided[i].FilledAt.IsZero() {
			return true
		}
	}
	return false
}

// isStillChosen is false if the present row has values that the filter keeps back.
func (d *decision) isStillChosen(w *work) bool {
	if d.table.filter == nil {
		return true
	}
	matches, _ := d.table.filter.matches(w, &d.present.Row, d.present.Row.New) // a failure is no match
	return matches
}

func (d *decision) fillFrom(w *work, found *Found) {
	row := found.Row
	if row.Op == tideline.Delete {
		return
	}
	d.err = d.shape.mask(w, d.table, &row, nil)
	d.New = union(d.New, row.New)
	d.Columns = withColumns(withColumns(found.Delivered, row.Columns), d.Columns)
	d.Partial = false
}

// withColumns returns all itself if that has the others, so that changes share it.
func withColumns(all, others []tideline.Column) []tideline.Column {
	for _, column := range others {
		i := slices.IndexFunc(all, func(c tideline.Column) bool { return c.Name == column.Name })
		if i < 0 {
			all = append(slices.Clip(all), column)
		} else if all[i] != column {
			all = slices.Clone(all)
			all[i] = column
		}
	}
	return all
}

// union returns the members of both in order of name, as Spanner has them. The written ones win.
func union(written, read tideline.Values) tideline.Values {
	type member struct{ name, value []byte }
	var members []member
	for _, values := range []tideline.Values{written, read} {
		for name, value := range jsonscan.Members(values) {
			members = append(members, member{bytes.Clone(name), value})
		}
	}
	slices.SortStableFunc(members, func(a, b member) int { return bytes.Compare(a.name, b.name) })
	members = slices.CompactFunc(members, func(a, b member) bool { return bytes.Equal(a.name, b.name) })
	b := append(make([]byte, 0, len(written)+len(read)+len("{}")), '{')
	for i, m := range members {
		if i > 0 {
			b = append(b, ',')
		}
		b, _ = jsontext.AppendQuote(b, m.name) // it came as JSON
		b = append(append(b, ':'), m.value...)
	}
	return append(b, '}')
}
