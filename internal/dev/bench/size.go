package main

import (
	"context"
	"fmt"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/engine/lane"
)

// This file measures a worker's memory at sizes far beyond the usual ones.

// manyTables inserts rows into each of many wide tables in turn. No two have a column's name in common.
func (r *rig) manyTables(ctx context.Context) error {
	const columns, rounds = 500, 4
	timeline := simulator.New(simulator.Config{DiscardTruth: true, Tables: []*simulator.Table{items}}, "A", "B")
	// The tables come after the database, so that the emulator need not make a million columns.
	stream, err := r.serve(ctx, timeline)
	if err != nil {
		return err
	}
	tables := make([]*simulator.Table, r.scaled(2000, 2))
	for i := range tables {
		tables[i] = simulator.NewTable(fmt.Sprint("table", i), simulator.Key("id", simulator.Int64))
		for j := 1; j < columns; j++ {
			tables[i].Columns = append(tables[i].Columns, simulator.Col(fmt.Sprintf("t%d_c%d", i, j), simulator.Int64))
		}
	}
	for round := range rounds {
		records := make([]simulator.Record, len(tables))
		for i, table := range tables {
			records[i] = table.Insert([]string{"A", "B"}[(i+round)%2], simulator.Row{"id": round*len(tables) + i})
		}
		timeline.Commit(timeline.At(float64(1+round)), records...)
	}
	name := fmt.Sprintf("`express`: %s tables of %d columns", number(float64(len(tables))), columns)
	return r.peakMemory(ctx, name, stream, tideline.SequencingExpress, 512)
}

// wideBacklog gives each partition more than a query holds while it waits: a message, and gRPC's window.
func (r *rig) wideBacklog(ctx context.Context) error {
	const changesEach = 200
	workload := r.standard()
	workload.Partitions = r.scaled(4000, 4)
	workload.Backlog, workload.Keys = workload.Partitions*changesEach, 0
	timeline, err := simulator.Generate(workload)
	if err != nil {
		return err
	}
	for _, run := range []struct {
		sequencing tideline.Sequencing
		packed     bool
		messages   string
	}{
		{tideline.SequencingExpress, true, "64 KiB a message"},
		{tideline.SequencingTransaction, true, "64 KiB a message"},
		{tideline.SequencingTransaction, false, "one record a message"},
	} {
		r.packed = run.packed
		stream, err := r.serve(ctx, timeline)
		if err != nil {
			return err
		}
		name := fmt.Sprintf("`%s`: a backlog on %s partitions, %s",
			run.sequencing, number(float64(workload.Partitions)), run.messages)
		if err := r.peakMemory(ctx, name, stream, run.sequencing, 768); err != nil {
			return err
		}
	}
	return nil
}

// hugeTransactions has transactions that are below the lane's limit, so the worker must be too.
func (r *rig) hugeTransactions(ctx context.Context) error {
	const transactions, rowsEach = 3, 100 // rowsEach is for a record
	records := make([]simulator.Record, r.scaled(5000, 2))
	timeline := simulator.New(simulator.Config{DiscardTruth: true}, "A")
	for n := range transactions {
		for i := range records {
			rows := make([]simulator.Row, rowsEach)
			for j := range rows {
				rows[j] = simulator.Row{"id": i*rowsEach + j, "a": "small"}
			}
			records[i] = items.Insert("A", rows...)
		}
		timeline.Commit(timeline.At(float64(1+n)), records...)
	}
	stream, err := r.serve(ctx, timeline)
	if err != nil {
		return err
	}
	name := fmt.Sprintf("`transaction`: transactions of %s small rows", number(float64(len(records)*rowsEach)))
	return r.peakMemory(ctx, name, stream, tideline.SequencingTransaction, lane.LargestTransaction/mebibyte)
}

func (r *rig) peakMemory(
	ctx context.Context, name string, stream *simulator.Stream, sequencing tideline.Sequencing, mostMiB float64,
) error {
	m, err := r.runTideline(ctx, name, stream, sequencing)
	if err != nil {
		return err
	}
	r.atMost(name+", peak memory", m.PeakMiB, mostMiB, "MiB")
	return nil
}
