package cli

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tideline-cdc/tideline/internal/control/preflight"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/replica/drift"
	"github.com/tideline-cdc/tideline/internal/replica/snapshot"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

const backfillHelp = `Copy tables' rows to the sink while the stream goes on, and show the progress. The
workers do the copying: it goes on if this command ends, and the same command
shows it again.

A replica never lets a copied row overwrite a newer change or bring back a
deleted row. An event sink may get a copied row after a newer change, so it needs
--unordered, and a consumer that compares commit times.`

const backfillExample = `  tideline backfill shop Invoices
  tideline backfill shop Invoices Payments --detach`

// A backfill is one `tideline backfill`.
type backfill struct {
	*app
	unordered, detach bool

	p  *pipeline
	db *source.Database
	// copies are in the order of their tables' names.
	copies []*tableCopy
}

// A tableCopy is one table's backfill.
type tableCopy struct {
	Table string `json:"table"`
	// At is the time of the source that it copies.
	At   time.Time `json:"at"`
	Rows int64     `json:"rows"`
	Done bool      `json:"done"`
	// Surplus is true if the replica may have rows that no copy removes.
	Surplus bool `json:"surplus,omitempty"`
}

func (a *app) backfillCommand() *cobra.Command {
	b := &backfill{app: a}
	command := a.pipelineCommand(&cobra.Command{
		Use:   "backfill NAME TABLE...",
		Short: "Copy tables' rows while the stream goes on",
		Args:  arguments(2, unlimited),
		Long:  backfillHelp, Example: backfillExample,
	}, b.run)
	command.Flags().BoolVar(&b.detach, "detach", false, "begin the copy, and do not wait for it")
	command.Flags().BoolVar(&b.unordered, "unordered", false,
		"allow an event sink, which gets the rows out of order with their changes")
	return command
}

func (b *backfill) run(ctx context.Context, p *pipeline, names []string) (err error) {
	settings := p.survey.Pipeline.Settings
	if driver, _ := builtin.ByType(settings.Sink.Type); !driver.Replica && !driver.Sorts && !b.unordered {
		return failf(exitBadInput,
			"a %s sink keeps no version of a row, so a copied row may reach it after a newer change of that row. "+
				"If its consumer goes by commitTime, add --unordered", settings.Sink.Type)
	}
	if err := p.requireCopying(); err != nil {
		return err
	}
	b.db, err = source.Open(ctx, settings.Source)
	if err != nil {
		return err
	}
	defer b.db.Close()
	if err := b.checkMaskKey(ctx, p, b.db); err != nil {
		return err
	}
	b.p = p
	if err := b.order(ctx, names); err != nil {
		return err
	}
	if !b.detach {
		if err := b.follow(ctx); err != nil {
			return err
		}
	}
	return b.print(struct {
		Pipeline string       `json:"pipeline"`
		Tables   []*tableCopy `json:"tables"`
	}{p.name, b.copies}, b.render())
}

func (p *pipeline) requireCopying() error {
	if p.state != protocol.Running {
		return fmt.Errorf("%s is %s, and only a running pipeline copies tables; "+
			"a backfill that has begun goes on once it runs", p.name, p.state)
	}
	return nil
}

// order adds tasks for the tables, except those that a backfill is filling already.
func (b *backfill) order(ctx context.Context, names []string) error {
	ctx, cancel := context.WithTimeout(ctx, min(4*callTimeout, b.timeout))
	defer cancel()
	p, stored := b.p, b.p.survey.Pipeline
	settings := stored.Settings
	settings.Name = p.name
	// A need that was found only after this copy's time would not count as met by it.
	last, err := drift.Load(ctx, p.store, p.name)
	if err != nil {
		return p.explain(err)
	}
	baseline, _, err := drift.Review(ctx, b.db, settings, last.Baseline)
	// What this shell may list says nothing of the workers.
	baseline.Unlisted, baseline.Blind = last.Unlisted, last.Blind
	var now time.Time
	var delivered []schema.Table
	if err == nil {
		now, err = b.db.Now(ctx)
	}
	if err == nil {
		delivered, err = b.db.TablesAt(ctx, now, "")
	}
	if err != nil {
		return failf(exitFailed, "%w", preflight.Explain("source.database", settings.Source.Database, err))
	}
	tables := make(map[string]schema.Table)
	for _, name := range names {
		table, err := tableNamed(delivered, name)
		if err != nil {
			return err
		}
		tables[table.Name] = table
	}
	var fresh []schema.Table
	for _, name := range slices.Sorted(maps.Keys(tables)) {
		need := baseline.Tables[name].Need
		c := &tableCopy{Table: name, At: p.survey.Notes.Backfills[name], Surplus: need.Surplus}
		c.count(p.survey)
		if c.Done || c.At.Before(need.Since) {
			c.At = now.UTC()
			c.Rows = 0
			c.Done = false
			fresh = append(fresh, tables[name])
		}
		b.copies = append(b.copies, c)
	}
	if len(fresh) == 0 {
		return nil
	}
	if err := last.Replace(ctx, p.store, stored.Term, baseline, func(*metadata.Notes) {}); err != nil {
		return p.explain(err)
	}
	if err := snapshot.OrderBackfill(ctx, p.store, stored, fresh, now); err != nil {
		return p.explain(err)
	}
	return b.wake(ctx, p)
}

// count takes the copy's progress from a survey.
func (c *tableCopy) count(survey *metadata.Survey) {
	c.Rows, c.Done = 0, true
	for _, task := range survey.Partitions {
		if task.SnapshotTable == c.Table && task.StartTimestamp.Equal(c.At) {
			c.Rows, c.Done = c.Rows+task.Changes, c.Done && !task.IsUnfinishedSnapshot()
		}
	}
}

func (b *backfill) render() string {
	var lines []string
	for _, c := range b.copies {
		table := safe(c.Table)
		if c.Done {
			lines = append(lines, fmt.Sprintf("Copied %s: %s.", table, quantity(c.Rows, "row")))
		} else {
			lines = append(lines,
				fmt.Sprintf("%s is being copied; `tideline status %s` shows how far.", table, b.p.name))
		}
		if c.Surplus {
			lines = append(lines, "The sink may have rows that are gone from it; the pipeline removes those next.")
		}
	}
	return strings.Join(lines, "\n")
}
