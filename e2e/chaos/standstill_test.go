package chaos_test

import (
	"encoding/json"
	"errors"
	"slices"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

// namedWithin is how long a pipeline may stand still before its status must say why.
const namedWithin = 30 * time.Second

// A standstill is what `tideline status` said of a pipeline that had stood still for namedWithin.
type standstill struct {
	Healthy    bool
	State      string
	Problems   []string
	HeldKeys   int
	HeldTables json.RawMessage
}

func (s standstill) namesACause() bool {
	ordered := s.State == "paused" || s.State == "stopped"
	return !s.Healthy && (len(s.Problems) > 0 || s.HeldKeys > 0 || len(s.HeldTables) > len("null") || ordered)
}

// standstills are faults that last until the watch has asked for the status.
func standstills() []fault {
	return []fault{
		{"the sink stays down", sinkStays(mood{class: tideline.Transient}), nil},
		{"the sink hangs for good", sinkStays(mood{stalls: true}), nil},
		{
			"a table stays refused",
			sinkStays(mood{scope: oneTable, class: tideline.NeedsOperator}),
			func(p plan) bool { return p.sink.can(mood{scope: oneTable}) },
		},
		{"a partition stays silent", partitionStaysSilent, plan.isSimulated},
		{"the stream stays out of range", streamStaysOutOfRange, plan.isSimulated},
		{"no worker is left", noWorkerIsLeft, nil},
	}
}

// standStill lets the stream's last changes out, and reports whether they were
// kept from the sink for so long that the status was asked.
func (r *run) standStill() bool {
	before := r.watch.standstillCount()
	r.raiseCeiling()
	return within(2*namedWithin, func() bool {
		return r.watch.standstillCount() > before || r.watch.latest().Done()
	}) && !r.watch.latest().Done()
}

func sinkStays(m mood) strike {
	return func(r *run, e event) (bool, error) {
		_, lift, err := r.sink.begin(r.aim(m, e))
		if err != nil {
			return false, err
		}
		return r.standStill(), lift()
	}
}

func partitionStaysSilent(r *run, e event) (bool, error) {
	live := slices.DeleteFunc(r.timeline.Partitions(), func(p simulator.Partition) bool { return !p.End.IsZero() })
	silent := live[e.pick%len(live)]
	defer r.stream.Hold(silent.Token, silent.Start)()
	return r.standStill(), nil
}

func streamStaysOutOfRange(r *run, e event) (bool, error) {
	texts := []string{
		simulator.StartTooOld, simulator.PartitionExpired, simulator.StartTooNew, simulator.OutsidePartition,
	}
	const always = 1 << 30 // healing ends it
	r.stream.Inject(simulator.Fault{
		Kind:    simulator.Cut,
		Code:    codes.OutOfRange,
		Message: texts[e.pick%len(texts)],
		Times:   always,
	})
	r.stream.Interrupt(simulator.AnyPartition, simulator.Cut)
	return r.standStill(), nil
}

func noWorkerIsLeft(r *run, _ event) (struck bool, err error) {
	for _, w := range r.workers {
		w.Kill()
	}
	struck = r.standStill()
	for slot := range r.workers {
		err = errors.Join(err, r.startWorker(slot))
	}
	return struck, err
}
