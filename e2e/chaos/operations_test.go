package chaos_test

import (
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/audit"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
)

// operations are what an operator does to a pipeline, in the middle of the storm.
func operations() []fault {
	// Both leave a replica to be mended from the source's rows.
	canMend := func(p plan) bool { return p.sequencesKeys() && (!p.sink.replica || p.origin == written) }
	return []fault{
		{"rewind", rewind, nil},
		{
			"skip a change and redrive it",
			skip,
			func(p plan) bool { return canMend(p) && p.sink.can(mood{scope: oneKey}) },
		},
		{"remove a row and repair it", damage, func(p plan) bool { return canMend(p) && p.sink.replica }},
	}
}

// ask runs a command once, and decodes what it prints, whatever its exit code.
func (r *run) ask(answer any, args ...string) error {
	output, err := r.TidelineWith(r.env, append(args, "--json", "--timeout=15s")...)
	if unreadable := json.Unmarshal(output, answer); unreadable != nil {
		return errors.Join(err, unreadable)
	}
	return nil
}

// order repeats a command until it succeeds, as other faults may be in its way.
func (r *run) order(args ...string) (err error) {
	within(testbed.Patience, func() bool {
		_, err = r.TidelineWith(r.env, append(args, "--timeout=30s")...)
		r.note("%v: %v", args, err)
		return err == nil
	})
	return err
}

func rewind(r *run, e event) (bool, error) {
	start := r.Settings.Source.Start.Time
	if !within(lieInWait, func() bool { return r.watch.latest().Pipeline.Watermark.After(start) }) {
		return false, nil
	}
	if err := r.order("stop", r.Name); err != nil {
		return false, err
	}
	const steps = 4
	to := start.Add(r.watch.latest().Pipeline.Watermark.Sub(start) / steps * time.Duration(e.pick%steps))
	err := r.watch.rewinding(func() error { return r.order("rewind", r.Name, "--to", to.Format(time.RFC3339Nano)) })
	return true, errors.Join(err, r.startPipeline())
}

func skip(r *run, e event) (bool, error) {
	const heldWithin = 10 * time.Second
	m := r.aim(mood{scope: oneKey, class: tideline.BadChange}, e)
	_, lift, err := r.sink.begin(m)
	if err != nil {
		return false, err
	}
	id := strconv.Itoa(m.ids[0])
	var key struct{ ID, State string }
	if !within(heldWithin,
		func() bool { return r.ask(&key, "keys", "find", r.Name, m.table, id) == nil && key.State == "held" }) {
		return false, lift()
	}
	r.meddled = audit.Key(m.table, id)
	r.mend = func() error {
		var letters []json.RawMessage
		if err := r.ask(&letters, "dead-letters", "list", r.Name); err != nil || len(letters) == 0 {
			return err
		}
		return r.order("dead-letters", "redrive", r.Name, "--all")
	}
	var orders []struct{ DeadLetter string }
	err = r.ask(&orders, "keys", "skip", r.Name, key.ID)
	r.note("skip: %+v %v", orders, err)
	return len(orders) == 1 && orders[0].DeadLetter != "", lift()
}

// damage tries one repair in the storm. The one after it must leave nothing amiss.
func damage(r *run, e event) (bool, error) {
	sink, table := r.sink.(replicaTarget), r.plan.tables()[1]
	var ids []string
	within(lieInWait, func() bool {
		rows, _ := sink.read() // a failure shows in the watch
		for _, key := range slices.Sorted(maps.Keys(rows)) {
			if id := rows[key]["id"].(string); key == audit.Key(table, id) {
				ids = append(ids, id)
			}
		}
		return len(ids) > 0
	})
	if len(ids) == 0 {
		return false, nil
	}
	id := ids[e.pick%len(ids)]
	r.meddled = audit.Key(table, id)
	r.mend = func() error { return r.order("verify", r.Name, "--repair") }
	if err := sink.remove(rowName{table, id}); err != nil {
		return false, err
	}
	var summary struct{ Missing, Repaired, Unchecked int }
	err := r.ask(&summary, "verify", r.Name, "--repair")
	r.note("repair of %s: %+v %v", r.meddled, summary, err)
	return true, nil
}
