package main

import (
	"context"
	"fmt"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// A meter is what a pipeline has asked of the services so far.
type meter struct {
	at      time.Time
	actions actions
	// queries are of the change stream. Reads and writes are of the metadata.
	queries, reads, writes int
}

func (l *live) meter(ctx context.Context) (m meter, err error) {
	m.actions, err = l.rig.actionsSoFar(ctx)
	calls := l.rig.simulator.Calls(l.settings.Metadata.Database)
	m.at = time.Now()
	m.queries = len(l.stream.Queries(simulator.AnyPartition))
	m.writes = calls["Commit"]
	m.reads = calls["Read"] + calls["StreamingRead"] + calls["ExecuteSql"] + calls["ExecuteStreamingSql"]
	return m, err
}

func (r *rig) idleWorkflow(ctx context.Context) error {
	// Counts, unlike times, do not mind a busy machine.
	r.generateAhead()
	return r.idle(ctx, tideline.SequencingWorkflow, 10, r.scaled(60, 10), r.note)
}

func (r *rig) idleExpress(ctx context.Context) error {
	return r.idle(ctx, tideline.SequencingExpress, r.scaled(1000, 10),
		r.scaled(30, 10), func(name string, value float64, unit string) {
			r.atMost(name, value, 5000, unit)
		})
}

// idle scales what some seconds cost to an hour. It gives the actions to judge.
func (r *rig) idle(
	ctx context.Context,
	sequencing tideline.Sequencing,
	partitions, seconds int,
	judge func(name string, value float64, unit string),
) error {
	l, err := r.startLive(ctx, sequencing, partitions)
	if err != nil {
		return err
	}
	before, err := l.meter(ctx)
	if err != nil {
		return err
	}
	if err := wait.Sleep(ctx, time.Duration(seconds)*time.Second-metricsDelay); err != nil {
		return err
	}
	after, err := l.meter(ctx)
	if err != nil {
		return err
	}
	// A pipeline that had died would be cheap too.
	if _, err := l.awaitAll(ctx, l.commitAround()); err != nil {
		return err
	}
	if err := l.end(ctx, tally.exactly); err != nil {
		return err
	}
	window, billed := after.at.Sub(before.at), after.actions.since(before.actions)
	fmt.Printf("  actions in %s: %s\n", window.Round(time.Second), billed)
	label := fmt.Sprintf("`%s`, %s idle partitions: ", sequencing, number(float64(partitions)))
	judge(label+"Temporal actions", billed.total()/window.Hours(), "an hour")
	r.note(label+"change stream queries", float64(after.queries-before.queries)/window.Hours(), "an hour")
	r.note(label+"metadata reads", float64(after.reads-before.reads)/window.Hours(), "an hour")
	r.note(label+"metadata commits", float64(after.writes-before.writes)/window.Hours(), "an hour")
	return nil
}
