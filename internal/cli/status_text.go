package cli

import (
	"fmt"
	"io"
	"os"
	"path"
	"strings"
	"time"

	"github.com/schollz/progressbar/v3"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

// barWidth leaves room in 80 columns for a name and the counts.
const barWidth = 20

// A style is what the destination of a status can show.
type style struct {
	palette
	bars bool
}

func styleOf(f *os.File) style { return style{paletteOf(f), canRedraw(f)} }

// renderStatus puts the verdict first, then what to do, then the figures.
func renderStatus(r *statusReport, s style) string {
	sections := []string{
		verdict(r, s.palette) + "\n",
		renderProblems(r, s.palette),
		renderFigures(r),
		renderSnapshot(r.Snapshot, s.bars),
		renderAudits(r.Audits),
	}
	var b strings.Builder
	for _, section := range sections {
		if section != "" && b.Len() > 0 {
			b.WriteString("\n")
		}
		b.WriteString(section)
	}
	return b.String()
}

func verdict(r *statusReport, p palette) string {
	text := p.bold(r.Pipeline) + " is "
	switch {
	case r.Healthy && r.State == protocol.Completed:
		return text + p.good("completed")
	case r.Healthy:
		return text + p.good("running and healthy")
	case r.State == unknown:
		return text + p.bad("in an unknown state")
	case len(r.Problems) > 0 || r.HeldKeys > 0:
		return text + p.bad(safe(string(r.State))+" and needs attention")
	default:
		return text + p.warn(safe(string(r.State)))
	}
}

func renderProblems(r *statusReport, p palette) string {
	var b strings.Builder
	if r.Pending != "" {
		fmt.Fprintf(&b, "%s it has been asked to be %s, and is not yet\n", p.warn("Pending:"), safe(string(r.Pending)))
	}
	for i, problem := range r.Problems {
		if i < len(r.Causes) && !r.Causes[i].Since.IsZero() && !r.At.IsZero() {
			problem += fmt.Sprintf(" (for %s)", formatDuration(max(r.At.Sub(r.Causes[i].Since), 0)))
		}
		fmt.Fprintf(&b, "%s %s\n", p.bad("Problem:"), safeLines(problem))
	}
	for _, text := range r.Errors {
		fmt.Fprintf(&b, "  Error: %s\n", safe(text))
	}
	if r.HeldKeys > 0 {
		fmt.Fprintf(&b, "%s the watermark waits for %s; `tideline keys %s` shows the rows and errors\n",
			p.bad("Held:"), quantity(r.HeldKeys, "key"), r.Pipeline)
		for _, key := range r.Held[:min(len(r.Held), listedErrors)] {
			fmt.Fprintf(&b, "  %s  %s, %s, for %s: %s\n", shortID(path.Base(key.WorkflowID)), safe(key.Table),
				quantity(key.Queued, "change"), formatDuration(r.At.Sub(key.Oldest)), safe(key.Hint))
		}
	}
	for _, debt := range r.Owed {
		fmt.Fprintf(&b, "%s a %s of %s, since %s. It %s.\n",
			p.warn("Owed:"), safe(string(debt.Work)), safe(debt.Table), safe(debt.Reason), safe(debt.Progress))
	}
	for _, notice := range r.Notices {
		fmt.Fprintf(&b, "%s %s\n", p.warn("Note:"), safe(notice))
	}
	switch r.State {
	case protocol.Paused:
		fmt.Fprintf(&b, "`tideline resume %s` goes on from the watermark.\n", r.Pipeline)
	case protocol.Stopped:
		b.WriteString("`tideline start FILE` starts it again.\n")
	}
	return b.String()
}

func renderFigures(r *statusReport) string {
	if r.At.IsZero() {
		return ""
	}
	changes := number(r.Changes)
	if r.Rate != nil {
		changes += fmt.Sprintf(" (%.1f a second delivered)", *r.Rate)
	} else if r.State == protocol.Running {
		changes += " (rate unknown: no worker)"
	}
	lag := formatDuration(time.Duration(r.Lag))
	if r.CatchUp != nil {
		lag += fmt.Sprintf(" (caught up in about %s)", formatDuration(time.Duration(*r.CatchUp)))
	}
	rows := [][]string{{"Watermark", formatTime(r.Watermark)}, {"Lag", lag}}
	if r.Consistent != nil {
		rows = append(rows, []string{"Consistent", consistency(r)})
	}
	if r.RetentionLeft != nil {
		rows = append(rows, []string{"Retention", formatDuration(time.Duration(*r.RetentionLeft)) + " left"})
	}
	letters := number(r.DeadLetters)
	if r.DeadLetters > 0 {
		letters += fmt.Sprintf(" (see `tideline dead-letters %s`)", r.Pipeline)
	}
	rows = append(rows,
		[]string{"Changes", changes},
		[]string{
			"Partitions",
			fmt.Sprintf("%s running, %s waiting, %s finished",
				number(r.Partitions.Running), number(r.Partitions.Waiting), number(r.Partitions.Finished)),
		},
		[]string{
			"Queued",
			fmt.Sprintf("%s in %s, %s held",
				quantity(r.QueuedChanges, "change"), quantity(r.QueuedKeys, "key"), number(r.HeldKeys)),
		},
		[]string{"Dead letters", letters},
		[]string{"Sequencing", r.DescribeSequencing()})
	if r.Source != "" {
		rows = append(rows, []string{"Source", r.Source}, []string{"Sink", r.Sink})
	}
	return columns(rows...)
}

func consistency(r *statusReport) string {
	switch {
	case r.OwedTables > 0:
		return "not yet: work is owed to " + quantity(r.OwedTables, "table")
	case !*r.Consistent:
		return "not yet"
	case r.Sequencing == tideline.SequencingTransaction:
		return "yes: the sink holds a state that the source had, at the watermark or later"
	default:
		return "yes: each row is as the source had it, at the watermark or later"
	}
}

func renderAudits(audits []protocol.TableAudit) string {
	var rows [][]string
	for _, a := range audits {
		if a.At.IsZero() {
			continue
		}
		proof := "never proved equal"
		if !a.EqualAt.IsZero() {
			proof = "equal at " + formatTime(a.EqualAt)
		}
		rows = append(rows, []string{"  " + a.Table, proof, fmt.Sprintf("%s, %s mended, %s differing, %s unchecked",
			quantity(a.Rows, "row"), number(a.Mended), number(a.Differing), number(a.Unchecked))})
	}
	if len(rows) == 0 {
		return ""
	}
	return "Audit\n" + columns(rows...)
}

func renderSnapshot(tables []protocol.TableProgress, bars bool) string {
	if len(tables) == 0 {
		return ""
	}
	var rows [][]string
	for _, t := range tables {
		row := []string{"  " + t.Table}
		if bars {
			row = append(row, bar(t.ChunksDone, t.Chunks))
		}
		rows = append(rows, append(row,
			fmt.Sprintf("%s of %s", number(t.ChunksDone), quantity(t.Chunks, "chunk")), quantity(t.Rows, "row")))
	}
	return "Snapshot\n" + columns(rows...)
}

// bar returns a progress bar as text, since it is one cell of a frame that the screen draws.
func bar(done, all int) string {
	b := progressbar.NewOptions(max(all, 1),
		progressbar.OptionSetWriter(io.Discard),
		progressbar.OptionSetWidth(barWidth),
		progressbar.OptionSetPredictTime(false))
	// Neither fails with a discarding writer, and a count that is within the total.
	_ = b.RenderBlank()
	_ = b.Set(min(done, all))
	return strings.TrimLeft(strings.TrimRight(b.String(), " "), "\r")
}

// renderLine is a status for a log: one line, and then one for each problem.
func renderLine(r *statusReport) string {
	text := verdict(r, false)
	if !r.At.IsZero() {
		text = fmt.Sprintf("%s %s: lag %s, %s, %s held, %s", formatTime(r.At), text,
			formatDuration(time.Duration(r.Lag)), quantity(r.Changes, "change"),
			quantity(r.HeldKeys, "key"), quantity(r.DeadLetters, "dead letter"))
	}
	var done, all int
	for _, t := range r.Snapshot {
		done, all = done+t.ChunksDone, all+t.Chunks
	}
	if all > 0 {
		text += fmt.Sprintf(", snapshot %s of %s", number(done), quantity(all, "chunk"))
	}
	for _, problem := range r.Problems {
		text += "\n  Problem: " + safe(problem)
	}
	return text + "\n"
}
