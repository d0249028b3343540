// Package status judges a pipeline: how far it has come, and what stops it. The
// CLI, the detector's page, the metrics and the health endpoint all show the
// verdict of [Of], which needs nothing but the metadata database.
package status

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/control/supervisor"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// Bounds on a status's lists, which keep its payload small.
const (
	listed       = 10
	listedTables = 100
	maxHint      = 600
)

// tooLateMemory lets a notice last over a weekend.
const tooLateMemory = 3 * 24 * time.Hour

var states = map[metadata.PipelineState]protocol.State{
	metadata.Running: protocol.Running, metadata.Paused: protocol.Paused,
	metadata.Stopped: protocol.Stopped, metadata.Completed: protocol.Completed,
}

// A judgement is a status in the making.
type judgement struct {
	protocol.Status
	survey *metadata.Survey
	// flowing counts the queued changes that are not held.
	flowing int64
}

// Of summarises a survey, with no row data.
func Of(survey *metadata.Survey) protocol.Status { return In(states[survey.Pipeline.State], survey) }

// In is Of for a pipeline whose true state may not be the stored one. A detector
// that is terminated leaves its last state behind.
func In(state protocol.State, survey *metadata.Survey) protocol.Status {
	p := survey.Pipeline
	j := &judgement{survey: survey, Status: protocol.Status{
		Pipeline: p.Pipeline, State: state, Sequencing: p.Settings.Sequencing, Epoch: p.Epoch, At: survey.At,
		Watermark: survey.Watermark(), Changes: survey.Changes(), DeadLetters: p.DeadLetters,
		Snapshot: snapshotProgress(survey),
	}}
	if !survey.Done() {
		j.Lag = tideline.Duration(max(0, survey.At.Sub(j.Watermark)).Round(time.Millisecond))
	}
	j.addPartitions()
	j.addQueues()
	if state == protocol.Running {
		j.addWay()
		j.addMovement()
	}
	j.addRetention()
	j.addSource()
	j.addStore()
	j.addConsistency()
	j.Judge()
	return j.Status
}

func (j *judgement) add(kind protocol.Kind, since time.Time, format string, args ...any) {
	j.Add(protocol.Cause{
		Kind:  kind,
		Text:  fmt.Sprintf(format, args...),
		Since: cmp.Or(since, j.survey.Notes.Pulse.Since[string(kind)]),
	})
}

func (j *judgement) has(kinds ...protocol.Kind) bool {
	return slices.ContainsFunc(j.Causes, func(c protocol.Cause) bool { return slices.Contains(kinds, c.Kind) })
}

func (j *judgement) addWay() {
	switch bulk := j.survey.Notes.Bulk; {
	case j.Sequencing != tideline.SequencingAuto:
	case bulk.Lasts(j.At):
		j.Way, j.WayReason = protocol.InBulk, bulk.Reason
	default:
		j.Way, j.WayReason = protocol.ByWorkflows, "the stream is calm"
	}
}

func (j *judgement) addPartitions() {
	type trouble struct {
		partitions int64
		first      string
	}
	troubled := make(map[string]trouble)
	note := func(hint, id string, n int64) {
		troubled[hint] = trouble{troubled[hint].partitions + n, cmp.Or(troubled[hint].first, id)}
	}
	counts := &j.Partitions
	counts.Finished = j.survey.Pipeline.RemovedPartitions
	for _, p := range j.survey.Partitions {
		if p.Hint != "" && p.State != metadata.Finished {
			note(p.Hint, p.ID, 1)
		}
		switch {
		case p.State == metadata.Finished:
			counts.Finished++
		case p.Lease != 0:
			counts.Running++
		default:
			counts.Waiting++
		}
	}
	for _, shard := range j.survey.Shards {
		if shard.Troubled > 0 {
			note(shard.Hint, shard.TroubledPartition, shard.Troubled)
		}
		waiting := shard.Gated
		if shard.Lease == 0 {
			waiting = shard.Partitions
		} else if shard.Number != metadata.DrainerShard {
			j.Shards++
		}
		counts.Running = counts.Running + int(shard.Partitions-waiting)
		counts.Waiting = counts.Waiting + int(waiting)
	}
	hints := slices.Sorted(maps.Keys(troubled))
	for _, hint := range hints[:min(len(hints), listed)] {
		who := "partition " + troubled[hint].first
		if n := troubled[hint].partitions; n > 1 {
			who = fmt.Sprintf("%d partitions", n)
		}
		j.add(protocol.KindPartition, time.Time{}, "%s: %.*s", who, maxHint, hint)
	}
}

func (j *judgement) addQueues() {
	keys := slices.SortedFunc(slices.Values(j.survey.Keys), metadata.OldestFirst)
	refusals, tables := metadata.HeldTables(keys), make(map[string]protocol.HeldTable)
	failing, hint := 0, ""
	for _, key := range keys {
		j.QueuedChanges, j.QueuedBytes = j.QueuedChanges+key.Depth(), j.QueuedBytes+key.QueuedBytes
		if !key.IsTable() {
			j.QueuedKeys++
		}
		switch refusal, tableIsHeld := refusals[key.Table]; {
		case tableIsHeld:
			t := tables[key.Table]
			tables[key.Table] = protocol.HeldTable{
				Table:  key.Table,
				Queued: t.Queued + key.Depth(),
				Oldest: cmp.Or(t.Oldest, key.Oldest),
				Hint:   clip(refusal.Hint),
			}
		case key.Held:
			j.HeldKeys++
			if len(j.Held) < listed {
				j.Held = append(j.Held, protocol.HeldKey{
					WorkflowID: supervisor.KeyWorkflowID(j.Pipeline, key),
					Table:      key.Table,
					Queued:     key.Depth(),
					Oldest:     key.Oldest,
					Hint:       clip(key.Hint),
				})
			}
		case key.Failures > 0:
			failing, hint = failing+1, key.Hint
			fallthrough
		default:
			j.flowing += key.Depth()
		}
	}
	for _, name := range slices.Sorted(maps.Keys(tables))[:min(len(tables), listed)] {
		j.HeldTables = append(j.HeldTables, tables[name])
		j.add(protocol.KindHeldTable, time.Time{},
			"table %s is held, with %d changes queued, while the others go on: %s; "+
				"it is released once the sink takes it, and `tideline keys retry %s --table %[1]s` tries at once",
			name, tables[name].Queued, tables[name].Hint, j.Pipeline)
	}
	if failing > 0 {
		j.add(protocol.KindFailingKeys, time.Time{}, "writes fail for %d keys: %s", failing, clip(hint))
	}
	limits := j.survey.Pipeline.Settings.Limits
	const paused = "reading is paused: limits.%s (%d) is reached; " +
		"fix or skip held keys (`tideline keys %s`), or raise the limit"
	if j.HeldKeys >= limits.HeldKeys {
		j.add(protocol.KindLimit, time.Time{}, paused, "heldKeys", limits.HeldKeys, j.Pipeline)
	}
	if j.QueuedBytes >= limits.QueuedBytes {
		j.add(protocol.KindLimit, time.Time{}, paused, "queuedBytes", limits.QueuedBytes, j.Pipeline)
	}
}

func clip(hint string) string { return fmt.Sprintf("%.*s", maxHint, hint) }

func (j *judgement) addRetention() {
	position := j.survey.Position()
	retention := time.Duration(cmp.Or(j.survey.Notes.Source.Retention, j.survey.Pipeline.Retention))
	if position.IsZero() {
		return
	}
	left := position.Add(retention).Sub(j.At).Round(time.Second)
	// One that gains on the present gains on the end of the retention too.
	j.RetentionLeft = new(tideline.Duration(left))
	if left < retention/4 && (j.CatchUp == nil || left <= 0) {
		j.add(protocol.KindRetention, time.Time{},
			"unread changes leave the stream's retention in %s; "+
				"raise its retention_period, or let the pipeline catch up", max(left, 0))
	}
}

func (j *judgement) addSource() {
	notes := j.survey.Notes
	j.Notices = append(j.Notices, notes.Source.Notices...)
	if j.At.Sub(notes.TooLate) < tooLateMemory {
		j.Notices = append(j.Notices, fmt.Sprintf("until %s, updates were too old for source.wholeRows to read "+
			"their rows as of their commits, and were sent with `filledAt` or as partial; "+
			"raise the source's version_retention_period above the pipeline's lag", stamp(notes.TooLate)))
	}
	for _, finding := range notes.Findings[:min(len(notes.Findings), listed)] {
		if finding.Backfill == "" {
			j.add(protocol.KindSource, time.Time{}, "%s", clip(finding.Text))
		} else if notes.Backfills[finding.Backfill].IsZero() {
			j.add(protocol.KindBackfill, time.Time{}, "%s", clip(finding.Text))
		}
	}
}

func (j *judgement) addStore() {
	if from := j.survey.Notes.Skip.From; !from.IsZero() {
		to := slices.MinFunc([]time.Time{from, j.Watermark}, time.Time.Compare).UTC().Format(time.RFC3339Nano)
		j.add(protocol.KindSkipped, time.Time{}, "changes from %s on may be missing: "+
			"an earlier release left partitions unread when the end was moved later. "+
			"Stop the pipeline, run `tideline rewind %s --to %s`, "+
			"and start it; if the stream no longer retains that time, "+
			"delete the pipeline and start it with `snapshot: true`", stamp(from), j.Pipeline, to)
	}
}

func stamp(t time.Time) string { return t.UTC().Format(time.RFC3339) }

// snapshotProgress is nil once no snapshot is under way.
func snapshotProgress(survey *metadata.Survey) []protocol.TableProgress {
	// A copy's tasks share their start, which tells them from those of one that is over.
	underWay := make(map[time.Time]bool)
	for _, p := range survey.Partitions {
		if p.IsUnfinishedSnapshot() {
			underWay[p.StartTimestamp.UTC()] = true
		}
	}
	if len(underWay) == 0 {
		return nil
	}
	tables := make(map[string]protocol.TableProgress)
	for _, p := range survey.Partitions {
		if p.SnapshotTable == "" || !underWay[p.StartTimestamp.UTC()] {
			continue
		}
		t := tables[p.SnapshotTable]
		t.Table = p.SnapshotTable
		t.Rows = t.Rows + p.Changes
		t.Chunks = t.Chunks + 1
		if p.State == metadata.Finished {
			t.ChunksDone++
		}
		tables[t.Table] = t
	}
	progress := slices.SortedFunc(maps.Values(tables), func(a, b protocol.TableProgress) int {
		return cmp.Compare(a.Table, b.Table)
	})
	if len(progress) > listedTables { // the unfinished ones are the news
		progress = slices.DeleteFunc(progress, func(t protocol.TableProgress) bool { return t.ChunksDone == t.Chunks })
	}
	return progress[:min(len(progress), listedTables)]
}
