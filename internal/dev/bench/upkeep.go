package main

import (
	"context"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

// This file measures a replica's audit. The table orders is on the emulator, and is
// copied and audited. The table items is only in the stream.

// often is the shortest interval of an audit.
const often = tideline.Duration(10 * time.Second)

var (
	auditBegun = regexp.MustCompile(`a comparison has begun.*table=orders`)
	auditEnded = regexp.MustCompile(`a comparison has ended.*table=orders rows=(\d+) differing=0 took=(\S+)`)
)

// A replicaTrial is a pipeline without an end into a PostgreSQL server of its own.
type replicaTrial struct {
	*live
	db   *pgxpool.Pool
	rows int
}

func (r *rig) audits(ctx context.Context) error {
	rows := r.scaled(20_000, 500)
	_, _, small, err := r.copyAndAudit(ctx, rows)
	if err != nil {
		return err
	}
	t, copied, large, err := r.copyAndAudit(ctx, 10*rows)
	if err != nil {
		return err
	}
	r.atLeast("The audit, not paced: rows a second against a snapshot's", large.Rate/copied.Rate, 0.5, "x")
	r.note("The audit: peak memory", large.PeakMiB, "MiB")
	r.atMost("The audit: that peak against a tenth of the rows", large.PeakMiB/small.PeakMiB, 1.5, "x")

	beside, err := t.streamBurst(ctx, "the stream, beside an audit", tideline.Audit{Every: often})
	if err != nil {
		return err
	}
	alone, err := t.streamBurst(ctx, "the stream alone", tideline.Audit{Disabled: true})
	if err != nil {
		return err
	}
	r.atLeast("The stream's rate beside an audit at the default pace, against none", beside.Rate/alone.Rate, 0.9, "x")
	return nil
}

func (r *rig) newReplicaTrial(ctx context.Context, rows int) (*replicaTrial, error) {
	l, err := r.newLive(ctx, "", 8)
	if err != nil {
		return nil, err
	}
	server, err := devstack.StartPostgres(ctx)
	if err != nil {
		return nil, err
	}
	r.atClose(server.Stop)
	db, err := pgxpool.New(ctx, server.URL)
	if err != nil {
		return nil, err
	}
	r.atClose(db.Close)
	l.settings.Sink = tideline.SinkConfig{Type: "postgres", URL: server.URL}
	l.settings.Source.Start, l.settings.Source.Snapshot = tideline.Moment{}, true
	t := &replicaTrial{live: l, db: db, rows: rows}
	return t, t.fillOrders(ctx)
}

func (t *replicaTrial) fillOrders(ctx context.Context) error {
	const perCommit = 500 // the emulator is slow with more
	emulator, database := t.rig.spanner, t.stream.Database
	// Recording these rows would only slow the emulator, since the simulator serves the stream.
	if err := emulator.UpdateDDL(ctx, database, "ALTER CHANGE STREAM changes SET FOR items"); err != nil {
		return err
	}
	source, err := emulator.Client(ctx, database)
	if err != nil {
		return err
	}
	defer source.Close()
	for first := 0; first < t.rows; first += perCommit {
		var mutations []*spanner.Mutation
		for id := first; id < min(t.rows, first+perCommit); id++ {
			mutations = append(mutations, spanner.Insert(orders.Name, []string{"id", "a"}, []any{id, liveValue}))
		}
		if _, err := source.Apply(ctx, mutations); err != nil {
			return err
		}
	}
	return emulator.UpdateDDL(ctx, database, "ALTER CHANGE STREAM changes SET FOR ALL")
}

// copyAndAudit gives the snapshot and the audit a worker each, so that their memory is their own.
func (r *rig) copyAndAudit(ctx context.Context, rows int) (t *replicaTrial, copied, audited measurement, err error) {
	t, err = r.newReplicaTrial(ctx, rows)
	if err == nil {
		copied, err = t.copyOrders(ctx)
	}
	if err == nil {
		audited, err = t.auditOrders(ctx)
	}
	return t, copied, audited, err
}

func (t *replicaTrial) copyOrders(ctx context.Context) (measurement, error) {
	if err := t.startWith(ctx, tideline.Audit{Disabled: true}); err != nil {
		return measurement{}, err
	}
	if err := t.untilReplicaHas(ctx, orders, t.rows); err != nil {
		return measurement{}, err
	}
	return t.stop(ctx, timed(fmt.Sprint("a snapshot of ", t.rows), t.rows, time.Since(t.began)))
}

func (t *replicaTrial) auditOrders(ctx context.Context) (measurement, error) {
	const unreachable = 1_000_000_000
	if err := t.startWith(ctx, tideline.Audit{Every: often, Rate: unreachable}); err != nil {
		return measurement{}, err
	}
	line, err := t.untilLogged(ctx, auditEnded)
	if err != nil {
		return measurement{}, err
	}
	if line[1] != strconv.Itoa(t.rows) {
		return measurement{}, fmt.Errorf("the audit compared %s of %d rows", line[1], t.rows)
	}
	took, err := time.ParseDuration(line[2])
	if err != nil {
		return measurement{}, err
	}
	return t.stop(ctx, timed(fmt.Sprint("an audit of ", t.rows), t.rows, took))
}

// streamBurst times inserts into items, from the first commit until the replica has all.
func (t *replicaTrial) streamBurst(ctx context.Context, name string, audit tideline.Audit) (measurement, error) {
	if _, err := t.db.Exec(ctx, "CHECKPOINT"); err != nil {
		return measurement{}, err
	}
	if err := t.startWith(ctx, audit); err != nil {
		return measurement{}, err
	}
	if !audit.Disabled {
		if _, err := t.untilLogged(ctx, auditBegun); err != nil {
			return measurement{}, err
		}
	}
	insert := func(count int) error {
		for range count {
			id := t.timeline.Count()
			t.commit(t.tokens[id%len(t.tokens)], id)
		}
		return t.untilReplicaHas(ctx, items, t.timeline.Count())
	}
	// After these the pipeline reads, and goes in bulk.
	if err := insert(t.rig.scaled(10_000, 100)); err != nil {
		return measurement{}, err
	}
	changes, began := t.rig.scaled(300_000, 1000), time.Now()
	if err := insert(changes); err != nil {
		return measurement{}, err
	}
	m := timed(name, changes, time.Since(began))
	if t.logged(auditEnded) != nil {
		return m, fmt.Errorf("%s: the audit ended too soon", name)
	}
	return t.stop(ctx, m)
}

func (t *replicaTrial) startWith(ctx context.Context, audit tideline.Audit) error {
	t.settings.Audit = audit
	return t.start(ctx)
}

// stop ends the pipeline and its worker, and records the measurement.
func (t *replicaTrial) stop(ctx context.Context, m measurement) (measurement, error) {
	if err := t.rig.client.CancelWorkflow(ctx, t.name, ""); err != nil {
		return m, err
	}
	_ = t.rig.client.GetWorkflow(ctx, t.name, "").Get(ctx, nil) // it was cancelled
	_ = t.worker.Stop()                                         // account reports the status
	if err := t.worker.account(&m); err != nil {
		return m, err
	}
	t.rig.record(m)
	return m, nil
}

func (t *replicaTrial) untilReplicaHas(ctx context.Context, table *simulator.Table, rows int) error {
	return t.until(ctx, "the replica has all of "+table.Name, func() bool {
		// The last row is cheap to look for, and comes about last.
		query := fmt.Sprintf("SELECT count(*) FROM %s WHERE EXISTS (SELECT FROM %[1]s WHERE id = $1)", table.Name)
		var found int
		err := t.db.QueryRow(ctx, query, rows-1).Scan(&found)
		return err == nil && found == rows
	})
}

// logged returns the first match in the worker's log, with its groups, or nil.
func (t *replicaTrial) logged(line *regexp.Regexp) []string {
	log, _ := os.ReadFile(t.worker.log)
	return line.FindStringSubmatch(string(log))
}

func (t *replicaTrial) untilLogged(ctx context.Context, line *regexp.Regexp) ([]string, error) {
	err := t.until(ctx, "the worker logs "+line.String(), func() bool { return t.logged(line) != nil })
	return t.logged(line), err
}
