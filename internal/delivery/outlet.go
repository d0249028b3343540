package delivery

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/telemetry"
)

const (
	// maxWrites bounds a pipeline's concurrent writes on one worker.
	maxWrites = 32
	// A key is held after this many failures in a row that were not its
	// change's fault by the sink's own account.
	failuresToHold = 3
	// When no write at all succeeds, sick keys look like an outage. A few are
	// held on suspicion, or sick keys that are all that is left of a partition
	// would block its children for ever. Only a few, or an outage would pile up
	// workflows.
	suspectBurst    = 8
	suspectInterval = 10 * time.Second
)

// An outlet is the way to the sink, and judges who is to blame for a failure.
type outlet struct {
	open    func(context.Context) (tideline.Sink, error)
	opening *semaphore.Weighted
	sink    atomic.Pointer[tideline.Sink]

	timeout time.Duration
	writes  *semaphore.Weighted
	metrics telemetry.Pipeline

	lastSuccess atomic.Int64 // Unix nanoseconds
	suspects    *rate.Limiter
}

func newOutlet(open func(context.Context) (tideline.Sink, error), timeout time.Duration, metrics telemetry.Pipeline) *outlet {
	return &outlet{
		open: open, opening: semaphore.NewWeighted(1), timeout: timeout, writes: semaphore.NewWeighted(maxWrites),
		metrics: metrics, suspects: rate.NewLimiter(rate.Every(suspectInterval), suspectBurst),
	}
}

// A failure is a write that failed.
type failure struct {
	*tideline.SinkError
	// stalled is true if the write ran into the timeout.
	stalled bool
	began   time.Time
}

// weight is how many failures this one counts for. A stall has already taken
// longer than that many would.
func (f *failure) weight() int {
	if f.stalled {
		return failuresToHold
	}
	return 1
}

func (f *failure) problem() metadata.Problem {
	return metadata.Problem{Hint: f.Hint, Error: f.Error()}
}

// write returns nil once the changes are durable.
func (o *outlet) write(ctx context.Context, changes []tideline.Change) *failure {
	if err := o.writes.Acquire(ctx, 1); err != nil {
		return &failure{SinkError: sink.Classify(err)}
	}
	defer o.writes.Release(1)
	began := time.Now()
	limited, cancel := context.WithTimeout(ctx, o.timeout)
	defer cancel()
	err := o.call(limited, changes)
	if err == nil {
		o.lastSuccess.Store(time.Now().UnixNano())
		o.metrics.Delivered(ctx, changes)
		return nil
	}
	f := &failure{began: began, stalled: ctx.Err() == nil && errors.Is(limited.Err(), context.DeadlineExceeded)}
	if f.stalled {
		err = sink.Transient(err, "the sink did not answer within sink.timeout (%s)", o.timeout)
	}
	f.SinkError = sink.Classify(err)
	o.metrics.SinkError(ctx, f.Class)
	return f
}

func (o *outlet) call(ctx context.Context, changes []tideline.Change) (err error) {
	// Left alone, a panic would end the worker, or put its text, which may
	// quote a row, in a workflow's history.
	defer func() {
		if cause := recover(); cause != nil {
			err = sink.NeedsOperator(fmt.Errorf("panic: %v", cause), "the sink panicked; `tideline status` shows why")
		}
	}()
	if o.sink.Load() == nil {
		if err := o.openOnce(ctx); err != nil {
			return err
		}
	}
	return (*o.sink.Load()).Write(ctx, changes)
}

func (o *outlet) openOnce(ctx context.Context) error {
	if err := o.opening.Acquire(ctx, 1); err != nil {
		return err
	}
	defer o.opening.Release(1)
	if o.sink.Load() != nil {
		return nil
	}
	opened, err := o.open(ctx)
	if err == nil {
		o.sink.Store(&opened)
	}
	return err
}

func (o *outlet) close() error {
	if opened := o.sink.Load(); opened != nil {
		if closer, ok := (*opened).(io.Closer); ok {
			return closer.Close()
		}
	}
	return nil
}

// blames reports whether a key that has just failed alone, after failing count
// times in all, should be held. previous is when it last failed before, or zero.
func (o *outlet) blames(f *failure, count int, previous time.Time) bool {
	if f.Class == tideline.BadChange {
		return true
	}
	if count < failuresToHold {
		return false
	}
	if previous.IsZero() {
		previous = f.began
	}
	othersSucceed := o.lastSuccess.Load() > previous.UnixNano()
	return othersSucceed || f.RetryAfter == 0 && o.suspects.Allow()
}
