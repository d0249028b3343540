package main

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"time"
)

var began = time.Now()

// progress prints a line with the time since the program began.
func progress(format string, args ...any) {
	elapsed := int(time.Since(began).Seconds())
	fmt.Printf("%3d:%02d  %s\n", elapsed/60, elapsed%60, fmt.Sprintf(format, args...))
}

// plan names all that the trial may create, which also helps whoever has to
// clean up after a kill -9.
func (t *trial) plan() string {
	var b strings.Builder
	line := func(label, text string) { fmt.Fprintf(&b, "  %-9s %s\n", label, text) }
	b.WriteString("This run creates the following, and removes it at the end.\n\n")
	label := "Spanner"
	for _, role := range []string{bankRole, booksRole, copyRole, metadataRole} {
		line(label, t.database(role))
		label = ""
	}
	if t.namespace == "" {
		line("Temporal", "a local server, since the command line names no TEMPORAL_NAMESPACE")
	} else {
		line("Temporal", t.workflowsText())
	}
	if t.bigQuery.Type == "" {
		line("BigQuery", "nothing, since the command line names no BIGQUERY_DATASET")
	} else {
		label = "BigQuery"
		for _, table := range bigQueryTables(t.name) {
			line(label, t.bigQuery.Dataset+"/tables/"+table)
			label = ""
		}
	}
	if t.kafka.Type == "" {
		line("Kafka", "nothing, since the command line names no KAFKA_BROKERS")
	} else {
		line("Kafka", topicText(t.name, t.kafka.Brokers))
	}
	b.WriteString("\n")
	for _, variable := range detours {
		if address := os.Getenv(variable); address != "" {
			fmt.Fprintf(&b, "%s is set, so those calls go to %q.\n", variable, address)
		}
	}
	return b.String()
}

// A result is what one check found.
type result struct {
	// found describes a pass.
	found string
	err   error
}

// A report is the end of the output.
type report struct {
	checks []check
	// results belong to the first checks. The others did not run.
	results []result
	// ended is why the run ended early, if it did.
	ended error
	// made is false if nothing was created. left is what could not be removed.
	made bool
	left []error
	// logs is the directory of the workers' logs, if it is kept.
	logs string
}

func (r report) failures() (n int) {
	for _, result := range r.results {
		if result.err != nil {
			n++
		}
	}
	return n
}

func (r report) exitCode() int {
	switch {
	case errors.Is(r.ended, errInterrupted):
		return exitInterrupted
	case r.ended != nil || r.failures() > 0 || len(r.left) > 0:
		return exitFailed
	default:
		return exitPassed
	}
}

func (r report) String() string {
	var b strings.Builder
	if len(r.results) > 0 {
		b.WriteString("\n")
		for i, c := range r.checks {
			fmt.Fprintf(&b, "  %-13s %s\n", c.name, r.outcome(i))
		}
	}
	b.WriteString("\n")
	switch {
	case !r.made:
		b.WriteString("Nothing was created.\n")
	case len(r.left) == 0:
		b.WriteString("Everything that the run created is removed.\n")
	default:
		b.WriteString("These could not be removed. Remove them yourself, as they may cost money:\n")
		for _, err := range r.left {
			fmt.Fprintf(&b, "  %s\n", indented(err, "    "))
		}
	}
	if r.logs != "" {
		fmt.Fprintf(&b, "The pipeline files and the workers' logs are in %s.\n", r.logs)
	}
	fmt.Fprintln(&b, r.verdict())
	return b.String()
}

func (r report) outcome(i int) string {
	switch {
	case i >= len(r.results):
		return "not run"
	case r.results[i].err != nil:
		return "FAILED  " + indented(r.results[i].err, strings.Repeat(" ", len("  transactions  FAILED  ")))
	default:
		return "passed  " + r.results[i].found
	}
}

func (r report) verdict() string {
	switch {
	case errors.Is(r.ended, errInterrupted):
		return "INTERRUPTED"
	case r.ended != nil:
		return "FAILED: " + indented(r.ended, "  ")
	case r.failures() > 0:
		return fmt.Sprintf("FAILED: %d of %d checks", r.failures(), len(r.checks))
	case len(r.left) > 0:
		return "FAILED: every check passed, but not everything is removed"
	default:
		return fmt.Sprintf("PASSED: all %d checks", len(r.checks))
	}
}

func indented(err error, margin string) string {
	return strings.ReplaceAll(strings.TrimSpace(err.Error()), "\n", "\n"+margin)
}
