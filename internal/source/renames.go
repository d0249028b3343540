package source

import (
	"context"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline/internal/schema"
)

// ListTimeout keeps a slow admin API from holding up whoever lists statements.
const ListTimeout = 3 * time.Second

// Each of these captures an old name and a new one.
var (
	renamePair  = regexp.MustCompile(`(?i)(?:^RENAME TABLE|,) ?([\w.]+) TO ([\w.]+)`)
	alterRename = regexp.MustCompile(
		`(?i)(?:^|, ?)ALTER TABLE (?:IF EXISTS )?(?:ONLY )?([\w.]+) RENAME (?:WITH SYNONYM )?TO ([\w.]+)`)
)

var unquoted = strings.NewReplacer("`", "", `"`, "", "public.", "")

// Plain returns the statement on one line, without quotes or the default schema.
func (s Statement) Plain() Statement {
	s.Text = unquoted.Replace(strings.Join(strings.Fields(s.Text), " "))
	return s
}

// Renames returns those of a plain statement, in order.
func (s Statement) Renames() (renames []schema.Rename) {
	pattern := alterRename
	if strings.HasPrefix(strings.ToUpper(s.Text), "RENAME TABLE ") {
		pattern = renamePair
	}
	for _, names := range pattern.FindAllStringSubmatch(s.Text, -1) {
		renames = append(renames, schema.Rename{From: names[1], To: names[2], At: s.At})
	}
	return renames
}

// Renames implements [sink.Source].
func (d *Database) Renames(ctx context.Context) []schema.Rename {
	ctx, cancel := context.WithTimeout(ctx, ListTimeout)
	defer cancel()
	statements, _ := d.Statements(ctx) // a review reports the failure
	var steps []schema.Rename
	for _, s := range statements {
		if s.At.IsZero() { // it may have committed, and not say so yet
			s.At = time.Now()
		}
		steps = append(steps, s.Plain().Renames()...)
	}
	slices.SortStableFunc(steps, func(a, b schema.Rename) int { return a.At.Compare(b.At) })

	var renames []schema.Rename
	for _, step := range steps {
		renames = slices.DeleteFunc(renames, func(r schema.Rename) bool { return r.From == step.From })
		for i := range renames {
			if renames[i].To == step.From {
				renames[i].To = step.To
			}
		}
		renames = append(renames, step)
	}
	return renames
}
