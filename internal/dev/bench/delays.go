package main

import (
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// percentile returns, in milliseconds, the least sample that the share of them do not exceed.
func percentile(samples []time.Duration, share float64) float64 {
	rank := int(math.Ceil(share * float64(len(samples))))
	return float64(slices.Sorted(slices.Values(samples))[rank-1]) / float64(time.Millisecond)
}

func (r *rig) latency(ctx context.Context) error {
	const keys = 100
	for _, c := range []struct {
		sequencing    tideline.Sequencing
		rate, changes int
		boundMillis   float64
	}{
		{tideline.SequencingExpress, 50, 500, 50},
		{tideline.SequencingWorkflow, 10, 200, 750},
	} {
		delays, err := r.commitToWebhook(ctx, c.sequencing, c.rate, r.scaled(c.changes, 20), keys)
		if err != nil {
			return err
		}
		label := fmt.Sprintf("`%s`, %d changes a second: commit to webhook, ", c.sequencing, c.rate)
		r.note(label+"median", percentile(delays, 0.5), "ms")
		r.under(label+"p99", percentile(delays, 0.99), c.boundMillis, "ms")
		r.note(label+"worst", percentile(delays, 1), "ms")
	}
	return nil
}

func (r *rig) commitToWebhook(
	ctx context.Context, sequencing tideline.Sequencing, rate, changes, keys int,
) (delays []time.Duration, err error) {
	l, err := r.startLive(ctx, sequencing, 8)
	if err != nil {
		return nil, err
	}
	delays, err = l.delays(ctx, rate, changes, keys)
	if err != nil {
		return nil, err
	}
	return delays, l.end(ctx, tally.exactly)
}

// handOvers are the times from parents' last record to each child's first.
type handOvers struct {
	// sent ends when the simulator sends it, and delivered when the webhook has it.
	sent, delivered []time.Duration
}

// add replaces partitions while their rows are being written.
func (h *handOvers) add(ctx context.Context, l *live, parents, children []string) error {
	// Row 0 is in the first parent and the first child, row 1 in the last of each.
	write := func(tokens []string) []arrival {
		return []arrival{l.commit(tokens[0], 0), l.commit(tokens[len(tokens)-1], 1)}
	}
	write(parents)
	l.timeline.Replace(simulator.Now, parents, children)
	commits := write(children)
	if _, err := l.awaitAll(ctx, commits); err != nil {
		return err
	}
	spans := l.stream.Sent()
	var ended time.Time
	for _, parent := range parents {
		if spans[parent].Last.After(ended) {
			ended = spans[parent].Last
		}
	}
	for i, child := range children {
		at, err := l.await(ctx, commits[i])
		if err != nil {
			return err
		}
		h.sent = append(h.sent, spans[child].First.Sub(ended))
		h.delivered = append(h.delivered, at.Sub(ended))
	}
	// The pause spreads the samples over the detector's round.
	return wait.Sleep(ctx, 400*time.Millisecond)
}

func (r *rig) handOver(ctx context.Context) error {
	l, err := r.startLive(ctx, tideline.SequencingExpress, 8)
	if err != nil {
		return err
	}
	if _, err := l.awaitAll(ctx, l.commitAround()); err != nil {
		return err
	}
	var splits, merges handOvers
	whole := []string{l.tokens[0]}
	for i := range r.scaled(10, 2) {
		halves := []string{fmt.Sprint("left-", i), fmt.Sprint("right-", i)}
		merged := []string{fmt.Sprint("merged-", i)}
		if err := splits.add(ctx, l, whole, halves); err != nil {
			return err
		}
		if err := merges.add(ctx, l, halves, merged); err != nil {
			return err
		}
		whole = merged
	}
	if err := l.end(ctx, tally.exactly); err != nil {
		return err
	}
	splits.report(r.result, "split")
	merges.report(r.result, "merge")
	return nil
}

func (h *handOvers) report(r *result, kind string) {
	r.note("From a parent's last record to its child's first, at a "+kind+", median", percentile(h.sent, 0.5), "ms")
	r.under("From a parent's last record to its child's first, at a "+kind+", worst", percentile(h.sent, 1), 500, "ms")
	r.note("The same through to the webhook, at a "+kind+", worst", percentile(h.delivered, 1), "ms")
}

// failover times how long it takes until every partition delivers again. The
// two settings run side by side, as nearly all of it is waiting.
func (r *rig) failover(ctx context.Context) error {
	type outage struct {
		*live
		killed  time.Time
		pending []arrival
	}
	var outages []outage
	for _, sequencing := range bothSettings {
		l, err := r.startLive(ctx, sequencing, 8)
		if err != nil {
			return err
		}
		if _, err := l.awaitAll(ctx, l.commitAround()); err != nil {
			return err
		}
		inFlight, killed := l.commitAround(), time.Now()
		l.worker.Kill()
		outages = append(outages, outage{l, killed, append(inFlight, l.commitAround()...)})
		l.worker, err = r.startWorker(ctx, l.command, l.name)
		if err != nil {
			return err
		}
	}
	for _, o := range outages {
		resumed, err := o.awaitAll(ctx, o.pending)
		if err != nil {
			return err
		}
		if err := o.end(ctx, tally.inOrder); err != nil {
			return err
		}
		r.under(fmt.Sprintf("`%s`: from `kill -9` of the only worker until all partitions deliver",
			o.settings.Sequencing), resumed.Sub(o.killed).Seconds(), 30, "s")
	}
	return nil
}
