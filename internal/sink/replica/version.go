// Package replica decides what a replica writes: which changes are newer
// than a stored row, what they add up to, and when the row must be read from
// the source. It does no I/O of its own.
package replica

import (
	"errors"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// TombstoneDays is how long the version of a deleted row is kept, counted from
// when it was written. A change stream retains at most 30 days.
const TombstoneDays = 35

// TombstoneLife is [TombstoneDays] as a duration.
const TombstoneLife = TombstoneDays * 24 * time.Hour

// A Version says which changes a stored row already reflects: all before Time,
// and those in Applied at Time. It never goes back. The zero Version is that
// of a key that was never written.
type Version struct {
	Time    time.Time
	Applied Applied
}

// Applied is a set of change IDs, in a form that any target can store.
type Applied string

// A read at a time reflects every commit at that time, whatever its ID.
// Escaping keeps an ID from being spelled like this.
const everything Applied = "*"

func (a Applied) has(id string) bool {
	return a == everything || slices.Contains(strings.Split(string(a), " "), url.QueryEscape(id))
}

// Advance returns the version after c, and whether c is to be applied.
func (v Version) Advance(c *tideline.Change) (Version, bool) {
	switch order := c.CommitTime.Compare(v.Time); {
	case order < 0:
		return v, false
	case c.Snapshot:
		// Writing the same read again is harmless, and mends a damaged row.
		return Version{c.CommitTime, everything}, true
	case order > 0:
		return Version{c.CommitTime, Applied(url.QueryEscape(c.ID))}, true
	case v.Applied.has(c.ID):
		return v, false
	default:
		return Version{v.Time, v.Applied + " " + Applied(url.QueryEscape(c.ID))}, true
	}
}

// String returns the time to the nanosecond, a space, and the applied IDs.
func (v Version) String() string {
	return v.Time.UTC().Format(time.RFC3339Nano) + " " + string(v.Applied)
}

// ParseVersion reads what [Version.String] writes.
func ParseVersion(text string) (Version, error) {
	stamp, applied, found := strings.Cut(text, " ")
	at, err := time.Parse(time.RFC3339Nano, stamp)
	if err == nil && !found {
		err = errors.New("no change IDs")
	}
	if err != nil {
		return Version{}, sink.BadChange(err, "the row's version record in the target is damaged; delete the record")
	}
	return Version{at, Applied(applied)}, nil
}
