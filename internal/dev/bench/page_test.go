package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
)

func TestPageKeepsNoFigureOfAnotherRunOrOfAWrongOutput(t *testing.T) {
	const page = "Text.\n<!-- figures: live keys table switch -->\n| stale | 7 |\n<!-- end -->\nMore.\n"
	r := report{Scenarios: []*result{
		{Name: "live", Figures: []figure{{Name: "delay", Value: 1234.4, Unit: "ms"}}},
		{Name: "keys", Figures: []figure{{Name: "held", Value: 9}}, Error: "3 changes are repeated"},
		{Name: "switch", About: "a switch", Exceeded: 60},
	}}

	filled, _, err := r.fill(page)

	require.NoError(t, err)
	require.Equal(t,
		"Text.\n<!-- figures: live keys table switch -->\n\n| Measure | Figure | Scenario |\n|---|---|---|\n"+
			"| delay | 1,234 ms | `live` |\n"+
			"| a switch | does not end within 60 s | `switch` |\n\n<!-- end -->\nMore.\n",
		filled)
}

func TestManualHasAPlaceForEveryScenario(t *testing.T) {
	root, err := devstack.CheckoutRoot()
	require.NoError(t, err)
	page, err := os.ReadFile(filepath.Join(root, pagePath))
	require.NoError(t, err)
	var r report
	var all []scenario
	for _, set := range sets {
		all = append(all, set.scenarios...)
	}
	for _, s := range all {
		r.put(&result{Name: s.name, Figures: []figure{{Name: "figure of " + s.name}}})
	}

	filled, _, err := r.fill(string(page))

	require.NoError(t, err)
	for _, s := range all {
		require.Equal(t, 1, strings.Count(filled, "| figure of "+s.name+" |"), s.name)
	}
}

func TestSlowOrFailedScenarioIsAMissInTheReport(t *testing.T) {
	met := &result{Name: "live"}
	slow := &result{Name: "keys", Exceeded: 60}
	failed := &result{Name: "table", Error: "lost"}
	met.atMost("open", 100, 100, "")
	met.under("delay", 1500, 1500, "ms")

	text := report{Setup: setup{Scale: 1}, Scenarios: []*result{met, slow, failed}}.targets()

	require.Contains(t, text, "| live | open | at most 100 | 100 | met |")
	require.Contains(t, text, "| live | delay | under 1,500 ms | 1,500 ms | MISSED |")
	require.Contains(t, text, "| ends within 60 s | did not end | MISSED |")
	require.Contains(t, text, "| FAILED |")
}

func TestOnlyTakesSetsAndScenariosInTheirOrder(t *testing.T) {
	chosen, err := choose("switch, targets,long")
	require.NoError(t, err)
	require.Len(t, chosen, len(named("targets"))+1)
	require.Equal(t, "switch", chosen[0].name)

	_, err = choose("express,nothing")
	require.ErrorContains(t, err, `"nothing"`)
}
