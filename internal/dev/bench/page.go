package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

const (
	pagePath = "docs/reference/performance.md"
	// chartLink is relative to the page.
	chartLink = "../images/throughput.svg"
)

// A block of the page is the benchmark's to write. Its marker has its kind, and
// the scenarios that it shows:
//
//	<!-- figures: live live10k -->
//	<!-- end -->
var block = regexp.MustCompile(`(?s)(<!-- (\w+):([\w ]*) -->\n).*?(<!-- end -->)`)

// writePage replaces every figure in the page, so that none is left of another run.
func (r report) writePage(root string) error {
	path := filepath.Join(root, pagePath)
	old, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	page, svg, err := r.fill(string(old))
	if err != nil {
		return fmt.Errorf("%s: %w", pagePath, err)
	}
	if svg != "" {
		if err := os.WriteFile(filepath.Join(filepath.Dir(path), chartLink), []byte(svg), 0o644); err != nil {
			return err
		}
	}
	return os.WriteFile(path, []byte(page), 0o644)
}

// fill returns the page with its blocks rewritten, and the chart if it shows one.
func (r report) fill(page string) (_, svg string, err error) {
	page = block.ReplaceAllStringFunc(page, func(old string) string {
		parts := block.FindStringSubmatch(old)
		results, unknown := r.resultsOf(strings.Fields(parts[3]))
		err = errors.Join(err, unknown)
		var text string
		switch kind := parts[2]; kind {
		case "figures":
			text = figuresTable(results)
		case "readers":
			text = readersTable(readersOf(results))
		case "chart":
			if runs := readersOf(results); len(runs) > 1 {
				svg = chart(runs, r.Setup.Cores)
				text = "![Changes a second for each reader of the table below](" + chartLink + ")\n"
			}
		case "setup":
			if len(r.Scenarios) > 0 {
				text = fmt.Sprintf("The figures are from %d cores, %s and %s.\n",
					r.Setup.Cores, r.Setup.Platform, r.Setup.Go)
			}
		default:
			err = errors.Join(err, fmt.Errorf("there is no block of the kind %q", kind))
		}
		// Markdown ends a table only at an empty line.
		if text != "" {
			text = "\n" + text + "\n"
		}
		return parts[1] + text + parts[4]
	})
	return page, svg, err
}

// resultsOf leaves out the scenarios that have not run, and those whose output was wrong.
func (r report) resultsOf(names []string) (results []*result, err error) {
	for _, name := range names {
		if named(name) == nil {
			return nil, fmt.Errorf("there is no scenario %q", name)
		}
		if s := r.find(name); s != nil && s.Error == "" {
			results = append(results, s)
		}
	}
	return results, nil
}

func figuresTable(results []*result) string {
	rows := [][]string{{"Measure", "Figure", "Scenario"}}
	for _, s := range results {
		for _, f := range s.Figures {
			rows = append(rows, []string{f.Name, quantity(f.Value, f.Unit), "`" + s.Name + "`"})
		}
		if s.Exceeded > 0 {
			rows = append(rows,
				[]string{s.About, "does not end within " + quantity(s.Exceeded, "s"), "`" + s.Name + "`"})
		}
	}
	return table(rows)
}

// readersOf returns one run of each reader, fastest first.
func readersOf(results []*result) (runs []measurement) {
	for _, s := range results {
		for _, m := range s.Readers {
			if !slices.ContainsFunc(runs, func(known measurement) bool { return known.Name == m.Name }) {
				runs = append(runs, m)
			}
		}
	}
	slices.SortFunc(runs, fastestFirst)
	return runs
}

func readersTable(runs []measurement) string {
	rows := [][]string{{"Reader", "Changes a second", "CPU time", "Peak memory"}}
	for _, m := range runs {
		rows = append(rows,
			[]string{m.Name, number(m.Rate), fmt.Sprintf("%.1f s", m.CPUSeconds), fmt.Sprintf("%.0f MiB", m.PeakMiB)})
	}
	return table(rows)
}
