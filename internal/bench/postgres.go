package main

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/devstack"
	"github.com/tideline-cdc/tideline/internal/simulator"
)

const (
	upsertRows, upsertConnections = 1000, 4

	createPlain = `CREATE TABLE plain (id bigint PRIMARY KEY, n bigint, tie bigint, a text, b text)`
	upsertPlain = `INSERT INTO plain (id, n, tie, a, b)
		SELECT id, n, NULL, a, b FROM unnest($1::bigint[], $2::bigint[], $3::text[], $4::text[]) AS r (id, n, a, b)
		ON CONFLICT (id) DO UPDATE SET n = excluded.n, tie = excluded.tie, a = excluded.a, b = excluded.b`
	compareTables = `SELECT count(*), count(*) FILTER (WHERE (p.id, p.n, p.tie, p.a, p.b) IS DISTINCT FROM (i.id, i.n, i.tie, i.a, i.b))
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
	workload.Backlog, workload.Keys, workload.DiscardTruth = r.scaled(300_000, 1000), 0, false
	stream, err := r.generate(ctx, workload)
	if err != nil {
		return err
	}
	plain, err := upsert(ctx, db, stream.Timeline.Changes())
	if err != nil {
		return err
	}
	r.record(plain)
	// The baseline's dirty pages are not written on Tideline's time.
	if _, err := db.Exec(ctx, "CHECKPOINT"); err != nil {
		return err
	}
	t, err := r.newTrial(ctx, stream, tideline.SequencingExpress)
	if err != nil {
		return err
	}
	t.settings.Sink = tideline.SinkConfig{Type: "postgres", URL: server.URL}
	t.check = func() error {
		var rows, differing int
		if err := db.QueryRow(ctx, compareTables).Scan(&rows, &differing); err != nil {
			return err
		}
		if differing > 0 {
			return fmt.Errorf("%d rows are missing, extra or different", differing)
		}
		return tally{distinct: rows}.complete(workload.Backlog)
	}
	express, err := t.run(ctx, "express into PostgreSQL")
	if err != nil {
		return err
	}
	r.atLeast("express: PostgreSQL against plain batched upserts", express.Rate/plain.Rate, 0.5, "x")
	return nil
}

// An upsertBatch has its rows column by column.
type upsertBatch struct {
	id, n []int64
	a, b  []string
}

// upsert times only the statements: its rows are in memory, and in batches, beforehand.
func upsert(ctx context.Context, db *pgxpool.Pool, changes []simulator.Change) (measurement, error) {
	var batches []upsertBatch
	for chunk := range slices.Chunk(changes, upsertRows) {
		var batch upsertBatch
		for _, c := range chunk {
			id, err := strconv.ParseInt(fmt.Sprint(c.Keys["id"]), 10, 64)
			if err != nil {
				return measurement{}, err
			}
			batch.id, batch.n = append(batch.id, id), append(batch.n, int64(simulator.CounterOf(c.New)))
			batch.a, batch.b = append(batch.a, fmt.Sprint(c.New["a"])), append(batch.b, fmt.Sprint(c.New["b"]))
		}
		batches = append(batches, batch)
	}
	if _, err := db.Exec(ctx, createPlain); err != nil {
		return measurement{}, err
	}
	runtime.GC()
	var group errgroup.Group
	group.SetLimit(upsertConnections)
	began := time.Now()
	for _, batch := range batches {
		group.Go(func() error {
			_, err := db.Exec(ctx, upsertPlain, batch.id, batch.n, batch.a, batch.b)
			return err
		})
	}
	err := group.Wait()
	return timed("plain batched upserts", len(changes), time.Since(began)), err
}
