package drift

import (
	"cmp"
	"context"
	"errors"
	"regexp"
	"slices"
	"strings"

	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline/internal/source"
)

// The statements whose effect a later one can hide from a comparison of schemas.
// Each captures a table and then, if it has one, a column.
var (
	dropTable  = regexp.MustCompile(`(?i)^DROP TABLE (?:IF EXISTS )?([\w.]+)`)
	dropColumn = regexp.MustCompile(`(?i)^ALTER TABLE (?:IF EXISTS )?(?:ONLY )?([\w.]+) DROP (?:COLUMN )?(\w+)$`)
	addDefault = regexp.MustCompile(
		`(?i)^ALTER TABLE (?:IF EXISTS )?(?:ONLY )?([\w.]+) ADD (?:COLUMN )?(?:IF NOT EXISTS )?(\w+) .*\bDEFAULT\b`)
)

// listStatements returns those since the last review, oldest first and in one spelling,
// and notes in next how far they are known. A failure leaves them to a later review.
func (r *review) listStatements(ctx context.Context, next *Baseline) (statements []source.Statement) {
	ctx, cancel := context.WithTimeout(ctx, source.ListTimeout)
	defer cancel()
	all, err := r.db.Statements(ctx)
	next.Blind = errors.Is(err, source.ErrMayNotList) || errors.Is(err, source.ErrLongList)
	if next.Blind {
		next.Unlisted = err.Error()
	} else if err != nil {
		next.Unlisted = "listing the source's schema changes has failed (" + status.Code(err).String() + ")"
	}
	// A new pipeline that starts in the past meets the names that tables had then.
	since := cmp.Or(r.last.Through, r.settings.Source.Start.Resolve(r.outline.At), r.outline.At)
	whole := err == nil
	for _, s := range all {
		s = s.Plain()
		if s.At.IsZero() && len(s.Renames()) > 0 { // it may have committed, and not say so yet
			whole = false
		}
		if s.At.After(since) && !s.At.After(r.outline.At) {
			statements = append(statements, s)
		}
	}
	slices.SortStableFunc(statements, func(a, b source.Statement) int { return a.At.Compare(b.At) })
	if n := len(statements); n > 0 && statements[n-1].At.After(next.Through) {
		next.Through = statements[n-1].At
	}
	r.noteTwins(next, whole)
	return statements
}

// noteTwins moves Seen only for a pipeline that waits for it, so that others store nothing.
func (r *review) noteTwins(next *Baseline, listIsWhole bool) {
	if accepts(r.settings.Source, r.outline.At) {
		return
	}
	likenesses := r.likenesses(next.Tables)
	for _, name := range sortedKeys(next.Tables) {
		unsettled := !listIsWhole && !next.Blind && slices.Contains(r.last.Twins, name)
		if len(next.Tables[name].Delivered) > 0 && (likenesses[name].twin || unsettled) {
			next.Twins = append(next.Twins, name)
		}
	}
	if len(next.Twins) == 0 {
		return
	}
	next.Seen = r.last.Seen
	if listIsWhole {
		next.Seen = r.outline.At
	}
}

// loggedCauses finds what was done and undone between two reviews, such as a
// table dropped and made again at once.
func (r *review) loggedCauses(next Baseline, statements []source.Statement) map[string][]cause {
	causes := make(map[string][]cause)
	for _, s := range statements {
		for name, t := range next.Tables {
			if reason := r.reasonIn(s.Text, name, t); reason != "" {
				causes[name] = append(causes[name], cause{reason, reason == remade, s.At})
			}
		}
	}
	return causes
}

// reasonIn returns "" for a statement that leaves the table's replica right.
func (r *review) reasonIn(statement, name string, t Table) string {
	if len(r.last.Tables[name].Delivered) == 0 || !strings.Contains(strings.ToLower(statement), strings.ToLower(name)) {
		return ""
	}
	if m := dropTable.FindStringSubmatch(statement); m != nil && strings.EqualFold(m[1], name) {
		return remade
	}
	delivered := func(pattern *regexp.Regexp) (string, bool) {
		m := pattern.FindStringSubmatch(statement)
		if m == nil || !strings.EqualFold(m[1], name) {
			return "", false
		}
		i := slices.IndexFunc(t.Delivered, func(column string) bool { return strings.EqualFold(column, m[2]) })
		if i < 0 {
			return "", false
		}
		return t.Delivered[i], true
	}
	if column, ok := delivered(dropColumn); ok {
		return addedAgain(column)
	}
	if column, ok := delivered(addDefault); ok && r.last.Emulated {
		return addedWithDefault(column)
	}
	return ""
}
