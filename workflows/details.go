package workflows

import (
	"fmt"
	"net/url"
	"strings"
	"time"

	"go.temporal.io/sdk/workflow"

	"github.com/tideline-cdc/tideline/internal/protocol"
)

// This file writes what the Temporal UI shows, which is Markdown.

func (d *detector) status() protocol.Status {
	s := d.Status
	s.Judge()
	if d.Trouble != "" {
		s.Add(protocol.Cause{Kind: protocol.KindDetector, Text: d.Trouble, Since: d.TroubleSince})
	}
	switch {
	case s.State != protocol.Running && s.State != protocol.Paused:
	case d.stopping:
		s.Pending = protocol.Stopped
	case d.Pause && s.State == protocol.Running:
		s.Pending = protocol.Paused
	case !d.Pause && s.State == protocol.Paused:
		s.Pending = protocol.Running
	}
	return s
}

func (d *detector) show(ctx workflow.Context) {
	details := describePipeline(d.status())
	if d.continued {
		details = describeNextRound(ctx) + "\n\n" + details
	}
	workflow.SetCurrentDetails(ctx, details)
}

// describeNextRound links to the workflow's page without a run, which shows the latest.
func describeNextRound(ctx workflow.Context) string {
	info := workflow.GetInfo(ctx)
	page := "/namespaces/" + url.PathEscape(info.Namespace) + "/workflows/" + url.PathEscape(info.WorkflowExecution.ID)
	return "**This round is over.** The pipeline went on in [its present round](" + page + "), " +
		"which takes the signals. It was then:"
}

// describePipeline puts one fact on a line, as the UI's column is narrow.
func describePipeline(s protocol.Status) string {
	verdict := capital(string(s.State))
	if s.State == protocol.Running && s.Healthy {
		verdict += " and healthy"
	} else if s.State == protocol.Running {
		verdict += " and needs attention"
	}
	lines := []string{"**" + verdict + "**"}
	if s.Pending != "" {
		lines = append(lines, fmt.Sprintf("It has been asked to be **%s**, and is on its way there.", s.Pending))
	}
	if !s.At.IsZero() {
		lines[0] += " as of " + s.At.UTC().Format("15:04:05Z")
		lag := fmt.Sprintf("Lag: **%s**", time.Duration(s.Lag).Round(100*time.Millisecond))
		if s.CatchUp != nil {
			lag += fmt.Sprintf(", caught up in about %s", time.Duration(*s.CatchUp))
		}
		lines = append(lines,
			fmt.Sprintf("Watermark: **%s**", stamp(s.Watermark)), lag,
			fmt.Sprintf("Changes: %d, delivered at %.1f/s", s.Changes, s.Rate),
			"Sequencing: "+s.DescribeSequencing(),
			fmt.Sprintf("Partitions: %d running, %d waiting, %d finished",
				s.Partitions.Running, s.Partitions.Waiting, s.Partitions.Finished),
			fmt.Sprintf("Dead letters: %d", s.DeadLetters))
	}
	for _, t := range s.Snapshot {
		lines = append(lines, fmt.Sprintf("Snapshot of %s: %d of %d chunks, %s",
			code(t.Table), t.ChunksDone, t.Chunks, count(t.Rows, "row")))
	}
	for _, debt := range s.Owed {
		lines = append(lines, fmt.Sprintf("**Owed:** a %s of %s, since %s. It %s.",
			debt.Work, code(debt.Table), plain(debt.Reason), plain(debt.Progress)))
	}
	for i, problem := range s.Problems {
		label := "Problem"
		if i < len(s.Causes) && !s.Causes[i].Since.IsZero() {
			label += " since " + s.Causes[i].Since.UTC().Format("15:04:05Z")
		}
		lines = append(lines, "**"+label+":** "+plain(problem))
	}
	for _, notice := range s.Notices {
		lines = append(lines, "Note: "+plain(notice))
	}
	if s.HeldKeys > 0 {
		lines = append(lines, "", fmt.Sprintf("**%s held.** The watermark waits; other keys flow. "+
			"Signal `retry` or `skip` to a key's workflow:", count(s.HeldKeys, "key")))
	}
	for _, key := range s.Held {
		lines = append(lines, code(key.WorkflowID),
			fmt.Sprintf("%s queued since %s: %s", count(key.Queued, "change"), stamp(key.Oldest), plain(key.Hint)))
	}
	if unlisted := s.HeldKeys - len(s.Held); unlisted > 0 {
		lines = append(lines, fmt.Sprintf("%s lists the other %d.", code("tideline keys "+s.Pipeline), unlisted))
	}
	switch s.State {
	case protocol.Running:
		lines = append(lines, "", "Signal `pause` to pause it. Request cancellation to stop it.")
	case protocol.Paused:
		lines = append(lines, "", "Signal `resume` to go on.")
	}
	return strings.Join(lines, "\n")
}

func describeReader(busy string, last protocol.PartitionResult) string {
	text := "**" + capital(string(last.Outcome)) + "**"
	if last.Outcome == protocol.Again {
		text = "**" + busy + ".** The pipeline's own workflow shows the present watermark."
	}
	if last.Detail != "" {
		text += ": " + plain(last.Detail)
	}
	return text
}

func describeKey(in protocol.KeyInput) string {
	last := in.Last
	if last.Outcome != protocol.Blocked {
		return fmt.Sprintf("Wrote %s of one row of %s.", count(last.Applied, "change"), code(in.Key.Table))
	}
	lines := []string{"**Blocked:** " + plain(last.Detail)}
	if last.Queued > 0 { // unknown if the activity itself has failed
		lines = append(lines,
			fmt.Sprintf("Queued: %s of one row of %s", count(last.Queued, "change"), code(in.Key.Table)),
			"Oldest: "+stamp(last.Oldest),
			fmt.Sprintf("Failed attempts: %d", last.Failures))
	}
	advice := "It keeps trying. Signal `retry` to try now, or `skip` to move the oldest change to the dead letters."
	switch {
	case last.Class == protocol.ClassTable:
		advice = "The sink takes nothing of this table. Mend that, " +
			"and the table goes on by itself; signal `retry` to try now."
	case !last.Held:
		advice = "The sink may be down, as nothing shows this row to be at fault. " +
			"It goes on by itself; signal `retry` to try now."
	}
	return strings.Join(append(lines,
		"", advice+" "+code("tideline keys "+in.Pipeline)+" shows the row and the sink's own error."), "\n")
}

func stamp(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05.000Z") }

func capital(word string) string {
	return strings.ToUpper(word[:min(len(word), 1)]) + word[min(len(word), 1):]
}

func count[N int | int64](n N, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// code shows a name literally.
func code(name string) string {
	return "`" + substitute(name, "`\n", func(rune) string { return " " }) + "`"
}

// plain keeps text from outside from becoming a link, an image or HTML.
func plain(text string) string {
	return substitute(strings.Join(strings.Fields(text), " "), `\[]<>*_`, func(r rune) string {
		return `\` + string(r)
	})
}

func substitute(text, special string, with func(rune) string) string {
	var b strings.Builder
	for _, r := range text {
		if strings.ContainsRune(special, r) {
			b.WriteString(with(r))
		} else {
			b.WriteRune(r)
		}
	}
	return b.String()
}
