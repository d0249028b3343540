package chaos_test

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

// story is one row that is inserted, updated, deleted and inserted again, a second apart.
func story() *simulator.Timeline {
	items := simulator.NewTable("items", simulator.Key("id", simulator.Int64),
		simulator.Col("a", simulator.String), simulator.Col("b", simulator.String))
	tl := simulator.New(simulator.Config{}, "A")
	tl.Commit(tl.At(1), items.Insert("A", simulator.Row{"id": 1, "a": "first", "b": "kept"}))
	tl.Commit(tl.At(2), items.Update("A", simulator.Row{"id": 1, "a": "second"}))
	tl.Commit(tl.At(3), items.Delete("A", simulator.Row{"id": 1}))
	tl.Commit(tl.At(4), items.Insert("A", simulator.Row{"id": 1, "a": "again"}))
	return tl
}

func deliver(t *testing.T, truth []simulator.Change, order ...int) (d deliveries) {
	for _, n := range order {
		c := truth[n-1]
		text, err := json.Marshal(map[string]any{
			"id":         c.Transaction,
			"table":      c.Table,
			"op":         strings.ToLower(string(c.Op)),
			"key":        c.Keys,
			"new":        c.New,
			"old":        c.Old,
			"commitTime": c.Commit, "transaction": tideline.Transaction{ID: c.Transaction, Sequence: c.Sequence},
		})
		require.NoError(t, err)
		var change tideline.Change
		require.NoError(t, json.Unmarshal(text, &change))
		d = append(d, []tideline.Change{change})
	}
	return d
}

func TestTheCheckerNamesEachBreachAndNothingElse(t *testing.T) {
	tl := story()
	truth := tl.Changes()
	events := func(order ...int) deliveries { return deliver(t, truth, order...) }
	table := func(states ...simulator.Row) replica {
		key := truth[0].Key()
		return replica{
			history: map[string][]simulator.Row{key: states},
			rows:    map[string]simulator.Row{key: states[len(states)-1]},
		}
	}
	first := simulator.Row{"id": "1", "a": "first", "b": "kept"}
	second := simulator.Row{"id": "1", "a": "second", "b": "kept"}
	again, mixed := simulator.Row{"id": "1", "a": "again"}, simulator.Row{"id": "1", "a": "second"}
	at := func(seconds float64, sink contents) sample {
		return sample{published: tl.At(seconds), reported: tl.At(seconds), sink: sink}
	}
	run := func(samples ...sample) evidence { return evidence{truth: truth, samples: samples} }
	with := func(sink contents, edit func(*evidence)) evidence {
		e := run(at(5, sink))
		edit(&e)
		return e
	}
	meddle := func(e *evidence) { e.meddled = truth[0].Key() }
	stand := func(s standstill) func(*evidence) { return func(e *evidence) { e.standstills = []standstill{s} } }
	rewound := at(2, events(1, 2, 3, 4))
	rewound.rewound = true
	all, altered := events(1, 2, 3, 4), events(1, 2, 3, 4)
	altered[1][0].CommitTime = altered[1][0].CommitTime.Add(time.Microsecond)
	withStray := table(again)
	withStray.history["stray"] = []simulator.Row{first}

	for name, c := range map[string]struct {
		evidence
		want []breach
	}{
		"repeats":            {run(at(2, events(1)), at(5, events(1, 2, 1, 2, 3, 4, 2))), nil},
		"a lost change":      {run(at(5, events(1, 3, 4))), []breach{lost, falseWatermark}},
		"a swap":             {run(at(5, events(1, 3, 2, 4))), []breach{reordered}},
		"an altered change":  {run(at(5, append(events(1, 2, 3, 4), altered...))), []breach{wrong}},
		"an early watermark": {run(at(2.001, events(1)), at(5, all)), []breach{falseWatermark}},
		"an early status": {
			run(sample{published: tl.At(0), reported: tl.At(3), sink: events(1)}, at(5, all)), []breach{falseWatermark},
		},
		"a watermark that goes back":   {run(at(3, all), at(2, all), at(5, all)), []breach{retreatingWatermark}},
		"a watermark that stops short": {run(at(4, all)), []breach{shortWatermark}},
		"an open workflow": {
			with(all, func(e *evidence) { e.openWorkflows = []string{"p/key/items/1"} }), []breach{leftoverWorkflow},
		},
		"a queue": {
			with(all, func(e *evidence) { e.storedRows = map[string]int{"TidelineQueue": 1} }), []breach{leftoverRows},
		},
		"a rewind":                         {run(at(3, all), rewound, at(5, all)), nil},
		"a redriven change":                {with(events(1, 3, 4, 2), meddle), nil},
		"a skipped change that stays away": {with(events(1, 3, 4), meddle), []breach{lost}},
		"a standstill with a cause": {
			with(all, stand(standstill{Problems: []string{"the sink is down"}})), nil,
		},
		"a healthy standstill": {
			with(all, stand(standstill{Healthy: true, State: "running"})), []breach{silentStall},
		},
		"a standstill with no cause": {with(all, stand(standstill{State: "running"})), []breach{silentStall}},
		"transactions with no end": {
			with(all, func(e *evidence) { e.wholeTransactions = true }), []breach{torn},
		},
		"torn books": {
			with(table(again), func(e *evidence) { e.tornBooks = []string{"half a transfer"} }), []breach{torn},
		},
		"every state of a row": {
			run(at(3, table(first, second)), at(5, table(first, second, second, nil, again))), nil,
		},
		"folded states":                 {run(at(2, table(second)), at(5, table(second, again))), nil},
		"a row that goes back":          {run(at(5, table(second, first, again))), []breach{wentBack}},
		"a deleted row that is revived": {run(at(5, table(second, nil, second, again))), []breach{wentBack}},
		"a late delete":                 {run(at(5, table(again, nil, again))), []breach{wentBack}},
		"a state that never was":        {run(at(5, table(first, mixed, again))), []breach{wrong}},
		"a row that never was":          {run(at(5, withStray)), []breach{wrong}},
		"a stale row at the end":        {run(at(5, table(first, second))), []breach{lost, falseWatermark}},
		"a missing row at the end":      {run(at(5, table(first, nil))), []breach{lost, falseWatermark}},
		"a watermark that is ahead of a row": {
			run(at(3, table(first)), at(5, table(first, again))), []breach{falseWatermark},
		},
	} {
		t.Run(name, func(t *testing.T) {
			require.ElementsMatch(t, c.want, slices.Collect(maps.Keys(check(c.evidence))))
		})
	}
}
