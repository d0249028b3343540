// Package verify compares a pipeline's source with its replica, row by row,
// while both keep changing.
//
// A first look at a row only makes it a suspect, since its latest change may be
// on its way. Once all of a key's changes up to a time t are delivered, a
// replica's row with version V must equal the source's at exactly max(t, V).
// That test decides, and holds even for a row that never stops changing.
package verify

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/time/rate"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// Google's clients retry an unreachable server until their deadline.
const callTimeout = time.Minute

// ErrNoTable reports a name in [Job.Tables] that is not the pipeline's.
var ErrNoTable = errors.New("the pipeline delivers no table")

// A Kind is what was found of a row.
type Kind string

// The kinds. All but Unchecked are differences.
const (
	Missing   Kind = "missing"
	Extra     Kind = "extra"
	Differing Kind = "differing"
	Unchecked Kind = "unchecked"
)

// A Finding is a row that is wrong in the replica, or could not be checked.
type Finding struct {
	Kind  Kind            `json:"kind"`
	Table string          `json:"table"`
	Key   tideline.Values `json:"key"`
	// ID is set, and Key is empty, for a target's row whose ID is no key of the table.
	ID string `json:"id,omitempty"`
	// Columns names those that differ.
	Columns []string `json:"columns,omitempty"`
	// Repaired is true once the row was written again and then found right.
	Repaired bool `json:"repaired,omitempty"`
	// Reason says why the row was not checked, or not repaired.
	Reason string `json:"reason,omitempty"`
}

// A Summary counts what a run has read and found.
type Summary struct {
	// AsOf is set if the pipeline was not running or is past its end, and is
	// then the time at which the source was read.
	AsOf      time.Time `json:"asOf,omitzero"`
	Tables    int       `json:"tables"`
	Rows      int64     `json:"rows"`
	Missing   int64     `json:"missing"`
	Extra     int64     `json:"extra"`
	Differing int64     `json:"differing"`
	Repaired  int64     `json:"repaired"`
	Unchecked int64     `json:"unchecked"`
	// Foreign counts, in an audit, the extra rows that the pipeline did not write.
	Foreign int64 `json:"foreign,omitempty"`
}

// Differences counts the rows that are still wrong.
func (s Summary) Differences() int64 { return s.Missing + s.Extra + s.Differing - s.Repaired }

// Progress is what a run is doing. Total is zero if it is not known.
type Progress struct {
	Step        string
	Done, Total int64
}

// A Detector is the pipeline's workflow.
type Detector interface {
	// Owns reports whether the execution that began the term is running.
	Owns(ctx context.Context, term metadata.Term) (bool, error)
	// Wake has it look for new queues now.
	Wake(ctx context.Context) error
}

// A Source is a [source.Database], which shapes rows as the pipeline does.
type Source interface {
	Now(ctx context.Context) (time.Time, error)
	TablesAt(ctx context.Context, at time.Time, only string) ([]schema.Table, error)
	Count(ctx context.Context, table string) (int64, error)
	Page(ctx context.Context, table schema.Table, after tideline.Key, limit int, at time.Time, visit source.Visit) error
	Lookup(
		ctx context.Context, table schema.Table, keys []tideline.Key, at time.Time, visit source.Visit,
	) (time.Time, error)
}

// A Job is one verification.
type Job struct {
	Pipeline string
	Store    *metadata.Store
	Detector Detector
	Source   Source
	Target   sink.Replica

	// Tables limits the job to some tables.
	Tables []string
	// Repair has the pipeline write each wrong row again.
	Repair bool
	// Patience is how long to wait for a pipeline that delivers none of the
	// rows in question.
	Patience time.Duration

	// Audit is nil for a job that an operator has ordered.
	Audit *Audit

	// Report gets each finding once it is certain.
	Report func(Finding) error
	// Progress may be nil, which saves counting each table's rows.
	Progress func(Progress)
}

type run struct {
	Job
	summary Summary
	// suspects holds each row once, as pending records.
	suspects []suspect
	pending  map[rowcodec.RowID]bool
	// overdue is a time that the pipeline failed to reach. Until it does,
	// nothing waits for it again.
	overdue time.Time
	// limiter and checkpointAt are an audit's.
	limiter      *rate.Limiter
	checkpointAt time.Time
}

// Run compares the tables. With an error, the summary covers what was done.
func (j Job) Run(ctx context.Context) (Summary, error) {
	r := &run{Job: j, pending: make(map[rowcodec.RowID]bool), checkpointAt: time.Now()}
	if j.Audit != nil {
		r.summary = j.Audit.Earlier
		r.summary.AsOf = time.Time{}
	}
	if j.Audit != nil && j.Audit.Pace > 0 {
		r.limiter = rate.NewLimiter(j.Audit.Pace, batchRows)
	}
	err := r.run(ctx)
	if source.IsTooOld(err) {
		err = fmt.Errorf("the source no longer keeps its rows as they were at the pipeline's position; "+
			"let the pipeline catch up, or raise the database's version_retention_period: %w", err)
	}
	return r.summary, err
}

func (r *run) run(ctx context.Context) error {
	if err := r.begin(ctx); err != nil {
		return err
	}
	tables, err := r.tables(ctx)
	if err != nil {
		return err
	}
	if err := r.awaitSnapshot(ctx); err != nil {
		return err
	}
	for _, table := range tables {
		rows, err := r.scanSource(ctx, table)
		if err == nil {
			err = r.scanTarget(ctx, table, rows)
		}
		if err != nil {
			return fmt.Errorf("table %s: %w", table.Name, err)
		}
		r.summary.Tables++
	}
	return r.resolveSuspects(ctx)
}

func (r *run) begin(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	state, err := r.readState(ctx)
	if err != nil {
		return err
	}
	switch {
	case r.Repair && state.phase != metadata.Running:
		return fmt.Errorf(
			"only a running pipeline can repair rows, and %s is %s; start or resume it, or leave out --repair",
			r.Pipeline, strings.ToLower(string(state.phase)))
	case state.atRest() && state.snapshotting():
		return errors.New("the pipeline stopped before its snapshot was finished; start it again first")
	}
	now, err := r.Source.Now(ctx)
	if err != nil {
		return fmt.Errorf("read the source: %w", err)
	}
	if at := state.compareTime(now); at.Before(now) {
		r.summary.AsOf = at
	}
	return nil
}

func (r *run) tables(ctx context.Context) ([]schema.Table, error) {
	only := ""
	if r.Audit != nil { // it spells its table as the source does
		only = r.Tables[0]
	}
	all, err := r.Source.TablesAt(ctx, r.summary.AsOf, only)
	if err != nil {
		return nil, err
	}
	if len(all) == 0 {
		return nil, errors.New("the pipeline delivers no table, " +
			"so there is nothing to compare; check that its stream exists and watches some")
	}
	var names []string
	for _, table := range all {
		names = append(names, table.Name)
	}
	for _, name := range r.Tables {
		if !containsName(names, name) {
			return nil, fmt.Errorf("%w %q; it delivers %s", ErrNoTable, name, strings.Join(names, ", "))
		}
	}
	return slices.DeleteFunc(all, func(t schema.Table) bool {
		return len(r.Tables) > 0 && !containsName(r.Tables, t.Name)
	}), nil
}

func containsName(names []string, name string) bool {
	return slices.ContainsFunc(names, func(n string) bool { return strings.EqualFold(n, name) })
}

func (r *run) report(f Finding) error {
	switch f.Kind {
	case Missing:
		r.summary.Missing++
	case Extra:
		r.summary.Extra++
	case Differing:
		r.summary.Differing++
	case Unchecked:
		r.summary.Unchecked++
	}
	if f.Repaired {
		r.summary.Repaired++
	}
	return r.Report(f)
}

func (r *run) progress(step string, done, total int64) {
	if r.Progress != nil {
		r.Progress(Progress{step, done, total})
	}
}
