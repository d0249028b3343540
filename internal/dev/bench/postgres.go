package main

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/postgres"
)

const (
	upsertRows, upsertConnections = 1000, 4

	createBaselines = `CREATE TABLE plain (id bigint PRIMARY KEY, n bigint, tie bigint, a text, b text);
		CREATE TABLE by_row (LIKE plain INCLUDING ALL)`
	onConflict   = ` ON CONFLICT (id) DO UPDATE SET n = excluded.n, tie = excluded.tie, a = excluded.a, b = excluded.b`
	upsertOne    = `INSERT INTO by_row (id, n, tie, a, b) VALUES ($1, $2, NULL, $3, $4)` + onConflict
	upsertArrays = `INSERT INTO plain (id, n, tie, a, b)
		SELECT id, n, NULL, a, b FROM unnest($1::bigint[], $2::bigint[], $3::text[], $4::text[]) AS r (id, n, a, b)` +
		onConflict
	spoilRows     = `UPDATE items SET n = -1; UPDATE plain SET n = -1; UPDATE by_row SET n = -1`
	compareTables = `SELECT count(*), count(*) FILTER (WHERE (p.id, p.n, p.tie, p.a, p.b) IS DISTINCT
		FROM (i.id, i.n, i.tie, i.a, i.b))
		FROM plain p FULL JOIN items i ON p.id = i.id`
)

func (r *rig) postgres(ctx context.Context) error {
	server, err := devstack.StartPostgres(ctx)
	if err != nil {
		return err
	}
	r.atClose(server.Stop)
	db, err := pgxpool.New(ctx, server.URL)
	if err != nil {
		return err
	}
	defer db.Close()
	// Only inserts, so that the baseline has whole rows and the sink nothing to fold.
	workload := r.standard()
	workload.Backlog = r.scaled(300_000, 1000)
	workload.Keys = 0
	workload.DiscardTruth = false
	stream, err := r.generate(ctx, workload)
	if err != nil {
		return err
	}
	batches, err := batchesOf(stream.Timeline.Changes())
	if err != nil {
		return err
	}
	if _, err := db.Exec(ctx, createBaselines); err != nil {
		return err
	}
	// The second time, every table has all the rows already.
	for _, rows := range []string{"new rows", "existing rows"} {
		if err := r.compareUpserts(ctx, db, server.URL, stream, batches, rows); err != nil {
			return err
		}
	}
	if _, err := db.Exec(ctx, "TRUNCATE plain, by_row, items, tideline_versions"); err != nil {
		return err
	}
	for i := range batches {
		batches[i].changes = batches[i].asChanges()
	}
	for _, rows := range []string{"new rows", "existing rows"} {
		if err := r.compareSinkAlone(ctx, db, server.URL, batches, rows); err != nil {
			return err
		}
	}
	return nil
}

// compareSinkAlone gives the sink what the baseline gets: batches that are ready in memory.
func (r *rig) compareSinkAlone(
	ctx context.Context, db *pgxpool.Pool, url string, batches []upsertBatch, rows string,
) error {
	baseline, err := upsert(ctx, db, "unnest upserts", batches, upsertBatch.sendArrays)
	if err != nil {
		return err
	}
	r.record(baseline)
	// The table exists, so the sink needs no source.
	target, err := postgres.Open(ctx, sink.Env{Pipeline: r.newName()}, tideline.SinkConfig{URL: url})
	if err != nil {
		return err
	}
	defer target.Close()
	alone, err := upsert(ctx, db, "the sink alone, "+rows,
		batches, func(u upsertBatch, ctx context.Context, _ *pgxpool.Pool) error {
			return target.Write(ctx, u.changes)
		})
	if err != nil {
		return err
	}
	if err := checkItems(ctx, db, baseline.Changes); err != nil {
		return err
	}
	r.record(alone)
	r.atLeast("PostgreSQL, "+rows+": the sink alone against unnest upserts", alone.Rate/baseline.Rate, 0.7, "x")
	return nil
}

// checkItems requires the sink's table to equal the baseline's.
func checkItems(ctx context.Context, db *pgxpool.Pool, count int) error {
	var found, differing int
	if err := db.QueryRow(ctx, compareTables).Scan(&found, &differing); err != nil {
		return err
	}
	if differing > 0 {
		return fmt.Errorf("%d rows are missing, extra or different", differing)
	}
	// Spoiling the rows makes the next run prove that it wrote each again.
	if _, err := db.Exec(ctx, spoilRows); err != nil {
		return err
	}
	if _, err := db.Exec(ctx, "VACUUM"); err != nil {
		return err
	}
	return tally{distinct: found}.complete(count)
}

func (r *rig) compareUpserts(
	ctx context.Context, db *pgxpool.Pool, url string, stream *simulator.Stream, batches []upsertBatch, rows string,
) error {
	count := stream.Timeline.Count()
	var baselines []measurement
	for _, baseline := range []struct {
		name string
		send func(upsertBatch, context.Context, *pgxpool.Pool) error
	}{{"batched statements", upsertBatch.sendStatements}, {"unnest upserts", upsertBatch.sendArrays}} {
		m, err := upsert(ctx, db, baseline.name, batches, baseline.send)
		if err != nil {
			return err
		}
		r.record(m)
		baselines = append(baselines, m)
	}
	t, err := r.newTrial(ctx, stream, tideline.SequencingExpress)
	if err != nil {
		return err
	}
	t.settings.Sink = tideline.SinkConfig{Type: "postgres", URL: url}
	t.check = func() error { return checkItems(ctx, db, count) }
	express, err := t.run(ctx, "express, "+rows)
	if err != nil {
		return err
	}
	r.atLeast("PostgreSQL, "+rows+": against "+baselines[0].Name, express.Rate/baselines[0].Rate, 0.5, "x")
	r.note("PostgreSQL, "+rows+": against "+baselines[1].Name, express.Rate/baselines[1].Rate, "x")
	return nil
}

// An upsertBatch has its rows column by column.
type upsertBatch struct {
	id, n []int64
	a, b  []string
	// changes are the same rows, for the sink alone.
	changes []tideline.Change
}

func (u upsertBatch) asChanges() (changes []tideline.Change) {
	columns := []tideline.Column{
		{Name: "id", Type: tideline.TypeInt64},
		{Name: "n", Type: tideline.TypeInt64},
		{Name: "tie", Type: tideline.TypeInt64},
		{Name: "a", Type: tideline.TypeString}, {Name: "b", Type: tideline.TypeString},
	}
	for i, id := range u.id {
		changes = append(changes, tideline.Change{
			ID: fmt.Sprintf("%032x", id), Table: "items", Op: tideline.Insert, CommitTime: time.Now(), Columns: columns,
			Key: tideline.Key{{Column: columns[0], Value: fmt.Appendf(nil, `"%d"`, id)}},
			New: fmt.Appendf(nil, `{"n":"%d","tie":null,"a":%q,"b":%q}`, u.n[i], u.a[i], u.b[i]),
		})
	}
	return changes
}

func batchesOf(changes []simulator.Change) (batches []upsertBatch, err error) {
	for chunk := range slices.Chunk(changes, upsertRows) {
		var batch upsertBatch
		for _, c := range chunk {
			id, err := strconv.ParseInt(fmt.Sprint(c.Keys["id"]), 10, 64)
			if err != nil {
				return nil, err
			}
			batch.id = append(batch.id, id)
			batch.n = append(batch.n, int64(simulator.CounterOf(c.New)))
			batch.a = append(batch.a, fmt.Sprint(c.New["a"]))
			batch.b = append(batch.b, fmt.Sprint(c.New["b"]))
		}
		batches = append(batches, batch)
	}
	return batches, nil
}

// sendStatements is the usual way to batch: a statement for each row, in one
// round trip and one transaction.
func (u upsertBatch) sendStatements(ctx context.Context, db *pgxpool.Pool) error {
	var batch pgx.Batch
	for i := range u.id {
		batch.Queue(upsertOne, u.id[i], u.n[i], u.a[i], u.b[i])
	}
	return db.SendBatch(ctx, &batch).Close()
}

// sendArrays is the fastest way: one statement for all the rows.
func (u upsertBatch) sendArrays(ctx context.Context, db *pgxpool.Pool) error {
	_, err := db.Exec(ctx, upsertArrays, u.id, u.n, u.a, u.b)
	return err
}

// upsert times only the statements: its rows are in memory, and in batches, beforehand.
func upsert(
	ctx context.Context,
	db *pgxpool.Pool,
	name string,
	batches []upsertBatch,
	send func(upsertBatch, context.Context, *pgxpool.Pool) error,
) (measurement, error) {
	runtime.GC()
	var group errgroup.Group
	group.SetLimit(upsertConnections)
	rows, began := 0, time.Now()
	for _, batch := range batches {
		rows += len(batch.id)
		group.Go(func() error { return send(batch, ctx, db) })
	}
	if err := group.Wait(); err != nil {
		return measurement{}, err
	}
	m := timed(name, rows, time.Since(began))
	// Its dirty pages are not written on the next one's time.
	_, err := db.Exec(ctx, "CHECKPOINT")
	return m, err
}
