// Command demo shows Tideline at work, with its real programs and local
// servers. `make demo` and `make demo-replica` run it.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/term"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
)

// An act returns nil only if its check has passed.
type act func(context.Context, *stage) error

// A story is one demo.
type story struct {
	spanner devstack.SpannerOptions
	acts    []act
}

var stories = map[string]story{
	"stream":  {devstack.SpannerOptions{ChurnEvery: 4 * time.Second}, []act{tellStream, tellBank}},
	"replica": {devstack.SpannerOptions{}, []act{tellReplica}},
}

// patience ends a story that is stuck. One takes about a minute on an idle machine.
const patience = 5 * time.Minute

func main() {
	bin := flag.String("bin", "bin", "the directory of tideline and tideline-worker")
	flag.Parse()
	chosen, known := stories[flag.Arg(0)]
	if !known || flag.NArg() != 1 {
		fmt.Fprintln(os.Stderr, "usage: demo [-bin DIRECTORY] stream|replica")
		os.Exit(2)
	}
	// A closed pipe, as after `| head`, must not end the demo before its servers.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	err := run(ctx, chosen, *bin)
	if err != nil && ctx.Err() != nil {
		err = errors.New("interrupted before its check; the servers are stopped")
	}
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "\ndemo:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, chosen story, bin string) error {
	s := new(stage)
	defer s.strike()
	if err := s.set(ctx, bin, chosen.spanner); err != nil {
		return err
	}
	telling, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for _, tell := range chosen.acts {
		err := tell(telling, s)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if err != nil {
			return s.explain(err)
		}
	}
	if !term.IsTerminal(int(os.Stdout.Fd())) {
		fmt.Printf("\nThe Temporal UI was at %s. On a terminal, the demo stays up.\n", s.temporal.UIURL)
		return nil
	}
	fmt.Printf("\nThe pipeline is still running. See it in the Temporal UI, "+
		"under User Metadata:\n\n  %s/namespaces/default/workflows/%s\n\n",
		s.temporal.UIURL, s.pipeline)
	fmt.Printf("or from another terminal:\n\n  export TEMPORAL_ADDRESS=%s SPANNER_EMULATOR_HOST=%s\n  %s status %s\n\n",
		s.temporal.Addr, s.spanner.Addr, s.cli(), s.pipeline)
	fmt.Println("Press Ctrl-C to stop everything.")
	<-ctx.Done()
	fmt.Println()
	return nil
}
