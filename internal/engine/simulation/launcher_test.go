package simulation

import (
	"context"
	"errors"
	"time"

	"github.com/tideline-cdc/tideline/internal/control/supervisor"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// A launcher is Temporal's client on one worker.
type launcher struct{ *worker }

// call has the server do something, between the request's way and the reply's.
func (l launcher) call(ctx context.Context, do func(*temporal)) error {
	if err := l.link.pass(ctx, toTemporal); err != nil {
		return err
	}
	do(l.world.temporal)
	return l.link.pass(ctx, toTemporal)
}

func (l launcher) TaskQueueOf(ctx context.Context, term metadata.Term) (taskQueue string, err error) {
	err = l.call(ctx, func(t *temporal) {
		if r := t.find(term.Pipeline); r != nil && r.owner == term.Owner {
			taskQueue = protocol.DefaultTaskQueue
		}
	})
	return taskQueue, err
}

func (l launcher) Running(ctx context.Context, ids []string) (map[string]bool, error) {
	running := make(map[string]bool)
	err := l.call(ctx, func(t *temporal) {
		for _, id := range ids {
			if t.find(id) != nil {
				running[id] = true
			}
		}
	})
	return running, err
}

func (l launcher) Wake(ctx context.Context, id string) {
	_ = l.call(ctx, func(t *temporal) { t.signal(id, protocol.SignalWake) }) // its timer stands behind this
}

func (l launcher) Admit(ctx context.Context, parent string, keys []protocol.Key) error {
	found := false
	err := l.call(ctx, func(t *temporal) {
		r := t.find(parent)
		if r == nil {
			return
		}
		found = true
		t.startChildren(r.ref, protocol.Orphans{Keys: keys})
	})
	if err == nil && !found {
		return errors.New("the workflow has closed")
	}
	return err
}

func (l launcher) Pollers(ctx context.Context, _ string) (pollers []supervisor.Poller, err error) {
	err = l.call(ctx, func(t *temporal) {
		for _, w := range t.polling() {
			if silence := w.link.silence(); silence < supervisor.PollerSilence {
				pollers = append(pollers, supervisor.Poller{Identity: w.name, At: time.Now().Add(-silence)})
			}
		}
	})
	return pollers, err
}

func (l launcher) EndSilentAttempt(
	ctx context.Context, self string, p *metadata.Pipeline, shard int64,
) (ended bool, err error) {
	err = l.call(ctx, func(t *temporal) {
		t.mu.Lock()
		defer t.mu.Unlock()
		r := t.runs[protocol.ShardWorkflowID(p.Pipeline, shard)]
		if r == nil || r.attempt == nil {
			return
		}
		a := r.attempt
		ended = a.worker.name != self && time.Since(a.started) > time.Duration(p.Settings.FailoverTimeout)
		if ended {
			wait.Nudge(a.ended)
			t.world.trace.count(attemptEnded)
		}
	})
	if ended && l.world.plan.climate == stalling {
		l.world.checker.fail(rowKey{}, "usurped: %s took shard %d from a worker that was only stalled", self, shard)
	}
	return ended, err
}
