package main

import (
	"context"
	"fmt"
	"path/filepath"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

// delaySink has each write to the file take longer.
func (t *trial) delaySink(delay time.Duration) {
	t.command = t.rig.inRole(roleWorker)
	t.settings.Sink = tideline.SinkConfig{
		Type:    delayedType,
		Options: map[string]string{"path": filepath.Base(t.output()), "delay": delay.String()},
	}
}

func (r *rig) wideTransactions(ctx context.Context) error {
	var runs []measurement
	for _, partitions := range []int{16, r.scaled(4000, 40)} {
		workload := r.standard()
		workload.Partitions = partitions
		stream, err := r.generate(ctx, workload)
		if err != nil {
			return err
		}
		t, err := r.newTrial(ctx, stream, tideline.SequencingTransaction)
		if err != nil {
			return err
		}
		t.delaySink(20 * time.Millisecond)
		m, err := t.run(ctx, fmt.Sprintf("transaction, %d partitions", partitions))
		if err != nil {
			return err
		}
		runs = append(runs, m)
	}
	r.atLeast(
		"`transaction`, a sink of 20 ms: rate on 4,000 partitions against 16",
		runs[1].Rate/runs[0].Rate,
		0.5,
		"x",
	)
	return nil
}

func (r *rig) slowSink(ctx context.Context) error {
	stream, err := r.serveStandard(ctx)
	if err != nil {
		return err
	}
	var rates []float64
	for _, delay := range []time.Duration{0, 20 * time.Millisecond} {
		t, err := r.newTrial(ctx, stream, tideline.SequencingExpress)
		if err != nil {
			return err
		}
		t.delaySink(delay)
		m, err := t.run(ctx, fmt.Sprintf("own sink, %s a write", delay))
		if err != nil {
			return err
		}
		rates = append(rates, m.Rate)
	}
	r.atLeast("`express`: rate into a sink that takes 20 ms a write, against an instant one",
		rates[1]/rates[0], 0.5, "x")
	return nil
}

func (r *rig) hotKey(ctx context.Context) error {
	uniform, err := r.standardExpress(ctx)
	if err != nil {
		return err
	}
	workload := r.standard()
	workload.HotShare = 0.5
	stream, err := r.generate(ctx, workload)
	if err != nil {
		return err
	}
	hot, err := r.runTideline(ctx, "express, one hot key", stream, tideline.SequencingExpress)
	if err != nil {
		return err
	}
	r.atLeast("`express`: rate with half of all changes on one key, against evenly used keys",
		hot.Rate/uniform.Rate, 0.5, "x")
	return nil
}

// generateLong makes ten times the standard backlog. Every change inserts a new
// row, which shows any memory that a worker keeps for each key.
func (b *bench) generateLong() (*simulator.Timeline, error) {
	workload := b.standard()
	workload.Backlog, workload.Keys = 10*workload.Backlog, 0
	return simulator.Generate(workload)
}

// generateAhead begins on the long backlog if the next scenario will wait for it.
func (b *bench) generateAhead() {
	if b.next == "long" {
		long := sync.OnceValues(b.generateLong)
		b.long = long
		go func() { _, _ = long() }() // the scenario gets the same outcome
	}
}

func (r *rig) longBacklog(ctx context.Context) error {
	timeline, err := r.long()
	if err != nil {
		return err
	}
	r.long = r.generateLong // lets go of its gigabytes
	stream, err := r.serve(ctx, timeline)
	if err != nil {
		return err
	}
	long, err := r.runTideline(ctx, "express, ten times the backlog", stream, tideline.SequencingExpress)
	if err != nil {
		return err
	}
	short, err := r.standardExpress(ctx)
	if err != nil {
		return err
	}
	r.under("`express`: peak memory at ten times the backlog", long.PeakMiB, expressMemoryMiB, "MiB")
	r.note("`express`: that peak against the standard backlog's", long.PeakMiB/short.PeakMiB, "x")
	return nil
}

func (r *rig) manyPartitions(ctx context.Context) error {
	// Tail has few connections, and would be kept waiting by a limit on their calls.
	if err := r.startSimulator(simulator.Options{UnlimitedStreams: true}); err != nil {
		return err
	}
	workload := r.standard()
	workload.Partitions, workload.SplitThenMerge = r.scaled(500, 4), true
	workload.Backlog, workload.Keys = r.scaled(60_000, 100), r.scaled(30_000, 50)
	stream, err := r.generate(ctx, workload)
	if err != nil {
		return err
	}
	label := fmt.Sprintf("%d short partitions", workload.Partitions)
	express, err := r.runTideline(ctx, expressName, stream, tideline.SequencingExpress)
	if err != nil {
		return err
	}
	r.under(label+": peak memory", express.PeakMiB, 1024, "MiB")
	tail, err := r.runTail(ctx, stream)
	if err != nil {
		return err
	}
	r.note(label+": time to read them", express.Seconds, "s")
	r.atMost(label+": that time against "+tailName+"'s", express.Seconds/tail.Seconds, 1.5, "x")
	return nil
}
