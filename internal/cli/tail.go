package cli

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"cloud.google.com/go/spanner"
	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/config/pipelinefile"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/stream/tail"
	"github.com/tideline-cdc/tideline/internal/stream/wire"
)

func (a *app) tailCommand() *cobra.Command {
	var config tideline.Source
	var start, end string
	var key []string
	command := &cobra.Command{
		Use: "tail DATABASE STREAM", Short: "Print a change stream, in commit order",
		Long: "Print each change of a stream once, in commit order. It needs no Temporal, worker,\n" +
			"metadata or file. DATABASE is projects/P/instances/I/databases/D.",
		Example: "  tideline tail projects/p/instances/i/databases/shop changes\n" +
			"  tideline tail projects/p/instances/i/databases/shop " +
			"changes --table Orders --start '1h ago' --end now --json",
		Args: arguments(2, 2), ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(command *cobra.Command, args []string) (err error) {
			config.Database, config.Stream = args[0], args[1]
			config.Start, err = pipelinefile.ParseMoment(start)
			if err != nil {
				return failf(exitBadInput, "--start: %w", err)
			}
			if command.Flags().Changed("end") {
				config.End, err = pipelinefile.ParseMoment(end)
				if err != nil {
					return failf(exitBadInput, "--end: %w", err)
				}
			}
			if command.Flags().Changed("table") && len(config.Tables.Include) == 0 {
				return failf(exitBadInput, "--table: no table is named")
			}
			return a.tail(command.Context(), config, key)
		},
	}
	flags := command.Flags()
	flags.StringVar(&start, "start", "now",
		"the first commit `time` to print: a time with its zone, or a span such as '2h ago'")
	flags.StringVar(&end, "end", "", "the last commit `time` to print; without it, tail runs until it is stopped")
	flags.StringSliceVar(&config.Tables.Include, "table", nil, "print only this `table`; may be repeated")
	flags.StringArrayVar(&key, "key", nil,
		"print only the row of --table with this `value` or COLUMN=VALUE in its key; repeat it for each column")
	flags.StringVar(&config.Role, "role", "", "the database `role` to read as")
	return command
}

func (a *app) tail(interrupted context.Context, config tideline.Source, key []string) error {
	db, err := source.Open(interrupted, config)
	if err != nil {
		return failf(exitBadInput, "%w", err)
	}
	defer db.Close()
	options, err := a.planTail(interrupted, db, config)
	if err != nil {
		return err
	}
	defer options.Client.Close()
	if len(key) > 0 {
		row, err := a.findRow(interrupted, db, config, key)
		if err != nil {
			return err
		}
		options.Print = onlyRow(row, options.Print)
	}

	// A write to a closed pipe then fails, and does not kill the process.
	signal.Ignore(syscall.SIGPIPE)
	ctx, stop := context.WithCancelCause(interrupted)
	defer stop(nil)
	go func() {
		if awaitClosedPipe(ctx, a.stdout) {
			stop(syscall.EPIPE)
		}
	}()
	if options.End.IsZero() && isTerminal(a.stderr) {
		a.notef("Reading %s from %s. Press Ctrl-C to stop.", config.Stream, formatTime(options.Start))
	}
	switch err := tail.Run(ctx, options); {
	case errors.Is(err, syscall.EPIPE), errors.Is(context.Cause(ctx), syscall.EPIPE):
		return nil
	case interrupted.Err() != nil && options.End.IsZero(): // the only way to end it
		return nil
	case options.Client.Diagnose(err).Cause == stream.Expired:
		return failf(exitBadInput, "stream %s does not have those changes; "+
			"a start must be after its creation, and within its retention period: %w", config.Stream, err)
	default:
		return err
	}
}

// planTail holds the command line against the database.
func (a *app) planTail(ctx context.Context, db *source.Database, config tideline.Source) (o tail.Options, err error) {
	ctx, cancel := context.WithTimeout(ctx, min(2*callTimeout, a.timeout))
	defer cancel()
	stream, err := db.Stream(ctx)
	switch {
	case errors.Is(err, source.ErrNoStream):
		return o, failf(exitBadInput, "%s has no change stream %q%s",
			config.Database, config.Stream, alternatives(config.Stream, stream.Others))
	case err != nil:
		return o, explainSource(config, err)
	case stream.PerPlacement:
		return o, failf(exitBadInput, "stream %s has per_placement_tvf set, and Tideline cannot read such a stream",
			stream.Name)
	}
	if err := checkWatched(ctx, db, config); err != nil {
		return o, err
	}
	now, err := db.Now(ctx)
	if err != nil {
		return o, explainSource(config, err)
	}
	o = tail.Options{
		Now:         db.Now,
		Start:       config.Start.Resolve(now).UTC(),
		End:         config.End.Resolve(now).UTC(),
		TrustCounts: len(stream.Omits) == 0,
		Print:       newTailPrinter(a.stdout, a.json, paletteOf(a.stdout)).print,
		Warn:        func(text string) { a.notef("%s", text) },
	}
	switch {
	case o.Start.After(now):
		return o, failf(exitBadInput, "--start: %s is in the future; Spanner's clock says %s",
			formatTime(o.Start), formatTime(now))
	case !o.End.IsZero() && o.End.Before(o.Start):
		return o, failf(exitBadInput, "--end: %s is before the start, %s; give an earlier --start",
			formatTime(o.End), formatTime(o.Start))
	}
	// Only the schema's own spelling of the name reaches SQL.
	config.Stream = stream.Name
	o.Client = wire.NewClient(config, stream.Form)
	return o, nil
}

func checkWatched(ctx context.Context, db *source.Database, config tideline.Source) error {
	if len(config.Tables.Include) == 0 {
		return nil
	}
	origin, err := db.Origin(ctx)
	if _, hidden := errors.AsType[*source.HiddenSchemaError](err); hidden {
		return nil // a role may read a stream and yet see none of its tables
	} else if err != nil {
		return explainSource(config, err)
	}
	tables := slices.Sorted(maps.Keys(origin.Watched))
	for _, name := range config.Tables.Include {
		if !slices.ContainsFunc(tables, func(table string) bool { return strings.EqualFold(table, name) }) {
			return failf(exitBadInput, "--table: stream %s does not watch %q%s",
				config.Stream, name, alternatives(name, tables))
		}
	}
	return nil
}

func alternatives(name string, candidates []string) string {
	const most = 10
	if nearest, ok := pipelinefile.Nearest(name, candidates); ok {
		return fmt.Sprintf("; did you mean %s?", nearest)
	}
	if len(candidates) == 0 || len(candidates) > most {
		return ""
	}
	return "; it has " + strings.Join(candidates, ", ")
}

func explainSource(config tideline.Source, err error) error {
	switch spanner.ErrCode(err) {
	case codes.OK:
		return nil
	case codes.NotFound, codes.InvalidArgument:
		return failf(exitBadInput, "%s was not found; check its project, instance and name (%s)",
			config.Database, spanner.ErrDesc(err))
	case codes.PermissionDenied, codes.Unauthenticated:
		return failf(exitBadInput, "no access to %s; grant it, or check the credentials and --role (%s)",
			config.Database, spanner.ErrDesc(err))
	default:
		return fmt.Errorf("cannot reach %s: %w", config.Database, err)
	}
}
