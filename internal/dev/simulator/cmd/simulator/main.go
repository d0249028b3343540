// Simulator serves a generated change stream in front of a Spanner emulator.
//
// It creates the source database upstream, prints one line of JSON with the
// address to use as SPANNER_EMULATOR_HOST, and serves until SIGTERM.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime/debug"
	"slices"
	"syscall"
	"time"

	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

type settings struct {
	options  simulator.Options
	workload simulator.Workload
	database string
	metadata string
	report   string

	oneRecord, strictWindow bool
}

// announcement is the line printed once the stream can be read.
type announcement struct {
	Address  string    `json:"address"`
	Database string    `json:"database"`
	Stream   string    `json:"stream"`
	Start    time.Time `json:"start"`
	End      time.Time `json:"end"`
	Count    int       `json:"count"`
}

// report is what the readers did.
type report struct {
	Partitions    []simulator.Partition
	Queries       []simulator.Query
	Sent          map[string]simulator.Span
	SourceCalls   map[string]int
	MetadataCalls map[string]int
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	err := run(ctx, os.Args[1:], os.Stdout)
	stop()
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "simulator:", err)
		os.Exit(1)
	}
}

// choice defines a flag that takes one of some words; the first is the default.
func choice(flags *flag.FlagSet, name string, set func(word string), words ...string) {
	flags.Func(name, fmt.Sprintf("one of %v (default %s)", words, words[0]), func(word string) error {
		if !slices.Contains(words, word) {
			return fmt.Errorf("want one of %v", words)
		}
		set(word)
		return nil
	})
}

func parse(args []string) (settings, error) {
	var s settings
	w := &s.workload
	w.DiscardTruth = true
	flags := flag.NewFlagSet("simulator", flag.ContinueOnError)
	flags.StringVar(&s.options.Upstream, "upstream", "", "host and port of the Spanner emulator (required)")
	flags.IntVar(&s.options.Port, "port", 0, "port on 127.0.0.1 (default: a free one)")
	flags.StringVar(
		&s.database,
		"database",
		"projects/local/instances/dev/databases/simulated",
		"source database to create",
	)
	flags.StringVar(&w.Stream, "stream", "changes", "name of the stream")
	flags.Uint64Var(&w.Seed, "seed", 1, "seed of the timeline")
	dialects := map[string]simulator.Dialect{"googlesql": simulator.GoogleSQL, "postgresql": simulator.PostgreSQL}
	choice(flags, "dialect", func(word string) { w.Dialect = dialects[word] }, "googlesql", "postgresql")
	choice(flags, "mode", func(word string) { w.Mutable = word == "mutable" }, "immutable", "mutable")
	choice(
		flags,
		"capture",
		func(word string) { w.Capture = simulator.Capture(word) },
		string(
			simulator.OldAndNewValues,
		),
		string(simulator.NewValues),
		string(simulator.NewRow),
		string(simulator.NewRowAndOldValues),
	)
	flags.IntVar(&w.Partitions, "partitions", 8, "partitions at the start")
	flags.IntVar(&w.Backlog, "records", 600_000, "one-row records in the backlog")
	flags.IntVar(&w.ValueBytes, "value-bytes", 200, "bytes of values in a row")
	flags.IntVar(&w.Keys, "keys", 0, "keys to insert, update and delete (default: each record inserts a new row)")
	flags.Float64Var(&w.HotShare, "hot-share", 0, "share of the changes that go to one key")
	flags.BoolVar(&w.SplitThenMerge, "split-merge", false, "split every partition once, then merge the halves")
	flags.IntVar(&w.Reshapes, "reshapes", 0, "random splits, merges, moves and swaps")
	flags.DurationVar(&w.Span, "span", time.Minute, "time that the backlog covers")
	flags.DurationVar(&w.Quiet, "quiet", 0, "silence before each of the backlog's reshapes")
	flags.DurationVar(&w.PartitionLife, "partition-life", 0, "age at which a partition is replaced (default: none)")
	flags.BoolVar(&w.Bank, "bank", false, "make transfers between -keys accounts")
	flags.BoolVar(&s.oneRecord, "one-record", false, "send each record in a message of its own")
	flags.BoolVar(
		&s.strictWindow,
		"strict-window",
		false,
		"refuse a mutable query that ends over 30 minutes after its start",
	)
	flags.Float64Var(&w.Rate, "live-rate", 0, "changes a second after the backlog")
	liveFor := flags.Duration("live-for", time.Minute, "how long live changes go on")
	flags.DurationVar(&w.Lead, "live-after", 2*time.Second, "pause before the first live change")
	flags.StringVar(
		&s.report,
		"report",
		"",
		"file to write the queries, send times and call counts to on exit, as JSON",
	)
	flags.StringVar(
		&s.metadata,
		"metadata",
		"projects/local/instances/dev/databases/tideline",
		"second database whose calls the report counts",
	)
	if err := flags.Parse(args); err != nil {
		return s, err
	}
	if flags.NArg() > 0 {
		return s, fmt.Errorf("unexpected argument %q", flags.Arg(0))
	}
	w.Live = int(w.Rate * liveFor.Seconds())
	return s, nil
}

func run(ctx context.Context, args []string, out io.Writer) error {
	s, err := parse(args)
	if err != nil {
		return err
	}
	server, err := simulator.Start(s.options)
	if err != nil {
		return err
	}
	defer server.Stop()
	timeline, err := generate(ctx, s.workload)
	if err != nil {
		return err
	}
	stream, err := server.CreateDatabase(ctx, s.database, timeline)
	if err != nil {
		return err
	}
	stream.SetOneRecordAMessage(s.oneRecord)
	stream.SetStrictWindow(s.strictWindow)
	line := announcement{
		server.Addr,
		s.database,
		stream.Name,
		timeline.Config().Start,
		timeline.Last(),
		timeline.Count(),
	}
	if err := json.NewEncoder(out).Encode(line); err != nil {
		return err
	}
	<-ctx.Done()
	if s.report == "" {
		return nil
	}
	data, err := json.Marshal(report{
		timeline.Partitions(),
		stream.Queries(simulator.AnyPartition),
		stream.Sent(),
		server.Calls(s.database),
		server.Calls(s.metadata),
	})
	if err != nil {
		return err
	}
	return os.WriteFile(s.report, data, 0o600)
}

// generate gives up at a signal, since a long backlog takes minutes.
func generate(ctx context.Context, workload simulator.Workload) (*simulator.Timeline, error) {
	// Nearly all of a large heap is encoded records that stay. By default the
	// collector would let garbage grow to the same size again.
	const largeBacklog, gcPercent = 2_000_000, 10
	if workload.Backlog > largeBacklog {
		debug.SetGCPercent(gcPercent)
	}
	var timeline *simulator.Timeline
	done := make(chan error, 1)
	go func() {
		var err error
		timeline, err = simulator.Generate(workload)
		debug.FreeOSMemory()
		done <- err
	}()
	select {
	case err := <-done:
		return timeline, err
	case <-ctx.Done():
		return nil, errors.New("stopped before the timeline was ready")
	}
}
