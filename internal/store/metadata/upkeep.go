package metadata

import (
	"context"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/rowstore"
)

const upkeepFact = "upkeep"

// keeperSilence is longer than a look of the keeper's that times out, and the wait for the next.
const keeperSilence = 45 * time.Second

// Upkeep is what a replica's keeper tells status. It holds no row data.
type Upkeep struct {
	// At is when the keeper last said so, and LookedAt when it last found the target as it should be or owed.
	At       time.Time `json:"at,omitzero"`
	LookedAt time.Time `json:"lookedAt,omitzero"`
	// Trouble is why its last look failed, if it did.
	Trouble string `json:"trouble,omitempty"`
	// Mark is the least that the target's progress table must have.
	Mark int64 `json:"mark,omitempty"`
	// Misfit says what an operator must change in the target, for it to fit the source.
	Misfit  string   `json:"misfit,omitempty"`
	Notices []string `json:"notices,omitempty"`
	// Audits has a few tables: those with differences first, and then those longest unproved.
	Audits []protocol.TableAudit `json:"audits,omitempty"`
}

// IsAlive reports whether the keeper has shown a sign of life shortly before a time.
func (u Upkeep) IsAlive(at time.Time) bool { return at.Sub(u.At) < keeperSilence }

// ReplicaIsOwed reports whether a table of the replica is known to be wrong, or may be.
func (n Notes) ReplicaIsOwed() bool {
	differs := func(audit protocol.TableAudit) bool { return audit.Differing > 0 }
	return n.Source.OwedTables > 0 || slices.ContainsFunc(n.Upkeep.Audits, differs)
}

// UpkeepState returns what the last keeper has left for the next, or "".
func (s *Store) UpkeepState(ctx context.Context, pipeline string) (string, error) {
	return readLongFact(ctx, s.db.Snapshot(), pipeline, upkeepFact)
}

// SaveUpkeep stores that, and the keeper's notes.
func (s *Store) SaveUpkeep(ctx context.Context, term Term, state string, upkeep Upkeep) error {
	return s.fenced(ctx, term, func(ctx context.Context, txn rowstore.Txn) error {
		if err := updateNotes(ctx, txn, term.Pipeline, func(n *Notes) { n.Upkeep = upkeep }); err != nil {
			return err
		}
		return writeLongFact(txn, term.Pipeline, upkeepFact, state)
	})
}

// StartOverAdvice says what to do about a pipeline whose position the stream no longer retains.
func StartOverAdvice(pipeline string, isReplica bool) string {
	if isReplica {
		return "run `tideline resync " + pipeline + "`"
	}
	return "delete the pipeline and start it with `snapshot: true`"
}
