package simulation

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// faultsADay sets the longest fault. In a day of ten minutes it outlasts every timeout of
	// the engine's but a sink's search.
	faultsADay = 4
	// In a stalling run, a stall is no longer than this, and the next is no sooner.
	longestStall = 10 * time.Second
	leastRespite = 2 * time.Second
	// A flicker is over before workers have recounted the queues, and the next mostly comes once those are empty.
	longestFlicker    = 3 * time.Second
	longestSteadiness = 15 * time.Second
)

// A fault begins, and returns what it is and the function that ends it.
type fault func(w *world, d *dice) (what string, end func())

var faults = []fault{
	killWorker, stopWorker, freezeWorker, freezeWorker, cutOffWorker, cutOffWorker, cutOffAll,
	badCommits, badCommits, loseResults, terminateChild, upsetStream, stillPartition,
	sickSink, sickSink, sickSink, sickSink,
}

// strike begins faults until ctx ends, which also ends those that still last.
func (w *world) strike(ctx context.Context) {
	d := newDice(w.plan.seed, forFaults)
	if w.plan.climate == stalling {
		w.keepStalling(ctx, d)
		return
	}
	if w.plan.flickers {
		w.faults.Go(func() { w.keepFlickering(ctx) })
	}
	if w.outcast != nil {
		time.AfterFunc(d.upTo(w.plan.day), func() {
			w.outcast.link.refuse()
			w.trace.note(w.outcast.name, workerRefused)
		})
	}
	for wait.Sleep(ctx, d.within(2*w.plan.pause)) == nil {
		begin := pick(d, faults...)
		lasts := w.plan.day / faultsADay >> d.below(8)
		if w.plan.climate == calm {
			begin = stopWorker
		}
		// A fault has dice of its own, so what it draws does not shift the schedule.
		what, end := begin(w, d.fork())
		w.trace.add("fault", "%s, for %s", what, lasts.Round(time.Millisecond))
		w.faults.Go(func() {
			_ = wait.Sleep(ctx, lasts)
			end()
			w.trace.add("fault", "over: %s", what)
		})
	}
}

func (w *world) keepStalling(ctx context.Context, d *dice) {
	for wait.Sleep(ctx, leastRespite+d.within(2*w.plan.pause)) == nil {
		lasts := pick(d, longestStall, d.within(longestStall))
		mend := w.cutOffAll(toStore)
		w.trace.count(storeStalled)
		w.trace.add("fault", "the metadata database stalls, for %s", lasts.Round(time.Millisecond))
		time.Sleep(lasts)
		mend()
	}
}

func (w *world) keepFlickering(ctx context.Context) {
	d := newDice(w.plan.seed, forFlicker)
	table := tables[0].Name
	for wait.Sleep(ctx, d.within(longestSteadiness)) == nil {
		lasts := d.within(longestFlicker)
		cure := w.sink.infect(refusingTable(table))
		w.trace.add("fault", "the sink refuses table %s, for %s", table, lasts.Round(time.Millisecond))
		time.Sleep(lasts)
		cure()
	}
}

// onWorker spares the last worker that polls, and the outcast, which would come back mended.
func onWorker(w *world, d *dice, what string, begin func(*worker) (end func())) (string, func()) {
	workers := slices.DeleteFunc(w.temporal.polling(), func(other *worker) bool { return other == w.outcast })
	if len(workers) < 2 {
		return "nothing", func() {}
	}
	victim := pick(d, workers...)
	return victim.name + " " + what, begin(victim)
}

func killWorker(w *world, d *dice) (string, func()) {
	return onWorker(w, d, "is killed", func(victim *worker) func() {
		victim.kill()
		return func() { w.startWorker() }
	})
}

func stopWorker(w *world, d *dice) (string, func()) {
	return onWorker(w, d, "is stopped", func(victim *worker) func() {
		victim.stop()
		return func() { w.startWorker() }
	})
}

func freezeWorker(w *world, d *dice) (string, func()) {
	return onWorker(w, d, "is frozen", func(victim *worker) func() { return victim.link.freeze() })
}

func cutOffWorker(w *world, d *dice) (string, func()) {
	from := pick(d, services...)
	cutOff := func(victim *worker) func() { return victim.link.cutOff(from) }
	return onWorker(w, d, "is cut off from "+string(from), cutOff)
}

func cutOffAll(w *world, d *dice) (string, func()) {
	from := pick(d, services...)
	return "all are cut off from " + string(from), w.cutOffAll(from)
}

func (w *world) cutOffAll(from service) (mend func()) {
	var mends []func()
	for _, victim := range w.temporal.polling() {
		mends = append(mends, victim.link.cutOff(from))
	}
	return func() {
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
		r := w.temporal.find(id)
		if r != nil && id != pipelineName && d.oneIn(3) {
			r.terminate()
			terminated = append(terminated, id)
		}
	}
	return "terminated: " + strings.Join(terminated, " "), func() {}
}

func upsetStream(w *world, d *dice) (string, func()) {
	by := pick(d, errCut, errCancelled, errSilent)
	return fmt.Sprintf("queries end (%v), and later ones too", by), w.stream.upset(by)
}

func stillPartition(w *world, d *dice) (string, func()) {
	live := slices.DeleteFunc(slices.Clone(w.stream.partitions), func(p *partition) bool {
		return !p.isLiveAt(time.Now())
	})
	token := pick(d, live...).token
	return "partition " + token + " stands still", w.stream.standStill(token)
}

func sickSink(w *world, d *dice) (string, func()) {
	table := pick(d, tables...).Name
	switch d.below(8) {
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
