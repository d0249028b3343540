package simulation

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// longestFault outlasts every timeout of the engine's but a sink's search.
const longestFault = 150 * time.Second

// A fault begins, and returns what it is and the function that ends it.
type fault func(w *world, d *dice) (what string, end func())

var faults = []fault{
	killWorker, stopWorker, freezeWorker, freezeWorker, cutOffWorker, cutOffWorker, cutOffAll,
	badCommits, badCommits, loseResults, terminateChild, upsetStream, holdPartition,
	sickSink, sickSink, sickSink, sickSink,
}

// strike begins faults until ctx ends, which also ends those that still last.
func (w *world) strike(ctx context.Context) {
	d := newDice(w.plan.seed, 1)
	for wait.Sleep(ctx, time.Duration(d.below(int(2*w.plan.pause)))) == nil {
		begin, lasts := pick(d, faults...), longestFault>>d.below(8)
		if w.plan.calm {
			begin = stopWorker
		}
		// A fault has dice of its own, so what it draws does not shift the schedule.
		what, end := begin(w, newDice(w.plan.seed, uint64(d.below(1<<30))))
		w.trace.add("fault", "%s, for %s", what, lasts.Round(time.Millisecond))
		w.faults.Go(func() {
			_ = wait.Sleep(ctx, lasts)
			end()
			w.trace.add("fault", "over: %s", what)
		})
	}
}

// onWorker spares the last worker that polls.
func onWorker(w *world, d *dice, what string, begin func(*worker) (end func())) (string, func()) {
	workers := w.temporal.polling()
	if len(workers) < 2 {
		return "nothing", func() {}
	}
	victim := pick(d, workers...)
	return victim.name + " " + what, begin(victim)
}

func killWorker(w *world, d *dice) (string, func()) {
	return onWorker(w, d, "is killed", func(victim *worker) func() {
		victim.kill()
		return w.startWorker
	})
}

func stopWorker(w *world, d *dice) (string, func()) {
	return onWorker(w, d, "is stopped", func(victim *worker) func() {
		victim.stop()
		return w.startWorker
	})
}

func freezeWorker(w *world, d *dice) (string, func()) {
	return onWorker(w, d, "is frozen", func(victim *worker) func() { return victim.link.freeze() })
}

func cutOffWorker(w *world, d *dice) (string, func()) {
	from := pick(d, services...)
	return onWorker(w, d, "is cut off from "+string(from), func(victim *worker) func() { return victim.link.cutOff(from) })
}

func cutOffAll(w *world, d *dice) (string, func()) {
	from := pick(d, services...)
	var mends []func()
	for _, victim := range w.temporal.polling() {
		mends = append(mends, victim.link.cutOff(from))
	}
	return "all are cut off from " + string(from), func() {
		for _, mend := range mends {
			mend()
		}
	}
}

func raise(level *atomic.Int64) (lower func()) {
	level.Add(1)
	return func() { level.Add(-1) }
}

func badCommits(w *world, _ *dice) (string, func()) {
	return "commits fail, come late and lose their replies", raise(&w.badCommits)
}

func loseResults(w *world, _ *dice) (string, func()) {
	return "activities lose their results", raise(&w.lostResults)
}

func terminateChild(w *world, d *dice) (string, func()) {
	var terminated []string
	for _, id := range w.temporal.running() {
		if r := w.temporal.find(id); r != nil && id != pipelineName && d.oneIn(3) {
			r.terminate()
			terminated = append(terminated, id)
		}
	}
	return "terminated: " + strings.Join(terminated, " "), func() {}
}

func upsetStream(w *world, d *dice) (string, func()) {
	kind := pick(d, simulator.Cut, simulator.CloseCancelled, simulator.Silent)
	w.stream.Interrupt(simulator.AnyPartition, kind)
	w.stream.SetChaos(simulator.Chaos{
		Seed: uint64(d.below(1 << 30)), Cut: 0.2, CloseOK: 0.2, CloseCancelled: 0.1, Silent: 0.05, Slow: 0.2, Chunk: 0.2,
	})
	return fmt.Sprintf("queries end (%s), and later ones too", kind), func() { w.stream.SetChaos(simulator.Chaos{}) }
}

func holdPartition(w *world, d *dice) (string, func()) {
	var live []string
	for _, p := range w.stream.Timeline.Partitions() {
		if now := time.Now(); !p.Start.After(now) && (p.End.IsZero() || p.End.After(now)) {
			live = append(live, p.Token)
		}
	}
	token := pick(d, live...)
	return "partition " + token + " stands still", w.stream.Hold(token, simulator.Now)
}

func sickSink(w *world, d *dice) (string, func()) {
	switch table := pick(d, tables...).Name; d.below(8) {
	case 0:
		return "the sink is down", w.sink.infect(down)
	case 1:
		return "the sink limits the rate", w.sink.infect(limited)
	case 2:
		return "the sink is slow", w.sink.infect(slow(d))
	case 3:
		return "the sink is flaky", w.sink.infect(flaky(d))
	case 4, 5:
		return "the sink refuses some rows", w.sink.infect(refusingRows(d))
	default:
		return "the sink refuses table " + table, w.sink.infect(refusingTable(table))
	}
}
