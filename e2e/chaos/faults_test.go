package chaos_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

// lieInWait is how long a fault waits for something to strike.
const lieInWait = 3 * time.Second

// A strike causes a fault, and returns once it has lifted it. It reports whether
// the fault met anything: an outage that no call ran into does not count.
type strike func(*run, event) (struck bool, err error)

type fault struct {
	name   string
	strike strike
	// suits tells the plans that can have the fault; nil stands for all.
	suits func(plan) bool
}

// A lane is faults of one part of the system, of which a seed gets turns.
type lane struct {
	turns  int
	faults []fault
}

// detectorLane is an index into lanes.
const detectorLane = 0

func lanes() []lane {
	endsKeys := func(p plan) bool { return p.sequencesKeys() && p.sink.can(mood{scope: oneKey}) }
	return []lane{
		{1, []fault{
			{"cancel the detector", endDetector(cancelWorkflow), nil},
			{"terminate the detector", endDetector(terminateWorkflow), nil},
			{"pause and resume", pauseAndResume, nil},
		}},
		{2, []fault{
			{"kill a worker", killWorker, nil}, {"stop a worker", stopWorker, nil},
			{"freeze a worker", freezeWorker, nil}, {"restart Temporal", restartTemporal, nil},
		}},
		{3, []fault{
			{"cancel a reading workflow", endReader(cancelWorkflow), nil},
			{"terminate a reading workflow", endReader(terminateWorkflow), nil},
			{"cancel a queue's workflow", endQueue(cancelWorkflow), endsKeys},
			{"terminate a queue's workflow", endQueue(terminateWorkflow), endsKeys},
		}},
		{4, []fault{
			{"cut streams", interrupt(simulator.Cut), plan.isSimulated},
			{"silence streams", interrupt(simulator.Silent), plan.isSimulated},
			{"close streams with OK", interrupt(simulator.CloseOK), plan.detectsEarlyCloses},
			{"close streams with CANCELLED", interrupt(simulator.CloseCancelled), plan.isSimulated},
			{"slow parents", slowParents, plan.isSimulated}, {"slow first responses", slowStarts, plan.isSimulated},
			{"throttle queries", throttleQueries, plan.isSimulated},
			{"expire sessions", expireSessions, plan.isSimulated},
		}},
		{4, []fault{
			sinkFault("sink outage", mood{class: tideline.Transient}),
			sinkFault("sink limits its rate", mood{class: tideline.Transient, limited: true}),
			sinkFault("sink is slow", mood{slow: true}),
			sinkFault("sink stalls", mood{stalls: true}),
			sinkFault("one write hangs", mood{stalls: true, once: true}),
			sinkFault("sink accepts and then fails", mood{accepts: true, class: tideline.Transient}),
			sinkFault("a table is refused", mood{scope: oneTable, class: tideline.NeedsOperator}),
			sinkFault("some keys are refused", mood{scope: someKeys, class: tideline.BadChange}),
			sinkFault("a key fails as transient", mood{scope: oneKey, class: tideline.Transient}),
			sinkFault("a key fails as a bad change", mood{scope: oneKey, class: tideline.BadChange}),
			sinkFault("a key needs an operator", mood{scope: oneKey, class: tideline.NeedsOperator}),
			sinkFault("a key stalls", mood{scope: oneKey, stalls: true}),
		}},
		{2, []fault{
			{"metadata outage", failMetadata(simulator.Outage{}), nil},
			{"metadata commits fail", failMetadata(simulator.Outage{Methods: []string{"Commit"}}), nil},
			{
				"metadata replies are lost",
				failMetadata(simulator.Outage{Methods: []string{"Commit"}, LoseReply: true}),
				nil,
			},
		}},
	}
}

// requery cuts the open queries, and reports whether a later one meets a condition.
func (r *run) requery(meets func(simulator.Query) bool) bool {
	before := len(r.stream.Queries(simulator.AnyPartition))
	r.stream.Interrupt(simulator.AnyPartition, simulator.Cut)
	return within(lieInWait, func() bool {
		return slices.ContainsFunc(r.stream.Queries(simulator.AnyPartition)[before:], meets)
	})
}

func slowStarts(r *run, e event) (bool, error) {
	r.stream.SlowStart(simulator.AnyPartition, 2*e.lasts)
	defer r.stream.SlowStart(simulator.AnyPartition, 0)
	return r.requery(func(simulator.Query) bool { return true }), nil
}

func throttleQueries(r *run, e event) (bool, error) {
	r.stream.Inject(simulator.Fault{
		Kind:       simulator.Cut,
		Code:       codes.ResourceExhausted,
		RetryAfter: e.lasts,
		Times:      r.plan.workload.Partitions,
	})
	return r.requery(func(q simulator.Query) bool { return q.Code == codes.ResourceExhausted }), nil
}

func expireSessions(r *run, e event) (bool, error) {
	texts := []string{"Session not found", "The multiplexed session has expired", "Resource not found"}
	r.stream.ExpireSessions(texts[e.pick%len(texts)])
	return r.requery(func(q simulator.Query) bool { return q.Code == codes.NotFound }), nil
}

func interrupt(kind simulator.FaultKind) strike {
	return func(r *run, e event) (bool, error) {
		count := func() (n int) {
			for _, q := range r.stream.Queries(simulator.AnyPartition) {
				if q.Fault == kind {
					n++
				}
			}
			return n
		}
		before := count()
		within(lieInWait, func() bool { return r.stream.Interrupt(simulator.AnyPartition, kind) > 0 })
		return within(time.Second, func() bool { return count() > before }), nil
	}
}

// slowParents keeps every other partition from its last changes and its end, so
// that its successors are announced by another parent and must wait.
func slowParents(r *run, e event) (bool, error) {
	const ending = 3 * time.Second
	held := make(map[string]time.Time)
	for i, p := range r.stream.Timeline.Partitions() {
		if !p.End.IsZero() && i%2 == e.pick%2 {
			held[p.Token] = p.End.Add(-ending)
			defer r.stream.Hold(p.Token, held[p.Token])()
		}
	}
	time.Sleep(time.Second + e.lasts)
	return slices.ContainsFunc(r.stream.Queries(simulator.AnyPartition), func(q simulator.Query) bool {
		from, ok := held[q.Partition]
		return ok && q.Closed.IsZero() && from.Before(time.Now())
	}), nil
}

// aim chooses the table and the keys of a mood. One key is a hot one.
func (r *run) aim(m mood, e event) mood {
	tables := r.plan.tables()
	switch m.scope {
	case allWrites:
	case oneTable:
		m.table = tables[e.pick%len(tables)]
	case oneKey:
		m.table, m.ids = tables[0], []int{e.pick % r.plan.workload.HotKeys}
	case someKeys:
		m.table = tables[0]
		for id := e.pick % 2; id < keyCount; id += 2 {
			m.ids = append(m.ids, id)
		}
	}
	return m
}

func sinkFault(name string, m mood) fault {
	return fault{name, func(r *run, e event) (bool, error) {
		met, lift, err := r.sink.begin(r.aim(m, e))
		if err != nil {
			return false, err
		}
		struck := within(lieInWait, met)
		if struck {
			time.Sleep(e.lasts)
		}
		return struck, lift()
	}, func(p plan) bool { return p.sink.can(m) }}
}

func failMetadata(outage simulator.Outage) strike {
	return func(r *run, e event) (bool, error) {
		outage := outage
		// Google's client retries the first by itself, and hands the others to Tideline.
		failures := []codes.Code{codes.Unavailable, codes.DeadlineExceeded, codes.Internal}
		outage.Database, outage.Code = r.Metadata, failures[e.pick%len(failures)]
		count := func() (n int) {
			for method, calls := range r.Simulator.Calls(r.Metadata) {
				if outage.Methods == nil || slices.Contains(outage.Methods, method) {
					n += calls
				}
			}
			return n
		}
		defer r.Simulator.Fail(outage)()
		before := count()
		time.Sleep(e.lasts)
		return count() > before, nil
	}
}

// within reports whether a condition comes true in time.
func within(limit time.Duration, condition func() bool) bool {
	for deadline := time.Now().Add(limit); !condition(); time.Sleep(200 * time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

// A tally counts the faults that struck, by name.
type tally struct {
	mu     sync.Mutex
	counts map[string]int
}

func (t *tally) add(name string, n int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.counts == nil {
		t.counts = make(map[string]int)
	}
	t.counts[name] += n
}

// merge needs other to be at rest.
func (t *tally) merge(other *tally) {
	for name, n := range other.counts {
		t.add(name, n)
	}
}

func (t *tally) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	var parts []string
	for _, name := range slices.Sorted(maps.Keys(t.counts)) {
		parts = append(parts, fmt.Sprintf("%s ×%d", name, t.counts[name]))
	}
	return strings.Join(parts, ", ")
}
