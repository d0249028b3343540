package workflows

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"go.temporal.io/sdk/workflow"

	"github.com/tideline-cdc/tideline/internal/protocol"
)

// This file writes what the Temporal UI shows, which is Markdown.

func (d *detector) status() protocol.Status {
	s := d.Status
	s.Rate, s.Problems = d.Trend.Rate, slices.Clone(s.Problems)
	if d.Trend.Behind {
		s.Problems = append(s.Problems, fallingBehind)
	}
	if d.Trouble != "" {
		s.Problems = append(s.Problems, d.Trouble)
	}
	return s
}

func (d *detector) show(ctx workflow.Context) {
	workflow.SetCurrentDetails(ctx, describePipeline(d.status()))
}

func describePipeline(s protocol.Status) string {
	lines := []string{"**" + capital(string(s.State)) + "**"}
	if !s.At.IsZero() {
		lines = []string{
			fmt.Sprintf("%s, sequencing %s. Watermark **%s**, lag **%s**.", lines[0], s.Sequencing, stamp(s.Watermark), time.Duration(s.Lag).Round(100*time.Millisecond)),
			fmt.Sprintf("%s, %.0f a second. Partitions: %d running, %d waiting, %d finished. %s.",
				count(s.Changes, "change"), s.Rate, s.Partitions.Running, s.Partitions.Waiting, s.Partitions.Finished, count(s.DeadLetters, "dead letter")),
		}
	}
	for _, t := range s.Snapshot {
		lines = append(lines, fmt.Sprintf("- Snapshot of %s: %d of %d chunks, %s", code(t.Table), t.ChunksDone, t.Chunks, count(t.Rows, "row")))
	}
	if s.HeldKeys > 0 {
		lines = append(lines, fmt.Sprintf("**%s held.** The watermark waits for held keys; other keys flow. Signal a key's workflow `retry` or `skip`.", count(s.HeldKeys, "key")))
	}
	for _, key := range s.Held {
		lines = append(lines, fmt.Sprintf("- %s: %s since %s. %s", code(key.WorkflowID), count(key.Queued, "change"), stamp(key.Oldest), plain(key.Hint)))
	}
	for _, problem := range s.Problems {
		lines = append(lines, "**Problem:** "+plain(problem))
	}
	return strings.Join(lines, "\n\n")
}

func describePartition(last protocol.PartitionResult) string {
	text := "**" + capital(string(last.Outcome)) + "**"
	if last.Outcome == protocol.Again {
		text = "**Reading.** The pipeline's own workflow shows the present watermark."
	}
	if last.Detail != "" {
		text += ": " + plain(last.Detail)
	}
	if !last.Watermark.IsZero() {
		text += fmt.Sprintf("\n\nLast returned at %s, after %s.", stamp(last.Watermark), count(last.Changes, "change"))
	}
	return text
}

func describeKey(in protocol.KeyInput) string {
	last := in.Last
	if last.Outcome != protocol.Blocked {
		return fmt.Sprintf("Wrote %s of one row of %s.", count(last.Applied, "change"), code(in.Key.Table))
	}
	return fmt.Sprintf("**Blocked:** %s\n\nOne row of %s has %s waiting, the oldest from %s, after %s.\n\n"+
		"`tideline keys %s` shows the row and the sink's own error. Signal `retry` to try now, or `skip` to move the oldest change to the dead letters.",
		plain(last.Detail), code(in.Key.Table), count(last.Queued, "change"), stamp(last.Oldest), count(last.Failures, "failed attempt"), in.Pipeline)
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
	return substitute(strings.Join(strings.Fields(text), " "), `\[]<>*_`, func(r rune) string { return `\` + string(r) })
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
