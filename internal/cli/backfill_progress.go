package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tideline-cdc/tideline/internal/control/status"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// follow shows the copies' progress on standard error until all are done.
func (b *backfill) follow(ctx context.Context) (err error) {
	// Counting a large table takes a while, so the progress does not wait for it.
	var total atomic.Int64
	var counting sync.WaitGroup
	defer counting.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	counting.Go(func() { total.Store(b.countRows(ctx)) })

	screen := newScreen(b.stderr)
	defer screen.erase()
	began, before := time.Now(), b.copied()
	for {
		b.p, err = b.openPipeline(ctx, b.p.name)
		if err != nil {
			return err
		}
		for _, c := range b.copies {
			c.count(b.p.survey)
		}
		if !slices.ContainsFunc(b.copies, func(c *tableCopy) bool { return !c.Done }) {
			return nil
		}
		if err := b.p.requireCopying(); err != nil && b.p.state != protocol.Starting {
			return err
		}
		var problems strings.Builder
		for _, problem := range status.Of(b.p.survey).Problems {
			problems.WriteString("  " + safeLines(problem) + "\n")
		}
		rate := float64(b.copied()-before) / time.Since(began).Seconds()
		text := renderCopying(b.copied(), total.Load(), rate) + "\n" + problems.String()
		screen.draw(text, text, fmt.Sprint(strings.Count(text, "\n"), total.Load()))
		if err := wait.Sleep(ctx, watchInterval/2); err != nil {
			return err
		}
	}
}

// countRows returns zero if it cannot tell.
func (b *backfill) countRows(ctx context.Context) (total int64) {
	for _, c := range b.copies {
		rows, err := b.db.Count(ctx, c.Table)
		if err != nil {
			return 0
		}
		total += rows
	}
	return total
}

func (b *backfill) copied() (rows int64) {
	for _, c := range b.copies {
		rows += c.Rows
	}
	return rows
}

// renderCopying takes a total of zero for unknown, and a rate in rows a second.
func renderCopying(rows, total int64, rate float64) string {
	if total == 0 {
		return "Copying: " + quantity(rows, "row")
	}
	total = max(total, rows)
	text := fmt.Sprintf("Copying: %s of %s (%d%%)", number(rows), quantity(total, "row"), 100*rows/total)
	if rate > 0 {
		left := time.Duration(float64(total-rows) / rate * float64(time.Second))
		text += fmt.Sprintf(", %s a second, about %s left",
			number(int64(rate)), formatDuration(left.Round(time.Second)))
	}
	return text
}
