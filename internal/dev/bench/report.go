package main

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/text/language"
	"golang.org/x/text/message"
)

type report struct {
	Setup     setup     `json:"setup"`
	Scenarios []*result `json:"scenarios"`
}

// A setup is what all the results in a report have in common.
type setup struct {
	Scale    float64 `json:"scale"`
	Profiled bool    `json:"profiled"`
	Cores    int     `json:"cores"`
	Go       string  `json:"go"`
	Platform string  `json:"platform"`
}

// A result is what one scenario found.
type result struct {
	Name         string        `json:"name"`
	About        string        `json:"about"`
	Seconds      float64       `json:"seconds"`
	Measurements []measurement `json:"measurements,omitempty"`
	// Readers are the runs on the standard backlog that are shown side by side.
	Readers []measurement `json:"readers,omitempty"`
	Figures []figure      `json:"figures,omitempty"`
	// Exceeded is the time limit, in seconds, if the scenario ran into it.
	Exceeded float64 `json:"exceeded,omitempty"`
	Error    string  `json:"error,omitempty"`
}

// A measurement is one contender's run. CPU and memory are those of its
// process, without the servers.
type measurement struct {
	Name    string  `json:"name"`
	Changes int     `json:"changes"`
	Seconds float64 `json:"seconds"`
	Rate    float64 `json:"changesPerSecond"`
	// LastChangeSeconds is when the output was last written to, if that is known.
	LastChangeSeconds float64 `json:"lastChangeSeconds,omitempty"`
	CPUSeconds        float64 `json:"cpuSeconds,omitempty"`
	PeakMiB           float64 `json:"peakMiB,omitempty"`
}

func timed(name string, changes int, took time.Duration) measurement {
	return measurement{Name: name, Changes: changes, Seconds: took.Seconds(), Rate: float64(changes) / took.Seconds()}
}

type figure struct {
	Name   string  `json:"name"`
	Value  float64 `json:"value"`
	Unit   string  `json:"unit"`
	Target *target `json:"target,omitempty"`
}

type target struct {
	Relation string  `json:"relation"`
	Bound    float64 `json:"bound"`
	Met      bool    `json:"met"`
}

func (r *result) record(m measurement) {
	r.Measurements = append(r.Measurements, m)
	fmt.Printf("  %-32s %9s changes %7.2f s %9s/s", m.Name, number(float64(m.Changes)), m.Seconds, number(m.Rate))
	if m.CPUSeconds > 0 {
		fmt.Printf(" %7.1f CPU s %6.0f MiB", m.CPUSeconds, m.PeakMiB)
	}
	const notable = 0.95
	if m.LastChangeSeconds > 0 && m.LastChangeSeconds < notable*m.Seconds {
		fmt.Printf("  (last change at %.2f s)", m.LastChangeSeconds)
	}
	fmt.Println()
}

// note adds a figure that has no target.
func (r *result) note(name string, value float64, unit string) { r.add(figure{name, value, unit, nil}) }

func (r *result) atLeast(name string, value, bound float64, unit string) {
	r.add(figure{name, value, unit, &target{"at least", bound, value >= bound}})
}

func (r *result) under(name string, value, bound float64, unit string) {
	r.add(figure{name, value, unit, &target{"under", bound, value < bound}})
}

func (r *result) atMost(name string, value, bound float64, unit string) {
	r.add(figure{name, value, unit, &target{"at most", bound, value <= bound}})
}

func (r *result) add(f figure) {
	r.Figures = append(r.Figures, f)
	fmt.Println(" ", f)
}

func (f figure) String() string {
	measured := fmt.Sprintf("%-72s %s", f.Name, quantity(f.Value, f.Unit))
	if f.Target == nil {
		return measured
	}
	return fmt.Sprintf("%s (%s: %s)", measured, f.goal(), f.Target.verdict())
}

func (f figure) goal() string { return f.Target.Relation + " " + quantity(f.Target.Bound, f.Unit) }

func (t target) verdict() string {
	if t.Met {
		return "met"
	}
	return "MISSED"
}

func quantity(value float64, unit string) string {
	if unit == "x" {
		unit = "times"
	}
	return strings.TrimSpace(number(value) + " " + unit)
}

// number keeps about three digits, but every digit of a whole number.
func number(value float64) string {
	printer := message.NewPrinter(language.English)
	switch {
	case value >= 100 || value == math.Trunc(value):
		return printer.Sprintf("%.0f", value)
	case value >= 10:
		return printer.Sprintf("%.1f", value)
	}
	return printer.Sprintf("%.2f", value)
}

// table returns Markdown. The first row is the heading; alone, it gives nothing.
func table(rows [][]string) string {
	if len(rows) < 2 {
		return ""
	}
	var text strings.Builder
	for i, row := range rows {
		fmt.Fprintf(&text, "| %s |\n", strings.Join(row, " | "))
		if i == 0 {
			fmt.Fprintf(&text, "|%s\n", strings.Repeat("---|", len(row)))
		}
	}
	return text.String()
}

// targets is a table of every target, and of the scenarios that did not get to the end.
func (r report) targets() string {
	rows := [][]string{{"Scenario", "Measure", "Target", "Measured", "Result"}}
	for _, s := range r.Scenarios {
		for _, f := range s.Figures {
			if f.Target != nil {
				rows = append(rows, []string{s.Name, f.Name, f.goal(), quantity(f.Value, f.Unit), f.Target.verdict()})
			}
		}
		if s.Exceeded > 0 {
			rows = append(rows,
				[]string{s.Name, s.About, "ends within " + quantity(s.Exceeded, "s"), "did not end", "MISSED"})
		}
		if s.Error != "" {
			rows = append(rows, []string{s.Name, s.About, "runs, with a correct output", "failed", "FAILED"})
		}
	}
	if r.Setup.Scale != 1 {
		return fmt.Sprintf("These are from -scale %g, and the targets are meant for 1.\n\n%s",
			r.Setup.Scale, table(rows))
	}
	return table(rows)
}

// find returns a scenario's result, or nil.
func (r report) find(name string) *result {
	if i := slices.IndexFunc(r.Scenarios, func(s *result) bool { return s.Name == name }); i >= 0 {
		return r.Scenarios[i]
	}
	return nil
}

// put adds a result in place of any earlier one of its scenario.
func (r *report) put(s *result) {
	r.Scenarios = append(slices.DeleteFunc(r.Scenarios, func(old *result) bool { return old.Name == s.Name }), s)
}

// load takes over the results of an earlier run with the same setup.
func (r *report) load(path string) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var earlier report
	if err := json.Unmarshal(text, &earlier); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	if earlier.Setup != r.Setup {
		return fmt.Errorf("-add: %s is from a run with %+v, and this one has %+v", path, earlier.Setup, r.Setup)
	}
	r.Scenarios = earlier.Scenarios
	return nil
}

func (r report) save(path string) error {
	text, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	return os.WriteFile(path, append(text, '\n'), 0o644)
}
