package verify

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/replica/snapshot"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// One task repairs this many rows, or as many as weigh repairBytes.
const repairRows, repairBytes = 2000, 4 << 20

// repair has the pipeline copy the wrong rows again, and records in their
// verdicts how that went.
func (r *run) repair(ctx context.Context, verdicts []*verdict) error {
	wrong := slices.DeleteFunc(slices.Clone(verdicts), func(v *verdict) bool {
		return v.Kind == "" || v.Kind == Unchecked || r.spares(v)
	})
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
			wrong[i].Reason = "still wrong after the repair; check that the pipeline runs, " +
				"and look for a dead letter, or for something else that writes to the replica"
		}
	}
	return err
}

func (r *run) enqueue(ctx context.Context, suspects []suspect) error {
	state, err := r.readState(ctx)
	if err != nil {
		return err
	}
	if state.atRest() {
		return errors.New("the pipeline is no longer running")
	}
	byTable := make(map[string][]suspect)
	for _, s := range suspects {
		byTable[s.table.Name] = append(byTable[s.table.Name], s)
	}
	for table, suspects := range byTable {
		for _, page := range replica.Split(suspects, repairBytes, func(s suspect) int {
			return max(s.size, len(s.id), repairBytes/repairRows)
		}) {
			keys := make([]tideline.Key, len(page))
			for i, s := range page {
				keys[i] = s.key
			}
			task := snapshot.RepairTask(table, keys, state.At)
			err := r.Store.AddTasks(ctx, state.Pipeline.Term, []metadata.Announcement{task}, func(*metadata.Notes) {})
			if err != nil {
				return err
			}
		}
	}
	// Without the signal, the detector's next pass finds the tasks.
	_ = r.Detector.Wake(ctx)
	return nil
}
