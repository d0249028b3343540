package replica

import (
	"context"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
)

// Renamed is an [Attempt]'s error for changes under a table's former name, which the
// target no longer has. They are in no order with the changes under the new name, so
// [Rules.Apply] writes their rows as the source has them.
type Renamed schema.Rename

func (*Renamed) Error() string { return "a change has its table's former name" }

func (r Rules) readRenamed(ctx context.Context, changes []tideline.Change, table *Renamed) ([]tideline.Change, error) {
	var keys []tideline.Key
	var others []tideline.Change
	seen := make(map[string]bool)
	for _, c := range changes {
		if c.Table != table.From {
			others = append(others, c)
		} else if !seen[c.Key.String()] {
			seen[c.Key.String()] = true
			keys = append(keys, c.Key)
		}
	}
	rows, err := r.Read(ctx, table.To, keys, r.readTime(changes))
	return slices.Concat(rows, others), err
}

// readTime is when the rows that a write lacks are read: zero, for now, unless it is of whole transactions.
func (r Rules) readTime(changes []tideline.Change) time.Time {
	if !r.env.Atomic(changes) {
		return time.Time{}
	}
	return changes[len(changes)-1].CommitTime
}
