package main

import (
	"context"
	"fmt"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

// This file measures the default setting.

const autoName = "Tideline auto"

// standardAuto names no sequencing, as the least pipeline file does not.
func (r *rig) standardAuto(ctx context.Context) (measurement, error) {
	return r.readStandard(ctx, autoName, func(stream *simulator.Stream) (measurement, error) {
		return r.median(autoName, func(name string) (measurement, error) {
			return r.runTideline(ctx, name, stream, "")
		})
	})
}

// withActions also returns how many actions the runs have taken.
func (r *rig) withActions(
	ctx context.Context, name string, runs func(context.Context) (measurement, error),
) (measurement, float64, error) {
	delete(r.readings, readingOf{reader: name}) // this server must see the runs
	before, err := r.readActions(ctx)
	if err != nil {
		return measurement{}, 0, err
	}
	m, err := runs(ctx)
	if err != nil {
		return m, 0, err
	}
	after, err := r.actionsSoFar(ctx)
	fmt.Println("  actions:", after.since(before))
	return m, after.since(before).total(), err
}

func (r *rig) auto(ctx context.Context) error {
	express, expressActions, err := r.withActions(ctx, expressName, r.standardExpress)
	if err != nil {
		return err
	}
	auto, autoActions, err := r.withActions(ctx, autoName, r.standardAuto)
	if err != nil {
		return err
	}
	tail, err := r.standardTail(ctx)
	if err != nil {
		return err
	}
	r.note("`auto`: rate against "+tailName, auto.Rate/tail.Rate, "x")
	r.atLeast("`auto`: rate against `express`", auto.Rate/express.Rate, 0.9, "x")
	r.atMost("`auto`: Temporal actions against `express`", autoActions/expressActions, 2, "x")
	return nil
}

// autoLive times a load that begins on a calm stream, so its first changes take workflows.
func (r *rig) autoLive(ctx context.Context) error {
	const rate, keys = 2000, 10_000
	delays, err := r.commitToWebhook(ctx, tideline.SequencingAuto, rate, r.scaled(20*rate, 100), keys)
	if err != nil {
		return err
	}
	const label = "`auto`, 2,000 changes a second: commit to webhook, "
	r.note(label+"median", percentile(delays, 0.5), "ms")
	r.atMost(label+"p99", percentile(delays, 0.99), 1000, "ms")
	r.note(label+"worst", percentile(delays, 1), "ms")
	return r.keyedCrowd(ctx, tideline.SequencingAuto, 2000, expressMemoryMiB)
}
