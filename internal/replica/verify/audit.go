package verify

import (
	"context"
	"time"

	"golang.org/x/time/rate"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// checkpointInterval is how much of an audit a crash repeats. Each checkpoint may wait for the pipeline.
const checkpointInterval = 20 * time.Second

// An Audit is what a [Job] of one table has more if nobody has ordered it. It removes no
// row of which the replica has no version, since the pipeline did not write that.
type Audit struct {
	// Pace is the most rows that it reads in a second, or zero for any number.
	Pace rate.Limit
	// OnlyWritten passes over all rows without a version, for a table that was never copied.
	OnlyWritten bool
	// SetAside are rows that are not to be repaired.
	SetAside map[rowcodec.RowID]bool

	// Checkpoint is told now and then up to which key the source's rows are decided. A
	// later job goes on from there with After and Earlier.
	Checkpoint func(after tideline.Key, summary Summary)
	After      tideline.Key
	Earlier    Summary
}

// pace waits until so many more rows may be read.
func (r *run) pace(ctx context.Context, rows int) error {
	if r.limiter == nil {
		return nil
	}
	return r.limiter.WaitN(ctx, rows)
}

// checkpoint is called after each page of the source, and does nothing if it is too soon for another.
func (r *run) checkpoint(ctx context.Context, after tideline.Key) error {
	if r.Audit == nil || time.Since(r.checkpointAt) < checkpointInterval {
		return nil
	}
	if err := r.resolveSuspects(ctx); err != nil {
		return err
	}
	r.Audit.Checkpoint(after, r.summary)
	r.checkpointAt = time.Now()
	return nil
}

// spares reports whether a wrong row is to be left as it is.
func (r *run) spares(v *verdict) bool {
	return r.Audit != nil && (v.isForeign || r.Audit.SetAside[v.id])
}

func (r *run) countForeign() {
	if r.Audit != nil {
		r.summary.Foreign++
	}
}
