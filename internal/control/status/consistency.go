package status

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

// This file says whether the sink is right. It says yes only while nothing is owed.

// unseen is how long a replica counts as right after its keeper last looked at it. That
// is two of its looks, and the time that one may take.
const unseen = 40 * time.Second

func (j *judgement) addConsistency() {
	isReplica, isTransactional := j.survey.Notes.Source.IsReplica, j.survey.Pipeline.IsTransactional()
	if !isReplica && !isTransactional {
		return
	}
	consistent := true
	if isReplica {
		j.addDebts()
		j.addAudits()
		consistent = j.judgeReplica()
	}
	if isTransactional {
		consistent = j.judgeTransactions() && consistent
	}
	j.Consistent = &consistent
}

func (j *judgement) addDebts() {
	notes := j.survey.Notes
	j.OwedTables = notes.Source.OwedTables
	for _, debt := range notes.Source.Debts {
		debt.Progress = j.progressOf(debt)
		j.Owed = append(j.Owed, debt)
	}
}

func (j *judgement) progressOf(debt protocol.Debt) string {
	copying := slices.IndexFunc(j.Snapshot, func(t protocol.TableProgress) bool { return t.Table == debt.Table })
	audits := j.survey.Notes.Upkeep.Audits
	audit := slices.IndexFunc(audits, func(a protocol.TableAudit) bool { return a.Table == debt.Table })
	switch {
	case j.State != protocol.Running:
		return "waits for the pipeline to run"
	case debt.Work == protocol.WorkComparison && audit >= 0 && audits[audit].Comparing != nil:
		return fmt.Sprintf("has compared %d rows", *audits[audit].Comparing)
	case debt.Work == protocol.WorkComparison:
		return "waits for the copies to end, and the stream to catch up"
	case copying >= 0:
		t := j.Snapshot[copying]
		return fmt.Sprintf("has copied %d rows, and %d of %d chunks", t.Rows, t.ChunksDone, t.Chunks)
	case !j.survey.Notes.Backfills[debt.Table].IsZero():
		return "is about to end"
	case j.survey.Pipeline.Settings.Backfills == tideline.BackfillsManual:
		return fmt.Sprintf("waits for `tideline backfill %s %s`", j.Pipeline, debt.Table)
	default:
		return "is about to begin"
	}
}

func (j *judgement) addAudits() {
	upkeep := j.survey.Notes.Upkeep
	j.Audits = upkeep.Audits
	j.Notices = append(j.Notices, upkeep.Notices...)
	if upkeep.Misfit != "" {
		j.add(protocol.KindSink, time.Time{}, "the target does not fit the source: %s", clip(upkeep.Misfit))
	}
	for _, audit := range upkeep.Audits[:min(len(upkeep.Audits), listed)] {
		if audit.Differing > 0 {
			j.add(protocol.KindAudit, audit.At, "the audit has left %d rows of table %s that differ from the source; "+
				"`tideline verify %s --table %[2]s` lists them, and with --repair mends them",
				audit.Differing, audit.Table, j.Pipeline)
		}
		if audit.Foreign > 0 {
			j.Notices = append(j.Notices, fmt.Sprintf("table %s of the replica has %d rows that the source lacks, "+
				"and that the pipeline did not write; they are left alone", audit.Table, audit.Foreign))
		}
	}
}

// judgeReplica adds a notice only for what status does not show otherwise.
func (j *judgement) judgeReplica() (isRight bool) {
	notes := j.survey.Notes
	if seen := notes.Upkeep.LookedAt; j.State == protocol.Running && j.At.Sub(seen) > unseen {
		if j.At.Sub(notes.ResumedAt) > unseen {
			j.Notices = append(j.Notices, "the replica cannot be looked at, so damage would go unnoticed: "+
				cmp.Or(clip(notes.Upkeep.Trouble), "its workflow, "+j.Pipeline+"/audit, is not at work"))
		}
		return false
	}
	isAhead := !notes.ReadAhead.IsZero() && !j.Watermark.After(notes.ReadAhead)
	if isAhead && !notes.ReplicaIsOwed() && !j.survey.Pipeline.IsTransactional() {
		j.Notices = append(j.Notices, "the replica is consistent once the watermark passes "+
			stamp(notes.ReadAhead)+", when a backfill read its rows")
	}
	isWaiting := isAhead || len(j.Snapshot) > 0 || j.HeldKeys > 0 || len(j.HeldTables) > 0
	return !isWaiting && !notes.ReplicaIsOwed() && j.DeadLetters == 0 &&
		!j.has(protocol.KindSkipped, protocol.KindSource, protocol.KindBackfill)
}

func (j *judgement) judgeTransactions() (isAStateOfTheSource bool) {
	const notYet = "the sink is not a state that the source had"
	before, ahead := len(j.Notices), j.survey.Notes.ReadAhead
	switch {
	case len(j.Snapshot) > 0:
		j.Notices = append(j.Notices, notYet+" while tables are being copied")
	case len(j.survey.Keys) > 0:
		j.Notices = append(j.Notices, notYet+" while rows are queued for it, out of their transactions")
	case !ahead.IsZero() && !j.Watermark.After(ahead):
		j.Notices = append(j.Notices, fmt.Sprintf("%s until the watermark passes %s: a repair, "+
			"a backfill or another setting has put rows in it out of their turn", notYet, stamp(ahead)))
	case j.has(protocol.KindSkipped):
		j.Notices = append(j.Notices, notYet+" while changes are missing")
	case j.DeadLetters > 0:
		j.Notices = append(j.Notices, notYet+" while skipped changes are in the dead letters")
	}
	return len(j.Notices) == before
}
