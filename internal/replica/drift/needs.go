package drift

import (
	"context"
	"fmt"
	"slices"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"

	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/source"
)

// This file finds the tables of which a replica needs a backfill.

// A cause is one reason for a backfill.
type cause struct {
	reason string
	// surplus is [Need.Surplus]. Any other cause is void for an empty table.
	surplus bool
	since   time.Time
}

const remade = "it was dropped and made again"

func (r *review) findNeeds(ctx context.Context, next *Baseline, statements []source.Statement, moves []Move) error {
	logged := r.loggedCauses(*next, statements)
	next.CopiedWithout = r.earlyCopies(*next, logged)
	for _, m := range moves {
		if slices.ContainsFunc(r.last.Moves, func(old Move) bool { return old.same(m) && old.At.Equal(m.At) }) {
			continue
		}
		for _, name := range []string{spelling(r.last.Tables, m.From), spelling(r.last.Tables, m.To)} {
			if len(r.last.Tables[name].Delivered) > 0 {
				logged[name] = append(logged[name], cause{"a rename has given its name to another table", true, m.At})
			}
		}
	}
	for name, t := range next.Tables {
		if len(t.Delivered) == 0 {
			continue
		}
		causes := slices.DeleteFunc(append(r.causes(name, t), logged[name]...), func(c cause) bool {
			return !c.since.After(t.FilledAt)
		})
		if len(causes) == 0 {
			continue
		}
		hasRows, err := r.db.HasRows(ctx, name)
		if spanner.ErrCode(err) == codes.PermissionDenied {
			hasRows = true
		} else if err != nil {
			return fmt.Errorf("table %q: %w", name, err)
		}
		for _, c := range causes {
			if hasRows || c.surplus {
				t.Need = t.Need.with(c)
			}
		}
		next.Tables[name] = t
	}
	return nil
}

func (n Need) with(c cause) Need {
	if !slices.Contains(n.Reasons, c.reason) {
		n.Reasons = append(slices.Clip(n.Reasons), c.reason)
	}
	n.Surplus = n.Surplus || c.surplus
	if c.since.After(n.Since) {
		n.Since = c.since
	}
	return n
}

// causes compares a delivered table with the last baseline's.
func (r *review) causes(name string, t Table) []cause {
	old, known := r.last.Tables[name]
	copied := len(old.Delivered)+len(old.Former) > 0
	one := func(reason string, surplus bool) []cause { return []cause{{reason, surplus, r.outline.At}} }
	switch {
	case r.last.Destination != "" && r.last.Destination != builtin.Destination(r.settings.Sink):
		return one("the pipeline was moved to another destination", true)
	case !known && r.last.ForAll && r.outline.ForAll && !r.anyVanished():
		return nil // it is new, so the stream has all of its rows
	case !known, !old.Left.IsZero() && !copied:
		return one("it joined the stream with rows in it", false)
	case copied && (old.Dropped || !slices.Equal(old.Key, t.Key)):
		return one(remade, true)
	case !old.Left.IsZero():
		return one("it was out of the stream for a while", true)
	case len(old.Delivered) == 0:
		return one("source.tables now lets it through", copied)
	}
	var causes []cause
	for _, reason := range append(settingsReasons(old, t), r.columnReasons(name, old, t)...) {
		// A new filter also drops the deletes, still unread, of rows that only the old one let in.
		causes = append(causes, one(reason, reason == whereField+" changed")...)
	}
	return causes
}

// anyVanished reports whether a new table may be an old one, renamed.
func (r *review) anyVanished() bool {
	for name, t := range r.last.Tables {
		if _, exists := r.outline.Tables[name]; !exists && t.Left.IsZero() {
			return true
		}
	}
	return false
}

func settingsReasons(old, t Table) (reasons []string) {
	refiltered := slices.ContainsFunc(t.Watched, func(column string) bool {
		return slices.Contains(old.Watched, column) && !slices.Contains(old.Withheld, column) &&
			slices.Contains(old.Delivered, column) != slices.Contains(t.Delivered, column)
	})
	for field, changed := range map[string]bool{
		columnsField: refiltered, whereField: old.Form.Where != t.Form.Where, maskField: old.Form.Mask != t.Form.Mask,
		"sink.rename": old.Form.Rename != t.Form.Rename, "sink.naming": old.Form.Naming != t.Form.Naming,
	} {
		if changed {
			reasons = append(reasons, field+" changed")
		}
	}
	slices.Sort(reasons)
	return reasons
}

func (r *review) columnReasons(name string, old, t Table) (reasons []string) {
	for _, column := range t.Delivered {
		switch {
		case r.wasWithheld(name, old, column):
			reasons = append(reasons, "column "+column+" was withheld")
		case slices.Contains(old.Watched, column):
		case !old.Whole || !t.Whole:
			reasons = append(reasons, "column "+column+" is newly watched")
		case slices.Contains(old.Former, column):
			reasons = append(reasons, addedAgain(column))
		case r.last.Emulated && slices.Contains(r.outline.Tables[name].Defaulted, column):
			reasons = append(reasons, addedWithDefault(column))
		}
	}
	return reasons
}

// wasWithheld is also true of a column that came and was let through between two reviews.
func (r *review) wasWithheld(name string, old Table, column string) bool {
	return old.Form.Mask != "" && !old.Form.PassesNew && !r.last.clears(name, column)
}

func addedAgain(column string) string { return "column " + column + " was dropped and added again" }

func addedWithDefault(column string) string { return "column " + column + " was added with a default" }
