package cli

import (
	"context"
	"errors"
	"fmt"
	"os/signal"
	"strings"
	"syscall"

	"cloud.google.com/go/spanner"
	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/config/pipelinefile"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/stream"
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
	reading, err := a.planTail(interrupted, db, config)
	if err != nil {
		return err
	}
	printer := newTailPrinter(a.stdout, a.json, paletteOf(a.stdout))
	if len(key) > 0 {
		if printer.only, err = a.findRow(interrupted, db, config, key); err != nil {
			return err
		}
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
	if reading.End.IsZero() && isTerminal(a.stderr) {
		a.notef("Reading %s from %s. Press Ctrl-C to stop.", config.Stream, formatTime(reading.From.Time()))
	}
	switch err := printer.follow(stream.Read(ctx, reading)); {
	case errors.Is(err, syscall.EPIPE), errors.Is(context.Cause(ctx), syscall.EPIPE):
		return nil
	case interrupted.Err() != nil && reading.End.IsZero(): // the only way to end it
		return nil
	case errors.Is(err, stream.ErrExpired):
		return failf(exitBadInput, "a start must be after the stream's creation, and within its retention period: %w",
			err)
	default:
		return err
	}
}

// planTail holds the command line against the database.
func (a *app) planTail(ctx context.Context, db *source.Database, config tideline.Source) (stream.Config, error) {
	ctx, cancel := context.WithTimeout(ctx, min(2*callTimeout, a.timeout))
	defer cancel()
	if err := checkTailed(ctx, db, config); err != nil {
		return stream.Config{}, err
	}
	now, err := db.Now(ctx)
	start, end := config.Start.Resolve(now).UTC(), config.End.Resolve(now).UTC()
	switch {
	case err != nil:
		err = explainSource(config, err)
	case start.After(now):
		err = failf(exitBadInput, "--start: %s is in the future; Spanner's clock says %s",
			formatTime(start), formatTime(now))
	case !end.IsZero() && end.Before(start):
		err = failf(exitBadInput, "--end: %s is before the start, %s; give an earlier --start",
			formatTime(end), formatTime(start))
	}
	return stream.Config{
		Database: config.Database,
		Stream:   config.Stream,
		From:     stream.At(start),
		End:      end,
		Tables:   config.Tables.Include,
		Role:     config.Role,
		Warn:     func(message string) { a.notef("%s", message) },
	}, err
}

// checkTailed requires the stream and the tables, and says what may have been meant.
func checkTailed(ctx context.Context, db *source.Database, config tideline.Source) error {
	described, err := db.Stream(ctx)
	switch {
	case errors.Is(err, source.ErrNoStream):
		return failf(exitBadInput, "%s has no change stream %q%s",
			config.Database, config.Stream, alternatives(config.Stream, described.Others))
	case err != nil:
		return explainSource(config, err)
	case described.PerPlacement:
		return failf(exitBadInput, "stream %s has per_placement_tvf set, and Tideline cannot read such a stream",
			described.Name)
	}
	err = db.RequireWatched(ctx, config.Tables.Include)
	if unwatched, ok := errors.AsType[*source.UnwatchedError](err); ok {
		return failf(exitBadInput, "--table: stream %s does not watch %q%s",
			config.Stream, unwatched.Table, alternatives(unwatched.Table, unwatched.Watched))
	}
	return explainSource(config, err)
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
