package simulation

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// An illness returns how a write fails, or nil. It may take its time.
type illness func(ctx context.Context, changes []tideline.Change) error

// These failures come with the write taken: at once, or some time later.
var (
	errTaken     = errors.New("the answer was lost")
	errTakenLate = errors.New("the request is still on its way")
)

// A modelSink is an event sink. The checker sees all that it takes.
type modelSink struct {
	mu        sync.Mutex
	illnesses []*illness
}

func (s *modelSink) infect(with illness) (cure func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.illnesses = append(slices.Clip(s.illnesses), &with)
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.illnesses = slices.DeleteFunc(slices.Clone(s.illnesses), func(other *illness) bool { return other == &with })
	}
}

func (s *modelSink) answer(ctx context.Context, changes []tideline.Change) error {
	s.mu.Lock()
	illnesses := s.illnesses
	s.mu.Unlock()
	for _, ill := range illnesses {
		if err := (*ill)(ctx, changes); err != nil {
			return err
		}
	}
	return nil
}

// A distantSink is the sink as one worker reaches it.
type distantSink struct{ *worker }

func (s distantSink) Write(ctx context.Context, changes []tideline.Change) error {
	w := s.world
	if err := s.link.pass(ctx, toSink); err != nil {
		return err
	}
	write := w.checker.identify(changes)
	leave := w.checker.enter(s.worker, write)
	err := s.answer(ctx, changes)
	leave()
	switch {
	case err == nil, errors.Is(err, errTaken):
		w.checker.take(s.name, write)
	case errors.Is(err, errTakenLate):
		w.background.Go(func() {
			time.Sleep(w.dice.upTo(time.Minute))
			w.trace.count(writeLate)
			w.checker.take(s.name+" late", write)
		})
	default:
		w.trace.add(s.name, sinkLine+"fails (%v):%s", err, write)
	}
	return cmp.Or(s.link.pass(ctx, toSink), err)
}

// WriteWatermark requires that no change is still to come for the first time.
func (s distantSink) WriteWatermark(ctx context.Context, through time.Time) error {
	if err := s.link.pass(ctx, toSink); err != nil {
		return err
	}
	if err := s.answer(ctx, nil); err != nil {
		return err
	}
	s.world.trace.count(watermarkSent)
	s.world.checker.requireSettledBefore(through.Add(time.Nanosecond), "a watermark in the sink")
	return s.link.pass(ctx, toSink)
}

func (s distantSink) answer(ctx context.Context, changes []tideline.Change) error {
	w := s.world
	if w.plan.sinkLatency > 0 {
		if err := wait.Sleep(ctx, w.dice.within(w.plan.sinkLatency)); err != nil {
			return err
		}
	}
	return w.sink.answer(ctx, changes)
}

func down(context.Context, []tideline.Change) error { return errors.New("the sink is down") }

func limited(context.Context, []tideline.Change) error {
	return &tideline.SinkError{Class: tideline.Transient, SlowDown: true, RetryAfter: time.Second, Hint: "slow down"}
}

func slow(d *dice) illness {
	return func(ctx context.Context, _ []tideline.Change) error { return wait.Sleep(ctx, d.upTo(5*time.Second)) }
}

func flaky(d *dice) illness {
	return func(ctx context.Context, _ []tideline.Change) error {
		switch d.below(10) {
		case 0:
			<-ctx.Done()
			return errTakenLate
		case 1:
			return errTaken
		case 2:
			return errors.New("the connection was reset")
		default:
			return nil
		}
	}
}

// refusingRows refuses a share of the rows, in one of the ways that sinks have.
func refusingRows(d *dice) illness {
	modulus := pick(d, 2, 5, 20)
	remainder := d.below(modulus)
	way := d.below(4)
	isRefused := func(c tideline.Change) bool { return rowKeyOf(&c).id%modulus == remainder }
	return func(ctx context.Context, changes []tideline.Change) error {
		i := slices.IndexFunc(changes, isRefused)
		switch {
		case i < 0:
			return nil
		case way == 0:
			return &tideline.SinkError{Class: tideline.BadChange, ChangeID: changes[i].ID, Hint: "this row is refused"}
		case way == 1:
			return &tideline.SinkError{Class: tideline.BadChange, Hint: "some row is refused"}
		case way == 2:
			return errors.New("an internal error")
		default:
			<-ctx.Done()
			return ctx.Err()
		}
	}
}

func refusingTable(table string) illness {
	return func(_ context.Context, changes []tideline.Change) error {
		if !slices.ContainsFunc(changes, func(c tideline.Change) bool { return c.Table == table }) {
			return nil
		}
		return &tideline.SinkError{Class: tideline.NeedsOperator, Table: table, Hint: "the table is missing"}
	}
}
