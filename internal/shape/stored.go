package shape

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// This file brings changes that were stored under other settings into a shape.

// withdrawn is the operation of a stored change of which later settings leave
// nothing. It only keeps its place in a queue.
const withdrawn tideline.Op = "withdrawn"

// Withdraw returns what stays in a queue of a change that is not to be delivered.
func Withdraw(c tideline.Change) tideline.Change {
	c.Op, c.New, c.Old = withdrawn, nil, nil
	return c
}

// IsWithdrawn reports whether c comes from [Withdraw]. No sink may get it.
func IsWithdrawn(c *tideline.Change) bool { return c.Op == withdrawn }

// A Record says what has been done to a stored change. Its values cannot: a token
// may look like a hash, and a NULL may be the row's own. Its JSON is stored.
type Record struct {
	// Masked names the columns, and paths into them, whose values are no longer plain.
	Masked []string `json:"masked,omitempty"`
	// Where stands for the condition that last judged the change.
	Where string `json:"where,omitempty"`
}

// Record returns the record of the changes that this shape makes of a table's.
func (s *Shape) Record(table string) (record Record) {
	t := s.table(table)
	if t == nil {
		return record
	}
	for _, r := range t.rules {
		if r.mask != omit && r.mask != within {
			record.Masked = append(record.Masked, string(r.column))
		}
	}
	for _, p := range t.paths {
		record.Masked = append(record.Masked, p.name)
	}
	if t.filter != nil {
		digest := sha256.Sum256([]byte(t.filter.text))
		record.Where = fmt.Sprintf("%x", digest[:8])
	}
	return record
}

// Reshape does to a stored change what its record lacks, and returns the new
// record. own is [Shape.Record] of its table. A change that a new condition cannot
// judge by itself comes out undecided.
func (s *Shape) Reshape(c tideline.Change, had, own Record, replica bool) (tideline.Change, Record, error) {
	t := s.table(c.Table)
	if t == nil || IsWithdrawn(&c) {
		return c, had, nil
	}
	w := s.works.Get().(*work)
	defer s.release(w)
	undecided := IsUndecided(&c)
	if undecided {
		paths := slices.DeleteFunc(slices.Clone(had.Masked), func(name string) bool {
			return schema.MaskedColumn(name) == name
		})
		had.Masked = append(markedNames(c.Columns), paths...)
		c.Op = c.Op[len(undecidedPrefix):]
	} else if own.Where != had.Where {
		c.Columns = marked(c.Columns, had.Masked)
		keep, failure := t.applyFilter(w, &c, replica)
		if failure == nil && !keep {
			c.Columns = unmarked(c.Columns)
			return Withdraw(c), had, nil
		}
		undecided = failure != nil
	}
	c.Columns = unmarked(c.Columns)
	if err := s.mask(w, t, &c, had.Masked); err != nil {
		return c, had, err
	}
	now := Record{Masked: slices.Clone(had.Masked), Where: own.Where}
	for _, name := range own.Masked {
		if !schema.Among(now.Masked, name) {
			now.Masked = append(now.Masked, name)
		}
	}
	if undecided {
		markUndecided(&c, now.Masked)
	}
	return c, now, nil
}

// Doubtful returns those of the named columns that this shape hashes, and in which the change has a value.
func (s *Shape) Doubtful(c *tideline.Change, names []string) (doubtful []string) {
	t := s.table(c.Table)
	for _, name := range names {
		hasValue := valueOf(c.New, name) != nil || valueOf(c.Old, name) != nil
		if hasValue && t != nil && t.maskOf([]byte(name)) == tideline.MaskHash {
			doubtful = append(doubtful, name)
		}
	}
	return doubtful
}

// Proven returns those of the named columns in which a change without a record has
// the hash of what the source holds, at the change's time or else now.
func (s *Shape) Proven(
	ctx context.Context, c *tideline.Change, names []string, history History,
) (proven []string, err error) {
	w := s.works.Get().(*work)
	defer s.release(w)
	for _, at := range []time.Time{c.CommitTime, c.CommitTime.Add(-time.Nanosecond), {}} {
		if len(proven) == len(names) {
			break
		}
		found := history(ctx, []Want{{Change: c, At: at}})[0]
		row, err := found.Row, found.Err
		if failure, ok := errors.AsType[*tideline.SinkError](err); ok && failure.Class == tideline.Transient {
			return nil, sink.Transient(err,
				"a row of table %q must be read to tell whether a stored change is masked, and that failed", c.Table)
		} else if err != nil {
			continue
		}
		if err := s.mask(w, s.table(c.Table), &row, nil); err != nil {
			return nil, err
		}
		for _, name := range names {
			hash := valueOf(row.New, name)
			same := bytes.Equal(hash, valueOf(c.New, name)) || bytes.Equal(hash, valueOf(c.Old, name))
			// An array of no values, or only NULLs, is its own hash.
			if same && bytes.ContainsRune(hash, '"') && !slices.Contains(proven, name) {
				proven = append(proven, name)
			}
		}
	}
	return proven, nil
}

// valueOf returns nil for a NULL too.
func valueOf(values tideline.Values, name string) []byte {
	if value := memberOf(values, name); !isNull(value) {
		return value
	}
	return nil
}
