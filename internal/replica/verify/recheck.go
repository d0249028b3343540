package verify

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
)

const (
	// Two changes of a row can share a commit time, so a row that is newer than
	// the time waited for may be caught between them. It counts as wrong only
	// if it is wrong this many times in a row.
	attempts = 3
	// concurrentReads bounds the reads of the source at different times.
	concurrentReads = 8
)

// A verdict is what a recheck made of a suspect. It has no kind if the row is right.
type verdict struct {
	suspect
	Finding
	// certain is false if the row may have been caught between two changes.
	certain bool
	// isForeign is true of an extra row that has no version.
	isForeign bool
}

// resolveSuspects decides on the suspects, repairs them if asked to, and reports them.
func (r *run) resolveSuspects(ctx context.Context) error {
	verdicts, err := r.recheck(ctx, r.suspects)
	if err != nil {
		return err
	}
	r.suspects = nil
	clear(r.pending)
	if r.Repair {
		err = r.repair(ctx, verdicts)
	}
	for _, v := range verdicts {
		if v.Kind == Extra && v.isForeign {
			r.countForeign()
		}
		if v.Kind != "" {
			v.Table, v.Key = v.table.Name, tideline.Values(v.key.String())
			if err := r.report(v.Finding); err != nil {
				return err
			}
		}
	}
	return err
}

// recheck returns a verdict for each suspect, in order.
func (r *run) recheck(ctx context.Context, suspects []suspect) ([]*verdict, error) {
	verdicts := make([]*verdict, len(suspects))
	for i, s := range suspects {
		verdicts[i] = &verdict{suspect: s}
	}
	open := verdicts
	for n := 0; n < attempts && len(open) > 0; n++ {
		t, reasons, err := r.await(ctx, suspects)
		if err != nil {
			return nil, err
		}
		var ready []*verdict
		for i, v := range open {
			v.Finding, v.certain = (Finding{Kind: Unchecked, Reason: reasons[i]}), true
			if reasons[i] == "" {
				ready = append(ready, v)
			}
		}
		for _, batch := range batches(ready) {
			if err := r.judge(ctx, batch, t); err != nil {
				return nil, err
			}
		}
		open, suspects = nil, nil
		for _, v := range ready {
			if !v.certain {
				open, suspects = append(open, v), append(suspects, v.suspect)
			}
		}
	}
	return verdicts, nil
}

// batches cuts verdicts into bounded runs of one table each.
func batches(verdicts []*verdict) (all [][]*verdict) {
	for start, i := 0, 1; i <= len(verdicts); i++ {
		if i == len(verdicts) || verdicts[i].table.Name != verdicts[start].table.Name {
			all = append(all, replica.Split(verdicts[start:i], batchBytes, func(v *verdict) int {
				return weight(v.size)
			})...)
			start = i
		}
	}
	return all
}

// judge compares rows whose changes are delivered through t.
func (r *run) judge(ctx context.Context, batch []*verdict, t time.Time) error {
	table := batch[0].table
	stored, err := r.readTarget(ctx, table, keysOf(batch))
	if err != nil {
		return err
	}
	now, err := r.Source.Now(ctx)
	if err != nil {
		return err
	}
	type group struct {
		verdicts []*verdict
		stored   []sink.Row
	}
	groups := make(map[time.Time]group)
	for i, v := range batch {
		at := t.UTC()
		if version := stored[i].Version; version.After(now) { // a read at that time would wait for it
			v.Reason = "its version in the target lies in the future, " +
				"so the sink ignores its changes; delete the version record"
			continue
		} else if version.After(t) {
			at = version.UTC()
		}
		groups[at] = group{append(groups[at].verdicts, v), append(groups[at].stored, stored[i])}
	}
	reads, ctx := errgroup.WithContext(ctx)
	reads.SetLimit(concurrentReads)
	for at, g := range groups {
		reads.Go(func() error { return r.judgeAt(ctx, table, g.verdicts, g.stored, at, at.Equal(t)) })
	}
	return reads.Wait()
}

func (r *run) judgeAt(
	ctx context.Context, table *schema.Table, verdicts []*verdict, stored []sink.Row, at time.Time, closed bool,
) error {
	rows, err := r.readSource(ctx, *table, keysOf(verdicts), at)
	for i := range rows {
		v := verdicts[i]
		if shape.IsUndecided(&rows[i]) {
			v.Kind, v.Reason = Unchecked, "source.where fails on this row"
			continue
		}
		v.Kind, v.Columns = r.compare(table, rows[i].New, stored[i])
		v.isForeign = v.Kind == Extra && stored[i].Version.IsZero()
		v.certain = closed || v.Kind == ""
	}
	return err
}

func keysOf(verdicts []*verdict) []tideline.Key {
	keys := make([]tideline.Key, len(verdicts))
	for i, v := range verdicts {
		keys[i] = v.key
	}
	return keys
}
