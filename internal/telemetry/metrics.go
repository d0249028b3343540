// Package telemetry defines Tideline's metrics. A label is
// only ever a pipeline's name or a word from a fixed list.
package telemetry

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/tideline-cdc/tideline"
)

// Metrics are a worker's instruments.
type Metrics struct {
	records, heartbeats, queries, splits, merges, delivered, sinkErrors metric.Int64Counter
	activePartitions                                                    metric.Int64UpDownCounter
	toScheduled, toRunning, commitToSink                                metric.Float64Histogram
}

// New creates the instruments.
func New(provider metric.MeterProvider) (*Metrics, error) {
	meter := provider.Meter("tideline")
	var errs error
	counter := func(name, help string) metric.Int64Counter {
		c, err := meter.Int64Counter("tideline_"+name, metric.WithDescription(help))
		errs = errors.Join(errs, err)
		return c
	}
	seconds := func(name, help string) metric.Float64Histogram {
		h, err := meter.Float64Histogram("tideline_"+name, metric.WithDescription(help), metric.WithUnit("s"),
			metric.WithExplicitBucketBoundaries(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300, 1800))
		errs = errors.Join(errs, err)
		return h
	}
	m := &Metrics{
		records:     counter("records", "Data records read."),
		heartbeats:  counter("heartbeats", "Heartbeat records read."),
		queries:     counter("queries", "Change stream queries opened."),
		splits:      counter("partition_splits", "Partitions started that have one parent."),
		merges:      counter("partition_merges", "Partitions started that have several parents."),
		delivered:   counter("changes_delivered", "Changes that the sink accepted."),
		sinkErrors:  counter("sink_errors", "Failed writes, by class."),
		toScheduled: seconds("partition_created_to_scheduled", "Time from a partition's discovery to its claim."),
		toRunning:   seconds("partition_scheduled_to_running", "Time from a partition's claim to its first lease."),
		commitToSink: seconds("commit_to_sink",
			"Time from commit to the sink's acceptance, of each write's first change."),
	}
	var err error
	m.activePartitions, err = meter.Int64UpDownCounter("tideline_active_partitions",
		metric.WithDescription("Partitions that this worker is reading."))
	return m, errors.Join(errs, err)
}

// A Pipeline records one pipeline's metrics.
type Pipeline struct {
	m     *Metrics
	name  attribute.KeyValue
	label metric.MeasurementOption
}

// Pipeline returns the recorder for a pipeline. Its counters start at zero:
// Prometheus's rate misses the first increase of a series that appears with it.
func (m *Metrics) Pipeline(name string) Pipeline {
	ctx, label := context.Background(), attribute.String("pipeline", name)
	p := Pipeline{m, label, metric.WithAttributeSet(attribute.NewSet(label))}
	for _, counter := range []metric.Int64Counter{m.records, m.heartbeats, m.queries, m.splits, m.merges, m.delivered} {
		counter.Add(ctx, 0, p.label)
	}
	for _, class := range []tideline.ErrorClass{tideline.Transient, tideline.BadChange, tideline.NeedsOperator} {
		m.sinkErrors.Add(ctx, 0, p.withClass(class))
	}
	return p
}

func (p Pipeline) withClass(class tideline.ErrorClass) metric.MeasurementOption {
	return metric.WithAttributes(p.name, attribute.String("class", string(class)))
}

// Query counts a change stream query.
func (p Pipeline) Query(ctx context.Context) { p.m.queries.Add(ctx, 1, p.label) }

// Records counts data records.
func (p Pipeline) Records(ctx context.Context, n int) { p.m.records.Add(ctx, int64(n), p.label) }

// Heartbeat counts a heartbeat record.
func (p Pipeline) Heartbeat(ctx context.Context) { p.m.heartbeats.Add(ctx, 1, p.label) }

// Reading counts a partition as active until done is called.
func (p Pipeline) Reading(ctx context.Context) (done func()) {
	p.m.activePartitions.Add(ctx, 1, p.label)
	return func() { p.m.activePartitions.Add(context.WithoutCancel(ctx), -1, p.label) }
}

// Started records a partition's first lease.
func (p Pipeline) Started(ctx context.Context, parents int, created, scheduled time.Time) {
	if parents == 1 {
		p.m.splits.Add(ctx, 1, p.label)
	} else if parents > 1 {
		p.m.merges.Add(ctx, 1, p.label)
	}
	if !scheduled.IsZero() {
		p.m.toScheduled.Record(ctx, scheduled.Sub(created).Seconds(), p.label)
		p.m.toRunning.Record(ctx, max(0, time.Since(scheduled).Seconds()), p.label)
	}
}

// Delivered records a write that succeeded.
func (p Pipeline) Delivered(ctx context.Context, changes []tideline.Change) {
	p.m.delivered.Add(ctx, int64(len(changes)), p.label)
	p.m.commitToSink.Record(ctx, max(0, time.Since(changes[0].CommitTime).Seconds()), p.label)
}

// SinkError records a write that failed.
func (p Pipeline) SinkError(ctx context.Context, class tideline.ErrorClass) {
	p.m.sinkErrors.Add(ctx, 1, p.withClass(class))
}
