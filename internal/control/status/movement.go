package status

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// Healthy means moving. This file tells whether a running pipeline moves, and if
// not, what it waits for.

const (
	// PulseInterval is how often a worker takes a pipeline's pulse.
	PulseInterval = 4 * time.Second
	// With no pulse for this long, no worker is left.
	workerSilence = 4 * PulseInterval
	// A position that has stood still for this long is stalled. With a pulse's
	// delay on either side, that shows within 30 s.
	leastStall = 20 * time.Second

	// A pipeline is behind from this lag on.
	behind = time.Minute
	// Queues that need this long to drain at the present rate are a backlog, if
	// they have at least backlogChanges.
	backlogTime    = 30 * time.Second
	backlogChanges = 200
)

// stallTime allows for the heartbeats by which an idle partition moves, and for a sink
// that gathers changes for an interval, and may take as long to store them.
func stallTime(p *metadata.Pipeline) time.Duration {
	reading := max(leastStall, 2*time.Duration(p.Settings.Source.HeartbeatInterval)+leastStall/2)
	return reading + 2*time.Duration(p.Settings.Sink.FlushInterval)
}

// progress grows while the partitions that stand at the read position work through
// one commit time or a snapshot, and as they leave it one by one.
func progress(survey *metadata.Survey, position time.Time) (changes int64) {
	for _, p := range survey.Partitions {
		if p.Watermark.Equal(position) {
			changes += p.Changes
			if p.State != metadata.Finished {
				changes--
			}
		}
	}
	for _, shard := range survey.Shards {
		if shard.Floor.Time.Equal(position) {
			changes += shard.LaggardChanges
		}
	}
	return changes
}

// NextPulse returns the pulse that follows from a survey and the last pulse.
func NextPulse(survey *metadata.Survey) metadata.Pulse {
	j := &judgement{survey: survey}
	j.addQueues()
	last, position := survey.Notes.Pulse, survey.Position()
	next := metadata.Pulse{
		At:        survey.At,
		Position:  position,
		Progress:  progress(survey, position),
		MovedAt:   last.MovedAt,
		Watermark: survey.Watermark(),
		Delivered: survey.Changes() - j.QueuedChanges - survey.Pipeline.DeadLetters, DeliveredAt: last.DeliveredAt,
	}
	if last.At.IsZero() || !next.Position.Equal(last.Position) || next.Progress != last.Progress {
		next.MovedAt = survey.At
	}
	if last.At.IsZero() || next.Delivered != last.Delivered || j.flowing == 0 {
		next.DeliveredAt = survey.At
	}
	if elapsed := survey.At.Sub(last.At); elapsed > 0 && elapsed < workerSilence {
		next.Rate = float64(max(next.Delivered-last.Delivered, 0)) / elapsed.Seconds()
		// A backlog's hours come unevenly, so its pace is taken over several pulses.
		next.Pace = last.Pace + (max(next.Watermark.Sub(last.Watermark).Seconds(), 0)/elapsed.Seconds()-last.Pace)/3
	}
	after := *survey
	after.Notes.Pulse = next
	for _, cause := range Of(&after).Causes {
		if next.Since == nil {
			next.Since = make(map[string]time.Time)
		}
		next.Since[string(cause.Kind)] = last.Since[string(cause.Kind)]
		if last.Since[string(cause.Kind)].IsZero() {
			next.Since[string(cause.Kind)] = survey.At
		}
	}
	return next
}

func (j *judgement) addMovement() {
	notes := j.survey.Notes
	pulse := notes.Pulse
	// Nothing counts from before the last start or resume.
	sinceResumed := func(t time.Time) time.Time {
		return slices.MaxFunc([]time.Time{t, notes.ResumedAt}, time.Time.Compare)
	}
	seen := sinceResumed(pulse.At)
	if seen.IsZero() { // a pipeline from version 1, before its first pulse
		return
	}
	if j.At.Sub(seen) > workerSilence {
		j.add(protocol.KindNoWorker, seen,
			"no worker has looked after the pipeline since %s; start tideline-worker, or see why the ones that run "+
				"cannot reach Temporal or the metadata database", stamp(seen))
		return
	}
	j.Rate = pulse.Rate
	flushInterval := time.Duration(j.survey.Pipeline.Settings.Sink.FlushInterval)
	if lag := time.Duration(j.Lag); lag >= behind+flushInterval && pulse.Pace > 1.05 {
		j.CatchUp = new(tideline.Duration((time.Duration(float64(lag) / (pulse.Pace - 1))).Round(time.Second)))
	}
	j.addSinks()
	j.addExcuses()
	position, patience := j.survey.Position(), stallTime(j.survey.Pipeline)
	unmoved := position.Equal(pulse.Position) && progress(j.survey, position) == pulse.Progress
	if since := sinceResumed(pulse.MovedAt); !position.IsZero() && unmoved && j.At.Sub(since) > patience {
		j.add(protocol.KindStalled, since, "reading has stood still at %s since %s: %s",
			stamp(position), stamp(since), j.waitsFor(position))
	}
	if since := sinceResumed(pulse.DeliveredAt); j.flowing > 0 &&
		j.At.Sub(since) > patience && !j.has(protocol.KindSink, protocol.KindFailingKeys) {
		j.add(protocol.KindStalled, since,
			"%d queued changes have not moved since %s: they wait for their workflows or for the sink to answer; "+
				"`tideline keys %s --all` names the workflows", j.flowing, stamp(since), j.Pipeline)
	}
	j.addBacklog()
}

func (j *judgement) addSinks() {
	sent := j.survey.Notes.Sent
	if sent.Hint != "" && sent.TurnAt.After(j.survey.Notes.ResumedAt) {
		j.add(protocol.KindSink, time.Time{}, "the sink does not take watermarks: %s", clip(sent.Hint))
	}
	sinks := j.survey.Notes.Sinks
	for _, worker := range slices.Sorted(maps.Keys(sinks)) {
		switch trouble := sinks[worker]; {
		case j.At.Sub(trouble.At) > workerSilence || trouble.At.Before(j.survey.Notes.ResumedAt):
		case trouble.Slowed:
			if !slices.Contains(j.Notices, clip(trouble.Hint)) {
				j.Notices = append(j.Notices, clip(trouble.Hint))
			}
		case trouble.Transaction != "":
			j.add(protocol.KindTransaction, trouble.Since, "%.*s", 2*maxHint, trouble.Hint)
		default:
			j.add(protocol.KindSink, trouble.Since, "%s", clip(trouble.Hint))
		}
	}
}

// addExcuses gives notices, and no problems: the pipeline goes on without those workers.
func (j *judgement) addExcuses() {
	excuses := j.survey.Notes.Excuses
	for _, worker := range slices.Sorted(maps.Keys(excuses)) {
		isAtWork := slices.ContainsFunc(j.survey.Shards, func(s metadata.Shard) bool {
			return s.Worker == worker && s.CheckpointAt.After(excuses[worker].At)
		})
		if excuses[worker].Stands(j.At) && !isAtWork {
			j.Notices = append(
				j.Notices,
				fmt.Sprintf(
					"worker %s takes no part, so the others do its share: %s",
					worker,
					clip(excuses[worker].Reason),
				),
			)
		}
	}
}

func (j *judgement) addBacklog() {
	if j.Sequencing != tideline.SequencingWorkflow || j.flowing < backlogChanges ||
		j.Rate == 0 || j.has(protocol.KindSink, protocol.KindFailingKeys) {
		return
	}
	if needs := time.Duration(float64(j.flowing) / j.Rate * float64(time.Second)); needs >= backlogTime {
		j.CatchUp = new(tideline.Duration(needs.Round(time.Second)))
		j.add(protocol.KindBacklog, time.Time{}, "%d changes wait for a workflow each, "+
			"which takes %s at the present rate: `sequencing: workflow` is the bottleneck; "+
			"set `sequencing: auto` in the pipeline's file and run `tideline apply FILE`, and they drain in bulk",
			j.flowing, needs.Round(time.Second))
	}
}

// waitsFor says which partition stands at the read position, and on what.
func (j *judgement) waitsFor(position time.Time) string {
	p := j.survey.Pipeline
	copies := func(row metadata.PartitionStatus) bool {
		return row.IsUnfinishedSnapshot() && row.Watermark.Equal(position)
	}
	if slices.Contains(j.Notices, metadata.MakingTables) && slices.ContainsFunc(j.survey.Partitions, copies) {
		return "the snapshot waits for the sink to make its tables"
	}
	for _, shard := range j.survey.Shards {
		if !shard.Floor.Time.Equal(position) {
			continue
		}
		id := protocol.ShardWorkflowID(p.Pipeline, shard.Number)
		if !shard.IsAtWork(p, j.At) {
			return silent("partition "+shard.Laggard, id)
		} else if shard.LaggardWaitsFor == "" || !j.hasOtherAt(position, shard.Number) {
			return j.reading("partition "+shard.Laggard, shard.LaggardWaitsFor)
		}
	}
	for _, row := range j.survey.Partitions {
		if row.State == metadata.Finished || !row.Watermark.Equal(position) {
			continue
		}
		who, number := "partition "+row.ID, p.ShardOf(row.ID)
		if row.SnapshotTable != "" {
			who = "the snapshot of " + row.SnapshotTable
		}
		atWork := slices.ContainsFunc(j.survey.Shards, func(s metadata.Shard) bool {
			return s.Number == number && s.IsAtWork(p, j.At)
		})
		if row.Hint == "" && !atWork {
			return silent(who, protocol.ShardWorkflowID(p.Pipeline, number))
		}
		return j.reading(who, "")
	}
	return j.reading("a partition", "")
}

// hasOtherAt reports whether something that is not at a gate stands at the position too.
func (j *judgement) hasOtherAt(position time.Time, shard int64) bool {
	return slices.ContainsFunc(j.survey.Shards, func(s metadata.Shard) bool {
		return s.Number != shard && s.Floor.Time.Equal(position) && s.LaggardWaitsFor == ""
	}) || slices.ContainsFunc(j.survey.Partitions, func(p metadata.PartitionStatus) bool {
		return p.State != metadata.Finished && p.Watermark.Equal(position)
	})
}

func silent(who, workflowID string) string {
	return fmt.Sprintf("%s waits for a reader, and none is at work on it; "+
		"`temporal workflow describe -w %s` shows what its workflow waits for, "+
		"such as a worker on the task queue that ends in -shards", who, workflowID)
}

func (j *judgement) reading(who, gate string) string {
	switch {
	case j.has(protocol.KindSink, protocol.KindTransaction):
		return who + " waits for the sink"
	case j.has(protocol.KindLimit):
		return who + " waits for room in the queues"
	case j.has(protocol.KindPartition):
		return who + " waits for its problem to be mended"
	case j.survey.Pipeline.IsTransactional() && len(j.survey.Keys) > 0:
		return fmt.Sprintf("%s waits for the rows that are queued; `tideline keys %s --all` lists them",
			who, j.Pipeline)
	case gate != "":
		return fmt.Sprintf("%s waits for %s; `tideline partitions %s` shows them", who, gate, j.Pipeline)
	default:
		return fmt.Sprintf("%s waits for Spanner's next record, or for the sink to answer a write; "+
			"`tideline partitions %s` shows where each stands", who, j.Pipeline)
	}
}
