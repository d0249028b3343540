package verify

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/metadata"
)

// repairsPerCommit keeps a commit far below Spanner's 80,000 mutations.
const repairsPerCommit = 200

// repair has the pipeline write the wrong rows again, through their keys'
// queues, and records in their verdicts how that went.
func (r *run) repair(ctx context.Context, verdicts []*verdict) error {
	wrong := slices.DeleteFunc(slices.Clone(verdicts), func(v *verdict) bool { return v.Kind == "" || v.Kind == Unchecked })
	if len(wrong) == 0 {
		return nil
	}
	suspects := make([]suspect, len(wrong))
	for i, v := range wrong {
		suspects[i] = v.suspect
	}
	if err := r.enqueue(ctx, suspects); err != nil {
		return fmt.Errorf("queue repairs: %w", err)
	}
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

func (r *run) enqueue(ctx context.Context, suspects []suspect) error {
	state, err := r.look(ctx)
	if err != nil {
		return err
	}
	if state.atRest() {
		return errors.New("the pipeline is no longer running")
	}
	for page := range slices.Chunk(suspects, repairsPerCommit) {
		entries := make([]metadata.Entry, len(page))
		for i, s := range page {
			entries[i] = repairEntry(state.Survey, s)
		}
		if err := r.Store.EnqueueRepairs(ctx, r.Pipeline, entries); err != nil {
			return err
		}
	}
	// Without the signal, the detector's next round finds the queues.
	_ = r.Detector.Wake(ctx)
	return nil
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
