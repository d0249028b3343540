package drift

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"maps"

	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// A Stored is a pipeline's baseline as the metadata database has it.
type Stored struct {
	Baseline
	text string
}

// Load returns the pipeline's baseline, or the zero one if it has none yet.
func Load(ctx context.Context, store *metadata.Store, pipeline string) (stored Stored, err error) {
	stored.text, err = store.Baseline(ctx, pipeline)
	if err != nil || stored.text == "" {
		return stored, err
	}
	if err := json.Unmarshal([]byte(stored.text), &stored.Baseline); err != nil {
		return stored, fmt.Errorf("the stored outline of the source's schema: %w", err)
	}
	return stored, nil
}

// Replace stores the next baseline, and its findings for status to show. also
// makes further changes to the notes in the same commit.
func (s Stored) Replace(
	ctx context.Context, store *metadata.Store, term metadata.Term, next Baseline, also func(*metadata.Notes),
) error {
	// mostFindings keeps the notes small. The rest show as these are mended.
	const mostFindings = 20
	text, err := json.Marshal(next)
	if err != nil {
		return err
	}
	var findings []metadata.Finding
	for _, found := range next.Findings(term.Pipeline) {
		switch {
		case found.Kind != Backfill:
			findings = append(findings, metadata.Finding{Text: found.Text})
		case next.Manual: // any other is no problem, but only a debt
			findings = append(findings, metadata.Finding{Backfill: found.Table, Text: found.Text})
		}
	}
	return store.ReplaceBaseline(ctx, term, s.text, string(text), func(n *metadata.Notes) {
		n.Findings = findings[:min(len(findings), mostFindings)]
		n.Source = next.Notes()
		also(n)
	})
}

// Update changes the stored baseline, whatever others store meanwhile. Made twice, the
// change must give what it gives once.
func Update(ctx context.Context, store *metadata.Store, term metadata.Term, change func(*Baseline)) error {
	for {
		stored, err := Load(ctx, store, term.Pipeline)
		if err != nil {
			return err
		}
		next := stored.Baseline
		next.Tables = maps.Clone(next.Tables)
		change(&next)
		if next.Equal(stored.Baseline) {
			return nil
		}
		if err := stored.Replace(ctx, store, term, next, func(*metadata.Notes) {}); err != nil {
			return err
		}
	}
}

// Notes returns what status and the other workers' guards need of the baseline.
func (b Baseline) Notes() metadata.SourceNotes {
	debts, owed := b.debts()
	return metadata.SourceNotes{
		IsReplica: b.Replica, OwedTables: owed, Debts: debts,
		Retention: b.Retention, Notices: b.Notices(),
		Changed: b.Changed, Digest: b.digest(), Refused: b.refused(), Twins: b.Twins, Seen: b.Seen, Blind: b.Blind,
	}
}

// digest tells apart baselines that differ in their watched tables or columns.
func (b Baseline) digest() string {
	sum := sha256.New()
	for _, name := range sortedKeys(b.Tables) {
		if watched := b.Tables[name].Watched; len(watched) > 0 {
			_, _ = fmt.Fprintln(sum, name, watched) // a hash takes all
		}
	}
	return hex.EncodeToString(sum.Sum(nil)[:8])
}
