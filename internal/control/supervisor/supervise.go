// Package supervisor finds the work that has no workflow, and winds a pipeline's
// workflows down. It is the net under every other way of starting one.
//
// It keeps nothing: a survey says what shows no sign of life, and a [Launcher] whether
// that has a workflow. The detector's steps, the monitor and the commands call it.
package supervisor

import (
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/engine/write"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

const (
	// maxChecked bounds the failing keys that one pass asks Temporal about. Each pass draws others.
	maxChecked = 1000
	// A key that was visited this recently, beside the wait between its tries, is being looked after.
	keyGrace = 3 * time.Second
)

// Suspects is the work that shows no sign of life in the metadata database.
// Only this needs asking Temporal about, which keeps a quiet pass cheap.
type Suspects struct {
	pipeline string
	Shards   []int64
	// Of the healthy keys, only as many are suspects as the pipeline's limits allow a
	// workflow. The others may just be waiting for room.
	failing, healthy []protocol.Key
	hasMore          bool
}

// FindSuspects picks the suspects from a survey. With all, everything is one.
func FindSuspects(survey *metadata.Survey, all bool) Suspects {
	p := survey.Pipeline
	s := Suspects{pipeline: p.Pipeline}
	needed := make(map[int64]bool)
	for _, row := range survey.Partitions {
		// One that is still CREATED lies past the cursor, and is the pass's to start.
		isNew := row.State == metadata.Created && row.CreatedAt.After(p.Cursor)
		if row.State != metadata.Finished && !isNew {
			needed[p.ShardOf(row.ID)] = true
		}
	}
	needed[metadata.DrainerShard] = slices.ContainsFunc(survey.Keys, func(key metadata.KeyStatus) bool {
		return !p.HasWorkflow(key)
	})
	for _, shard := range survey.Shards {
		hasWork := needed[shard.Number] || shard.Partitions > 0
		needed[shard.Number] = hasWork && (all || !shard.IsAtWork(p, survey.At))
	}
	needed[protocol.AuditShard] = survey.Notes.Source.IsReplica && (all || !survey.Notes.Upkeep.IsAlive(survey.At))
	for _, number := range slices.Sorted(maps.Keys(needed)) {
		if needed[number] {
			s.Shards = append(s.Shards, number)
		}
	}
	s.addKeys(survey, all)
	return s
}

func (s *Suspects) addKeys(survey *metadata.Survey, all bool) {
	p := survey.Pipeline
	heldTables := metadata.HeldTables(survey.Keys)
	room, held := p.Settings.Limits.KeysInFlight, 0
	for _, key := range slices.SortedFunc(slices.Values(survey.Keys), metadata.OldestFirst) {
		_, tableIsHeld := heldTables[key.Table]
		grace := keyGrace
		switch {
		case !p.HasWorkflow(key):
			continue
		case key.Held && !tableIsHeld:
			held++
		case key.IsFailing() && !tableIsHeld: // or each pass of an outage would start more
			room--
		}
		if key.IsFailing() {
			grace += write.RetryDelay(key.ErrorClass, int(key.Failures))
		}
		switch {
		case !all && key.Origin != "" && survey.At.Sub(key.VisitedAt) < grace:
		case key.IsFailing():
			s.failing = append(s.failing, key.WorkflowKey())
		default:
			s.healthy = append(s.healthy, key.WorkflowKey())
		}
	}
	if held >= p.Settings.Limits.HeldKeys {
		room = 0
	}
	s.hasMore = room > 0 && len(s.healthy) > room
	s.healthy = s.healthy[:min(len(s.healthy), max(room, 0))]
}

// Any reports whether there is a suspect.
func (s Suspects) Any() bool { return len(s.Shards)+len(s.failing)+len(s.healthy) > 0 }

// FindOrphans returns the suspects that have no running workflow, and of the keys at most budget.
func FindOrphans(ctx context.Context, w Launcher, s Suspects, budget int) (protocol.Orphans, error) {
	rand.Shuffle(len(s.failing), func(i, j int) { s.failing[i], s.failing[j] = s.failing[j], s.failing[i] })
	keys := slices.Concat(s.healthy, s.failing[:min(len(s.failing), maxChecked)])
	var ids []string
	for _, shard := range s.Shards {
		ids = append(ids, protocol.ShardWorkflowID(s.pipeline, shard))
	}
	for _, key := range keys {
		ids = append(ids, protocol.KeyWorkflowID(s.pipeline, key))
	}
	running, err := w.Running(ctx, ids)
	if err != nil {
		return protocol.Orphans{}, err
	}
	shards := slices.DeleteFunc(s.Shards, func(n int64) bool {
		return running[protocol.ShardWorkflowID(s.pipeline, n)]
	})
	keys = slices.DeleteFunc(keys, func(key protocol.Key) bool {
		return running[protocol.KeyWorkflowID(s.pipeline, key)]
	})
	budget = max(budget, 0)
	more := len(keys) > budget || s.hasMore && len(keys) >= len(s.healthy)
	return protocol.Orphans{Shards: shards, Keys: keys[:min(len(keys), budget)], More: more}, nil
}

// KeyWorkflowID names the workflow of a key that has a queue.
func KeyWorkflowID(pipeline string, key metadata.KeyStatus) string {
	return protocol.KeyWorkflowID(pipeline, key.WorkflowKey())
}
