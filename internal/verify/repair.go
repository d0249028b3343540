package verify

import (
	"context"
	"fmt"
	"slices"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/metadata"
)

// repairsPerCommit keeps a commit far below Spanner's 80,000 mutations: a
// repair takes 24.
const repairsPerCommit = 200

// repair has the pipeline write the wrong rows again, each in its key's turn,
// and records in their verdicts how that went.
func (r *run) repair(ctx context.Context, verdicts []*verdict) error {
	wrong := slices.DeleteFunc(slices.Clone(verdicts), func(v *verdict) bool { return v.Kind == "" || v.Kind == Unchecked })
	if len(wrong) == 0 {
		return nil
	}
	var suspects []suspect
	for page := range slices.Chunk(wrong, repairsPerCommit) {
		survey, err := r.Store.Survey(ctx, r.Pipeline)
		if err != nil {
			return err
		}
		entries := make([]metadata.Entry, len(page))
		for i, v := range page {
			entries[i], suspects = repairEntry(survey, v.suspect), append(suspects, v.suspect)
		}
		if err := r.Store.EnqueueRepairs(ctx, r.Pipeline, entries); err != nil {
			return fmt.Errorf("queue repairs: %w", err)
		}
	}
	// Without the signal, the detector's next round finds the queues.
	_ = r.Detector.Wake(ctx)

	after, err := r.recheck(ctx, suspects)
	for i, v := range after {
		switch v.Kind {
		case "":
			wrong[i].Repaired = true
		case Unchecked:
			wrong[i].Reason = "the repair is queued, but " + v.Reason
		default:
			wrong[i].Reason = "still wrong after the repair; check that the pipeline runs, and look for a dead letter"
		}
	}
	return err
}

// repairEntry stamps a repair with the watermark. A queue's head must be no
// later than the changes behind it, or they would count as delivered.
func repairEntry(survey *metadata.Survey, s suspect) metadata.Entry {
	hash := survey.Pipeline.KeyHash(s.id)
	item := metadata.ItemOf(&tideline.Change{
		ID: "repair-" + hash, Table: s.table.Name, Key: s.key, Columns: s.table.KeyColumns(),
		Op: tideline.Update, Partial: true, New: tideline.Values("{}"), CommitTime: survey.Watermark(),
	})
	item.Repair = true
	return metadata.Entry{Hash: hash, Table: s.table.Name, KeyJSON: s.key.String(), Items: []metadata.Item{item}}
}
