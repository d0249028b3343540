package supervisor

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// maxChecked bounds the partitions, and apart from them the sick keys,
	// that one pass asks Temporal about. Each pass draws others.
	maxChecked = 1000
	// A key that was visited this recently is being looked after. So is one whose
	// workflow may just be waiting between two attempts.
	keyGrace    = 3 * time.Second
	longestWait = 20 * time.Second
	// Outside `workflow`, the drainer retries held keys in bulk. The oldest of them
	// also get a workflow each, as their page and their timer, a few in each pass.
	mostKeyPages  = 200
	keyPagesAPass = 20
)

// Suspects is the work that shows no sign of life in the metadata database.
// Only this needs asking Temporal about, which keeps a quiet pass cheap.
type Suspects struct {
	pipeline   string
	partitions []string
	shards     []int64
	// sick keys are held or failing.
	sick, healthy []metadata.KeyStatus
	// room is how many healthy keys the pipeline's limits allow a workflow, and
	// sickRoom how many sick ones a pass may give one.
	room, sickRoom int
}

// FindSuspects picks the suspects from a survey. With all, everything is one.
func FindSuspects(survey *metadata.Survey, all bool) Suspects {
	p := survey.Pipeline
	s := Suspects{pipeline: p.Pipeline, sickRoom: maxChecked}
	// A reader commits at least once a heartbeat interval.
	silence := 2*time.Duration(p.Settings.Source.HeartbeatInterval) + keyGrace
	needed := make(map[int64]bool)
	for _, row := range survey.Partitions {
		switch {
		// One that is still CREATED lies past the cursor, and is the pass's to start.
		case row.State == metadata.Finished || row.State == metadata.Created && row.CreatedAt.After(p.Cursor):
		case p.NeedsShard(row):
			needed[p.ShardOf(row.ID)] = true
		case all || row.Lease == 0 || survey.At.Sub(row.CheckpointAt.Time) > silence:
			s.partitions = append(s.partitions, row.ID)
		}
	}
	needed[metadata.DrainerShard] = s.addKeys(survey, all)
	for _, shard := range survey.Shards {
		needed[shard.Number] = (needed[shard.Number] || shard.Partitions > 0) && (all || !IsAtWork(p, shard, survey.At))
	}
	for number, isNeeded := range needed {
		if isNeeded {
			s.shards = append(s.shards, number)
		}
	}
	slices.Sort(s.shards)
	return s
}

// IsAtWork reports whether a shard has shown a sign of life within failoverTimeout before a time.
func IsAtWork(p *metadata.Pipeline, shard metadata.Shard, at time.Time) bool {
	return shard.Lease != 0 && at.Sub(shard.CheckpointAt) <= time.Duration(p.Settings.FailoverTimeout)
}

// addKeys reports whether the queues need the drainer.
func (s *Suspects) addKeys(survey *metadata.Survey, all bool) (drainer bool) {
	p := survey.Pipeline
	limits, held, heldTables := p.Settings.Limits, 0, metadata.HeldTables(survey.Keys)
	if s.room = limits.KeysInFlight; p.IsSharded() {
		s.room, s.sickRoom = 0, keyPagesAPass
	}
	keys := slices.SortedFunc(slices.Values(survey.Keys), func(a, b metadata.KeyStatus) int {
		return cmp.Or(a.Oldest.Compare(b.Oldest), cmp.Compare(a.Hash, b.Hash))
	})
	sick := 0
	for _, key := range keys {
		_, tableIsHeld := heldTables[key.Table]
		isSick, grace := key.Held || key.Failures > 0, keyGrace
		if drainer = drainer || key.IsTable() || p.IsSharded(); key.IsTable() || tableIsHeld && (p.IsSharded() || !isSick) {
			continue
		}
		if isSick {
			sick, grace = sick+1, grace+wait.Backoff(int(key.Failures), 250*time.Millisecond, longestWait)
		}
		if key.Held && !tableIsHeld {
			held++
		} else if isSick && !tableIsHeld { // or each pass of an outage would start more
			s.room = max(s.room-1, 0)
		}
		switch {
		case !all && key.PartitionID != "" && survey.At.Sub(key.VisitedAt) < grace:
		case isSick && (!p.IsSharded() || sick <= mostKeyPages):
			s.sick = append(s.sick, key)
		case !isSick && !p.IsSharded():
			s.healthy = append(s.healthy, key)
		}
	}
	if held >= limits.HeldKeys {
		s.room = 0
	}
	return drainer || len(s.healthy) > limits.KeysInFlight
}

// Any reports whether there is a suspect.
func (s Suspects) Any() bool { return len(s.partitions)+len(s.shards)+len(s.sick)+len(s.healthy) > 0 }

// Shards returns the shards that have work and show no sign of life.
func (s Suspects) Shards() []int64 { return s.shards }

// FindOrphans returns up to budget of the suspects that have no running workflow.
func FindOrphans(ctx context.Context, w Launcher, s Suspects, budget int) (orphans protocol.Orphans, err error) {
	// Healthy keys may only be waiting for room under the cap. Checking just the
	// oldest keeps supervision under the cap too.
	partitions, sick, healthy := sample(s.partitions), sample(s.sick), s.healthy[:min(len(s.healthy), s.room)]
	var ids []string
	for _, shard := range s.shards {
		ids = append(ids, protocol.ShardWorkflowID(s.pipeline, shard))
	}
	for _, id := range partitions {
		ids = append(ids, protocol.PartitionWorkflowID(s.pipeline, id))
	}
	for _, key := range slices.Concat(sick, healthy) {
		ids = append(ids, KeyWorkflowID(s.pipeline, key))
	}
	running, err := w.Running(ctx, ids)
	if err != nil {
		return orphans, err
	}
	// isOrphan must be asked about the suspects in the order of ids.
	isOrphan := func(wanted bool) bool {
		id := ids[0]
		if ids = ids[1:]; running[id] || !wanted {
			return false
		}
		orphans.More, budget = orphans.More || budget <= 0, budget-1
		return budget >= 0
	}
	orphans.Shards = slices.DeleteFunc(slices.Clone(s.shards), func(int64) bool { return !isOrphan(true) })
	orphans.Partitions = slices.DeleteFunc(partitions, func(string) bool { return !isOrphan(true) })
	for i, key := range slices.Concat(sick, healthy) {
		if isOrphan(i >= len(sick) || len(orphans.Keys) < s.sickRoom) {
			orphans.Keys = append(orphans.Keys, protocol.Key{Table: key.Table, Hash: key.Hash})
		}
	}
	return orphans, nil
}

func sample[T any](all []T) []T {
	if len(all) > maxChecked {
		rand.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
	}
	return slices.Clip(all[:min(len(all), maxChecked)])
}
