package telemetry

import (
	"cmp"
	"context"
	"errors"
	"math"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

// A reading gives a gauge's values for one pipeline.
type reading func(s protocol.Status, observe func(float64, ...attribute.KeyValue))

// figure is a reading that a pipeline has while it runs or is paused.
func figure(read func(protocol.Status) float64) reading {
	return func(s protocol.Status, observe func(float64, ...attribute.KeyValue)) {
		if s.State == protocol.Running || s.State == protocol.Paused {
			observe(read(s))
		}
	}
}

func span(read func(protocol.Status) *tideline.Duration) reading {
	return func(s protocol.Status, observe func(float64, ...attribute.KeyValue)) {
		if d := read(s); d != nil {
			figure(func(protocol.Status) float64 { return time.Duration(*d).Seconds() })(s, observe)
		}
	}
}

func flag(read func(protocol.Status) bool) reading {
	return func(s protocol.Status, observe func(float64, ...attribute.KeyValue)) {
		if read(s) {
			observe(1)
		} else {
			observe(0)
		}
	}
}

// retentionDeadline is a time and not a span, so it stays true once no worker reports the pipeline.
func retentionDeadline(s protocol.Status, observe func(float64, ...attribute.KeyValue)) {
	switch {
	case s.RetentionLeft != nil:
		observe(float64(s.At.Add(time.Duration(*s.RetentionLeft)).Unix()))
	case s.State != protocol.Running: // it has completed, or was deleted
		observe(math.Inf(1))
	}
}

func problemAges(s protocol.Status, observe func(float64, ...attribute.KeyValue)) {
	ages := make(map[protocol.Kind]float64)
	for _, cause := range s.Causes {
		ages[cause.Kind] = max(ages[cause.Kind], time.Since(cmp.Or(cause.Since, time.Now())).Seconds())
	}
	for kind, age := range ages {
		observe(age, attribute.String("kind", string(kind)))
	}
}

func consistency(s protocol.Status, observe func(float64, ...attribute.KeyValue)) {
	if s.Consistent != nil {
		flag(func(s protocol.Status) bool { return *s.Consistent })(s, observe)
	}
}

// audited is a reading of each table that status lists, if it has one.
func audited(read func(protocol.TableAudit) (value int64, has bool)) reading {
	return func(s protocol.Status, observe func(float64, ...attribute.KeyValue)) {
		for _, audit := range s.Audits {
			if value, has := read(audit); has {
				observe(float64(value), attribute.String("table", audit.Table))
			}
		}
	}
}

// ObserveStatuses creates the gauges, which show whatever statuses returns when they are read.
func ObserveStatuses(provider metric.MeterProvider, statuses func() []protocol.Status) (errs error) {
	meter := provider.Meter("tideline")
	gauge := func(name, help string, read reading) {
		_, err := meter.Float64ObservableGauge("tideline_"+name, metric.WithDescription(help),
			metric.WithFloat64Callback(func(_ context.Context, o metric.Float64Observer) error {
				for _, s := range statuses() {
					read(s, func(value float64, labels ...attribute.KeyValue) {
						o.Observe(value,
							metric.WithAttributes(append(labels, attribute.String("pipeline", s.Pipeline))...))
					})
				}
				return nil
			}))
		errs = errors.Join(errs, err)
	}
	gauge("running",
		"1 while the pipeline runs; 0 while it is paused, and for a while after it has stopped or completed.",
		flag(func(s protocol.Status) bool { return s.State == protocol.Running }))
	gauge("healthy", "The verdict of the pipeline's status.", flag(func(s protocol.Status) bool { return s.Healthy }))
	gauge("problem_age_seconds", "How long a kind of problem has lasted.", problemAges)
	gauge("problems", "Problems listed in the pipeline's status.", figure(func(s protocol.Status) float64 {
		return float64(len(s.Problems))
	}))
	gauge("lag_seconds", "Time since the watermark.",
		span(func(s protocol.Status) *tideline.Duration { return &s.Lag }))
	gauge("catch_up_seconds", "How long a pipeline that is behind needs at its present pace.",
		span(func(s protocol.Status) *tideline.Duration { return s.CatchUp }))
	gauge("retention_headroom_seconds", "Time until the stream drops changes that are still unread.",
		span(func(s protocol.Status) *tideline.Duration { return s.RetentionLeft }))
	gauge("retention_deadline_seconds", "The Unix time at which the stream drops changes that are still unread.",
		retentionDeadline)
	gauge("held_keys", "Keys whose oldest change the sink does not take.", figure(func(s protocol.Status) float64 {
		return float64(s.HeldKeys)
	}))
	gauge("held_tables", "Tables of which the sink takes nothing.", figure(func(s protocol.Status) float64 {
		return float64(len(s.HeldTables))
	}))
	gauge("queued_changes", "Changes in stored queues.", figure(func(s protocol.Status) float64 {
		return float64(s.QueuedChanges)
	}))
	gauge("dead_letters", "Changes in the dead-letter table.", figure(func(s protocol.Status) float64 {
		return float64(s.DeadLetters)
	}))
	gauge("consistent", "1 while nothing is known to be wrong with a replica, or owed to it.", consistency)
	gauge("audit_equal_seconds", "The Unix time at which a table was last proved equal.",
		audited(func(a protocol.TableAudit) (int64, bool) { return a.EqualAt.Unix(), !a.EqualAt.IsZero() }))
	gauge("audit_deadline_seconds", "The Unix time by which a table should have been proved equal again.",
		audited(func(a protocol.TableAudit) (int64, bool) { return a.OverdueAt.Unix(), !a.OverdueAt.IsZero() }))
	gauge("audit_mended_rows", "Rows that a table's last audit has mended.",
		audited(func(a protocol.TableAudit) (int64, bool) { return a.Mended, !a.At.IsZero() }))
	return errs
}
