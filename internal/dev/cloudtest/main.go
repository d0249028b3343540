// Command cloudtest holds Tideline's real programs to their promises on the
// services that its arguments name, in scratch databases that it then removes.
// `make test-cloud` runs it, and docs/reference/test-cloud.md is its manual.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/tideline-cdc/tideline/internal/spannerdb"
)

// The exit codes, which mean what those of the tideline command do.
const (
	exitPassed      = 0
	exitFailed      = 1
	exitBadInput    = 2
	exitInterrupted = 130
)

var errInterrupted = errors.New("interrupted")

func main() {
	bin := flag.String("bin", "bin", "the directory of tideline and tideline-worker")
	flag.Parse()
	named, err := parseSettings(flag.Args())
	if err == nil {
		err = spannerdb.SetEndpoint(os.Getenv(spannerdb.EndpointVariable))
	}
	if err != nil {
		fmt.Fprintf(os.Stderr,
			"test-cloud: %v\nNothing was reached. docs/reference/test-cloud.md lists the settings.\n", err)
		os.Exit(exitBadInput)
	}
	// Google's clients log their retries. What matters comes back as an error.
	log.SetOutput(io.Discard)
	os.Exit(execute(newTrial(named, *bin)))
}

// execute runs the trial, removes what that made however it ends, and reports.
func execute(t *trial) int {
	working, removing := interruptions()
	fmt.Print(t.plan())
	err := t.run(working)
	t.stopWorkers(removing)
	if err != nil && working.Err() != nil {
		err = errInterrupted
	}
	left := t.made.removeAll(removing)
	t.close()

	r := report{checks: t.checks(), results: t.results, ended: err, made: len(t.made) > 0, left: left}
	if r.exitCode() == exitFailed && t.workers.started() {
		r.logs = t.dir
	} else {
		_ = os.RemoveAll(t.dir) // it is in the system's temporary directory
	}
	fmt.Print(r)
	return r.exitCode()
}

// interruptions returns a context that the first Ctrl-C ends, and one that the second ends.
func interruptions() (first, second context.Context) {
	// A closed pipe, as after `| head`, must not end the program before it has cleaned up.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	first, endFirst := context.WithCancelCause(context.Background())
	second, endSecond := context.WithCancelCause(context.Background())
	go func() {
		<-signals
		endFirst(errInterrupted)
		progress("Interrupted. Press Ctrl-C again to give up on removing things.")
		// Only Ctrl-C counts twice: make passes SIGTERM on, and a closing terminal repeats SIGHUP.
		for <-signals != os.Interrupt {
		}
		endSecond(errInterrupted)
	}()
	return first, second
}
