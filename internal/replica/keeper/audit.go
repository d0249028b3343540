package keeper

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/replica/drift"
	"github.com/tideline-cdc/tideline/internal/replica/verify"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// This file compares tables with their source, one at a time: those that are owed a
// comparison, and each of the others once in an interval.

// The defaults of the settings under audit.
const (
	defaultInterval = 24 * time.Hour
	defaultRate     = 2000
)

const (
	// patience is how long a comparison waits for the pipeline to deliver the rows in question.
	patience = 2 * time.Minute
	// A comparison that has left doubt is made again after this many times as long as it
	// took, within the bounds.
	retryFactor           = 10
	leastRetry, mostRetry = 30 * time.Second, time.Hour
)

func (k *keeper) auditInterval() time.Duration {
	return cmp.Or(time.Duration(k.Pipeline.Settings.Audit.Every), defaultInterval)
}

func (k *keeper) keepAuditing(ctx context.Context) {
	for {
		select {
		case <-k.looked:
			k.logFailure("audit the replica", k.auditWhatIsDue(ctx))
		case <-ctx.Done():
			return
		}
	}
}

func (k *keeper) auditWhatIsDue(ctx context.Context) error {
	for ctx.Err() == nil {
		source, found := k.nextDue()
		if !found {
			return nil
		}
		ready, err := k.isCaughtUp(ctx)
		if err != nil || !ready {
			return err
		}
		if err := k.audit(ctx, source); err != nil {
			return err
		}
	}
	return nil
}

// nextDue prefers a table that is owed a comparison.
func (k *keeper) nextDue() (due schema.Table, found bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, source := range k.tables {
		t, known := k.state.Tables[source.Name], k.baseline.Tables[source.Name]
		isOwed := known.Comparison.Exists() && !t.paid.Equal(known.Comparison.Since)
		switch {
		case known.Need.Exists(), time.Now().Before(t.Next):
		case isOwed:
			return source, true
		case found:
		case !t.Next.IsZero(), k.isAuditDue(t):
			due, found = source, true
		}
	}
	return due, found
}

func (k *keeper) isAuditDue(t *table) bool {
	return !k.Pipeline.Settings.Audit.Disabled && time.Since(cmp.Or(t.Last.At, t.Since)) >= k.auditInterval()
}

// isCaughtUp is false while most rows that differ would only be on their way.
func (k *keeper) isCaughtUp(ctx context.Context) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	survey, err := k.Store.Survey(ctx, k.name)
	if err != nil {
		return false, err
	}
	isCopying := slices.ContainsFunc(survey.Partitions, metadata.PartitionStatus.IsUnfinishedSnapshot)
	allowed := patience/2 + time.Duration(k.Pipeline.Settings.Source.HeartbeatInterval)
	return !isCopying && survey.At.Sub(survey.Position()) < allowed, nil
}

// audit compares a table, or goes on with its comparison. After a failure that goes on later.
func (k *keeper) audit(ctx context.Context, source schema.Table) error {
	k.mu.Lock()
	t, known := k.state.Tables[source.Name], k.baseline.Tables[source.Name]
	k.mu.Unlock()
	k.Logger.Info("a comparison has begun", "table", source.Name)
	began := time.Now()
	result, err := k.compare(ctx, source.Name, t, known)
	isEqual := err == nil && result.Unchecked+result.Differing == 0
	if isEqual && known.Comparison.Exists() {
		compared := func(b *drift.Baseline) { b.Compared(source.Name, result.At) }
		err = drift.Update(ctx, k.Store, k.Pipeline.Term, compared)
	}

	k.mu.Lock()
	t.Next = time.Time{}
	if ctx.Err() == nil && (err != nil || !isEqual) {
		t.Next = time.Now().Add(min(max(retryFactor*time.Since(began), leastRetry), mostRetry, k.auditInterval()))
	}
	k.unaudited = ""
	if err == nil {
		t.Last, t.UnderWay = result, nil
	} else if ctx.Err() == nil {
		k.unaudited = fmt.Sprintf("the comparison of table %s failed, and is tried again; "+
			"`tideline verify %s --table %[1]s` may show why", source.Name, k.name)
	}
	if err == nil && isEqual {
		t.paid = known.Comparison.Since
	}
	k.mu.Unlock()
	if err != nil {
		return err
	}
	k.Logger.Info("a comparison has ended", "table", source.Name, "rows", result.Rows,
		"differing", result.Mended+result.Differing, "took", time.Since(began).Round(time.Millisecond))
	if result.Mended+result.Differing > 0 {
		k.Logger.Warn("an audit found rows that differ",
			"table", source.Name, "mended", result.Mended, "left", result.Differing)
	}
	return nil
}

func (k *keeper) compare(ctx context.Context, name string, t *table, known drift.Table) (protocol.TableAudit, error) {
	now, err := k.Source.Now(ctx)
	if err != nil {
		return protocol.TableAudit{}, err
	}
	setAside, err := k.rowsSetAside(ctx, name)
	if err != nil {
		return protocol.TableAudit{}, err
	}
	k.mu.Lock()
	if c := t.UnderWay; c == nil || c.BegunAt.Before(known.Comparison.Since) || c.BegunAt.Before(known.FilledAt) {
		t.UnderWay = &comparison{BegunAt: now.UTC()}
	}
	from, equalAt := *t.UnderWay, t.Last.EqualAt
	k.mu.Unlock()

	settings := k.Pipeline.Settings.Audit
	audit := &verify.Audit{
		After: from.After, Earlier: from.Summary, SetAside: setAside,
		OnlyWritten: k.Pipeline.SnapshotAt.IsZero() && known.FilledAt.IsZero(),
		Checkpoint: func(after tideline.Key, summary verify.Summary) {
			k.mu.Lock()
			defer k.mu.Unlock()
			t.UnderWay = &comparison{BegunAt: from.BegunAt, After: after, Summary: summary}
		},
	}
	if !known.Comparison.Exists() {
		audit.Pace = rate.Limit(cmp.Or(settings.Rate, defaultRate))
	}
	summary, err := verify.Job{
		Pipeline: k.name, Store: k.Store, Detector: detector{k.WakeDetector}, Source: k.Source, Target: k.Target,
		Tables: []string{name}, Patience: patience, Audit: audit,
		// Where the stream leaves changes out on purpose, a difference may be meant.
		Repair: (settings.Repair == nil || *settings.Repair) && !k.Pipeline.Omits,
		Report: func(verify.Finding) error { return nil },
	}.Run(ctx)
	result := protocol.TableAudit{
		At: from.BegunAt, EqualAt: equalAt, Rows: summary.Rows, Mended: summary.Repaired,
		Differing: summary.Differences() - summary.Foreign, Foreign: summary.Foreign, Unchecked: summary.Unchecked,
	}
	if result.Differing+result.Unchecked == 0 {
		result.EqualAt = from.BegunAt
	}
	return result, err
}

// rowsSetAside returns those with a dead letter. A repair would only be refused again.
func (k *keeper) rowsSetAside(ctx context.Context, table string) (map[rowcodec.RowID]bool, error) {
	letters, err := k.Store.DeadLetters(ctx, k.name)
	rows := make(map[rowcodec.RowID]bool)
	for _, letter := range letters {
		if letter.Table == table {
			rows[rowcodec.RowOf(table, letter.KeyJSON)] = true
		}
	}
	return rows, err
}

// A detector runs for as long as the keeper does.
type detector struct{ wake func() }

func (detector) Owns(context.Context, metadata.Term) (bool, error) { return true, nil }

func (d detector) Wake(context.Context) error {
	d.wake()
	return nil
}
