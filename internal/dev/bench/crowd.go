package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.temporal.io/api/workflowservice/v1"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// A crowd is what was measured with many live partitions.
type crowd struct {
	label                         string
	p99Millis, workflows, peakMiB float64
	// heartbeat is the interval that the pipeline asked of the stream.
	heartbeat time.Duration
}

// runCrowd commits to every partition in turn, for two heartbeat intervals.
func (r *rig) runCrowd(ctx context.Context, sequencing tideline.Sequencing, partitions int) (c crowd, err error) {
	const rate, changes = 1000, 10_000
	partitions = r.scaled(partitions, 10)
	c.label = fmt.Sprintf("`%s`, %s live partitions: ", sequencing, number(float64(partitions)))
	l, err := r.startLive(ctx, sequencing, partitions)
	if err != nil {
		return c, err
	}
	opened := time.Since(l.began)
	delays, err := l.delays(ctx, rate, r.scaled(changes, 100), changes)
	if err != nil {
		return c, err
	}
	c.workflows, err = l.countWorkflows(ctx, "ExecutionStatus = 'Running'")
	if err != nil {
		return c, err
	}
	if c.workflows == 0 {
		return c, errors.New("the server lists no open workflow, not even the detector")
	}
	if err := l.end(ctx, tally.exactly); err != nil {
		return c, err
	}
	c.p99Millis, c.peakMiB = percentile(delays, 0.99), float64(<-l.worker.peak)/mebibyte
	c.heartbeat = l.stream.Queries(l.tokens[0])[0].Heartbeat
	fmt.Printf("  the worker used %.1f CPU s\n", l.worker.cpu().Seconds())
	r.note(c.label+"from the start until all are read", opened.Seconds(), "s")
	r.note(c.label+"commit to webhook, median", percentile(delays, 0.5), "ms")
	return c, nil
}

// countWorkflows counts the pipeline's runs that meet a visibility condition.
func (t *trial) countWorkflows(ctx context.Context, condition string) (float64, error) {
	response, err := t.rig.client.CountWorkflow(ctx, &workflowservice.CountWorkflowExecutionsRequest{
		Query: fmt.Sprintf("TaskQueue = '%s' AND %s", t.name, condition),
	})
	return float64(response.GetCount()), err
}

func (r *rig) liveExpress(ctx context.Context) error {
	return r.keyedCrowd(ctx, tideline.SequencingExpress, 2000, 256)
}

func (r *rig) liveTenThousand(ctx context.Context) error {
	return r.keyedCrowd(ctx, tideline.SequencingExpress, 10_000, 512)
}

func (r *rig) keyedCrowd(ctx context.Context, sequencing tideline.Sequencing, partitions int, memoryMiB float64) error {
	c, err := r.runCrowd(ctx, sequencing, partitions)
	if err != nil {
		return err
	}
	r.atMost(c.label+"commit to webhook, p99", c.p99Millis, 1000, "ms")
	r.atMost(c.label+"open workflows", c.workflows, 100, "")
	r.atMost(c.label+"peak memory", c.peakMiB, memoryMiB, "MiB")
	return nil
}

func (r *rig) liveTransaction(ctx context.Context) error {
	c, err := r.runCrowd(ctx, tideline.SequencingTransaction, 2000)
	if err != nil {
		return err
	}
	r.note(c.label+"heartbeat interval", c.heartbeat.Seconds(), "s")
	r.atMost(c.label+"commit to webhook, p99", c.p99Millis, float64((c.heartbeat + time.Second).Milliseconds()), "ms")
	r.atMost(c.label+"peak memory", c.peakMiB, expressMemoryMiB, "MiB")
	return nil
}

// takeover kills the older of two workers several times, since the wait depends
// on how long ago its last heartbeat was.
func (r *rig) takeover(ctx context.Context) error {
	const kills, partitions = 3, 64
	l, err := r.startLive(ctx, tideline.SequencingExpress, partitions)
	if err != nil {
		return err
	}
	var outages []time.Duration
	for i := range kills {
		outage, err := l.killBesideAnother(ctx, time.Duration(i)*time.Second)
		if err != nil {
			return err
		}
		fmt.Printf("  delivering again after %.2f s\n", outage.Seconds())
		outages = append(outages, outage)
	}
	if err := l.end(ctx, tally.inOrder); err != nil {
		return err
	}
	r.atMost("`express`: from `kill -9` until all partitions deliver, another worker up, worst of three",
		slices.Max(outages).Seconds(), 10, "s")
	return nil
}

// killBesideAnother starts a second worker, and kills the first a while later.
func (l *live) killBesideAnother(ctx context.Context, after time.Duration) (time.Duration, error) {
	other, err := l.rig.startWorker(ctx, l.command, l.name)
	if err != nil {
		return 0, err
	}
	if err := wait.Sleep(ctx, after); err != nil {
		return 0, err
	}
	if _, err := l.awaitAll(ctx, l.commitAround()); err != nil {
		return 0, err
	}
	inFlight, killed := l.commitAround(), time.Now()
	l.worker.Kill()
	l.worker = other
	resumed, err := l.awaitAll(ctx, append(inFlight, l.commitAround()...))
	if err != nil {
		return 0, err
	}
	if !slices.ContainsFunc(l.stream.Queries(simulator.AnyPartition),
		func(q simulator.Query) bool { return q.Closed.After(killed) }) {
		return 0, errors.New("the killed worker was reading no partition")
	}
	return resumed.Sub(killed), nil
}
