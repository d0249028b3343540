package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/spf13/cobra"
	enumspb "go.temporal.io/api/enums/v1"
	"google.golang.org/grpc/codes"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/control/preflight"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/replica/drift"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/sink/temporal"
	"github.com/tideline-cdc/tideline/internal/spannerdb"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/store/spannerstore"
)

// A checkGrade is the result of one check.
type checkGrade string

const (
	checkOK      checkGrade = "ok"
	checkWarning checkGrade = "warning"
	checkFailed  checkGrade = "failed"
	checkSkipped checkGrade = "skipped"
)

type checkResult struct {
	Check  string     `json:"check"`
	Result checkGrade `json:"result"`
	// Detail says what was found and, for a failure, how to fix it.
	Detail string `json:"detail"`
}

// A checker runs every check that the earlier ones leave possible.
type checker struct {
	*app
	settings tideline.Pipeline
	results  []checkResult
}

func (a *app) checkCommand() *cobra.Command {
	var name string
	var ddl bool
	command := &cobra.Command{
		Use: "check FILE", Short: "Test everything that a pipeline needs, and create nothing",
		Long: "Test a pipeline file, Temporal, the workers, the stream, the metadata database and\n" +
			"the sink. It uses this shell's credentials and TIDELINE_SECRET_* variables, so run\n" +
			"it with the worker's. It exits with 3 if a check fails.",
		Args: func(command *cobra.Command, args []string) error {
			if ddl {
				return arguments(0, 1)(command, args)
			}
			return arguments(1, 1)(command, args)
		},
		RunE: func(command *cobra.Command, args []string) error {
			if ddl {
				return a.print(metadata.DDL(), strings.Join(metadata.DDL(), ";\n\n")+";")
			}
			settings, err := a.readPipeline(args[0], name)
			if err != nil {
				return err
			}
			return (&checker{app: a, settings: settings}).run(command.Context())
		},
	}
	command.Flags().StringVar(&name, "name", "", nameUsage)
	command.Flags().BoolVar(&ddl, "ddl", false, "only print the metadata database's DDL, for an administrator to apply")
	return command
}

func (c *checker) run(ctx context.Context) error {
	c.add("file", checkOK, "pipeline %s, sequencing %s", c.settings.Name, c.settings.Sequencing)
	c.checkTemporal(ctx)
	store, usable := c.checkMetadata(ctx)
	if in := c.checkStream(ctx); in == nil {
		c.add("position", checkSkipped, "needs the stream")
		c.add("sink", checkSkipped, "needs the stream")
	} else {
		defer in.Source.Close()
		c.checkTables(ctx, in)
		c.checkFilters(ctx, in, store)
		if usable {
			c.checkPosition(ctx, in, store)
		} else {
			c.add("position", checkSkipped, "needs the metadata database")
		}
		for _, warning := range in.Warnings {
			c.add("coverage", checkWarning, "%s", warning)
		}
		result, detail := c.testSink(ctx, in, checkFailed)
		c.add("sink", result, "%s", detail)
	}
	failures := len(slices.DeleteFunc(slices.Clone(c.results), func(r checkResult) bool {
		return r.Result != checkFailed
	}))
	result := struct {
		OK     bool          `json:"ok"`
		Checks []checkResult `json:"checks"`
	}{failures == 0, c.results}
	if result.OK {
		return c.print(result, "\nNo check failed.")
	}
	if err := c.print(result, fmt.Sprintf("\n%s failed.", quantity(failures, "check"))); err != nil {
		return err
	}
	return errUnhealthy
}

// add shows a result at once, since the next check may be slow.
func (c *checker) add(check string, result checkGrade, format string, args ...any) {
	r := checkResult{check, result, fmt.Sprintf(format, args...)}
	c.results = append(c.results, r)
	if !c.json {
		fmt.Fprintln(c.stdout, renderCheck(r, paletteOf(c.stdout)))
	}
}

func renderCheck(r checkResult, p palette) string {
	label := fmt.Sprintf("%-7s", r.Result)
	switch r.Result {
	case checkOK:
		label = p.good(label)
	case checkWarning:
		label = p.warn(label)
	case checkFailed:
		label = p.bad(strings.ToUpper(label))
	}
	return fmt.Sprintf("%s  %-8s  %s",
		label, r.Check, strings.ReplaceAll(safeLines(r.Detail), "\n", "\n"+strings.Repeat(" ", 17)))
}

func (c *checker) checkTemporal(ctx context.Context) {
	d, err := c.describe(ctx, c.settings.Name)
	switch {
	case err != nil:
		c.add("temporal", checkFailed, "%v", err)
		c.add("worker", checkSkipped, "needs Temporal")
		return
	case d.open():
		c.add("temporal", checkWarning, "%s is running; `tideline apply FILE` gives it the settings of this file",
			d.name())
	default:
		c.add("temporal", checkOK, "it answers, and the name %s is not running", c.settings.Name)
	}
	shards := protocol.ShardQueue(c.taskQueue)
	for _, queue := range []struct {
		name string
		kind enumspb.TaskQueueType
	}{
		{c.taskQueue, enumspb.TASK_QUEUE_TYPE_WORKFLOW},
		{c.taskQueue, enumspb.TASK_QUEUE_TYPE_ACTIVITY},
		{shards, enumspb.TASK_QUEUE_TYPE_ACTIVITY},
	} {
		if hasPollers, err := c.hasPollers(ctx, queue.name, queue.kind); err != nil {
			c.add("worker", checkFailed, "%v", err)
			return
		} else if !hasPollers {
			c.add("worker", checkFailed, "no worker polls task queue %q; start `tideline-worker --task-queue %s`",
				queue.name, c.taskQueue)
			return
		}
	}
	c.add("worker", checkOK, "workers poll task queues %q and %q", c.taskQueue, shards)
}

// checkMetadata returns no store for a usable database that has no tables yet.
func (c *checker) checkMetadata(ctx context.Context) (_ *metadata.Store, usable bool) {
	ctx, cancel := c.bounded(ctx)
	defer cancel()
	database := c.settings.Metadata.Database
	store, err := c.openStore(ctx, database)
	if err == nil {
		err = spannerstore.Check(ctx, store, database)
	}
	if err == nil {
		c.add("metadata", checkOK, "%s has Tideline's tables", database)
		return store, true
	}
	if errors.Is(err, spannerstore.ErrOutdated) {
		c.add("metadata", checkWarning, "%s: %v", database, err)
		return nil, false
	}
	if errors.Is(err, spannerstore.ErrNoSchema) {
		err = canHoldSchema(ctx, database)
		if err == nil {
			c.add("metadata", checkOK, "the first start creates Tideline's tables in %s\n"+
				"If the worker may not create them, have `tideline check --ddl` applied there.", database)
			return nil, true
		}
	}
	c.add("metadata", checkFailed, "%v", preflight.Explain("metadata.database", database, err))
	return nil, false
}

// canHoldSchema finds what would keep a worker from creating the tables, short
// of a missing right, which only trying shows.
func canHoldSchema(ctx context.Context, database string) error {
	db, err := spannerdb.Open(ctx, database, "")
	if err != nil {
		return err
	}
	defer db.Close()
	dialect, err := db.Dialect(ctx)
	switch {
	case spanner.ErrCode(err) == codes.NotFound && !strings.Contains(spanner.ErrDesc(err), "Instance not found"):
		return nil
	case err == nil && dialect != schema.GoogleSQL:
		return fmt.Errorf("%s %w: name a GoogleSQL database", database, metadata.ErrIncompatible)
	default:
		return err
	}
}

func (c *checker) checkStream(ctx context.Context) *preflight.Inspection {
	ctx, cancel := c.bounded(ctx)
	defer cancel()
	in, err := preflight.Inspect(ctx, c.settings)
	if err != nil {
		c.add("stream", checkFailed, "%v", err)
		return nil
	}
	c.add("stream", checkOK, "%s of %s, with a retention of %s",
		in.Settings.Source.Stream, in.Settings.Source.Database, formatDuration(time.Duration(in.Retention)))
	return in
}

func (c *checker) checkTables(ctx context.Context, in *preflight.Inspection) {
	ctx, cancel := c.bounded(ctx)
	defer cancel()
	switch tables, err := in.Source.Tables(ctx); {
	case err != nil:
		c.add("tables", checkWarning, "%v\nA snapshot, a replica and `keys find` need to read the watched tables.",
			preflight.Explain("source.database", in.Settings.Source.Database, err))
	case len(tables) == 0:
		c.add("tables", checkWarning, "no table would be delivered; check the stream's FOR clause and source.tables")
	default:
		c.add("tables", checkOK, "%s to deliver", quantity(len(tables), "table"))
	}
}

// checkFilters takes a pipeline that cannot be read for a new one. The other
// checks say why it cannot.
func (c *checker) checkFilters(ctx context.Context, in *preflight.Inspection, store *metadata.Store) {
	ctx, cancel := c.bounded(ctx)
	defer cancel()
	var stored *metadata.Pipeline
	if store != nil {
		found, err := store.Pipeline(ctx, c.settings.Name)
		if err == nil && in.Recall(ctx, store, c.settings.Name) == nil {
			stored = found
		}
	}
	if err := in.CheckFilters(ctx, stored); err != nil {
		c.add("filters", checkFailed, "%v", err)
	} else if err := in.CheckMaskKey(); err != nil {
		c.add("filters", checkWarning, "%v\nIt is not set in this shell; `tideline verify` needs it too.", err)
	} else if len(drift.Names(c.settings)) > 0 &&
		!slices.ContainsFunc(in.Findings, func(f drift.Finding) bool { return f.Kind == drift.Missing }) {
		c.add("filters", checkOK, "the file's names, conditions and masks fit the source's schema")
	}
}

func (c *checker) checkPosition(ctx context.Context, in *preflight.Inspection, store *metadata.Store) {
	ctx, cancel := c.bounded(ctx)
	defer cancel()
	var origin metadata.Origin
	var stored *metadata.Pipeline
	var err error
	if store == nil {
		origin, err = in.Origin(ctx)
	} else {
		origin, err = in.Plan(ctx, store, c.settings.Name)
		if err == nil {
			stored, _ = store.Pipeline(ctx, c.settings.Name) // Plan has just read it, if it exists
		}
	}
	switch {
	case err != nil:
		c.add("position", checkFailed, "%v", err)
	case stored != nil:
		c.add("position", checkOK, "it goes on from its watermark, %s; source.start and source.snapshot are ignored",
			formatTime(stored.Watermark))
	case origin.Snapshot:
		c.add("position", checkOK, "a new pipeline, with a snapshot at %s", formatTime(origin.Start))
	default:
		c.add("position", checkOK, "a new pipeline; the stream can be read from %s", formatTime(origin.Start))
	}
}

// testSink tries a pipeline's sink from this process. unreachable is the grade of one that is down.
func (a *app) testSink(
	ctx context.Context, in *preflight.Inspection, unreachable checkGrade,
) (result checkGrade, detail string) {
	config := in.Settings.Sink
	if result, detail := untestable(in.Settings); result != checkOK {
		return result, detail
	}
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	err := preflight.Sinks{
		Temporal: temporal.Connection{Client: a.client, Namespace: a.namespace, TaskQueue: a.taskQueue},
	}.Check(ctx, in.Settings.Name, in.Settings, in.Source)
	if err == nil {
		return checkOK, builtin.Destination(config)
	}
	if warning, ok := errors.AsType[sink.Warning](err); ok {
		return checkWarning, string(warning)
	}
	failure := sink.Classify(err)
	result, detail = checkFailed, failure.Hint
	if failure.Class == tideline.Transient {
		result = unreachable
		detail = "cannot reach " + builtin.Destination(config) + " from here; check its address, and that it is up"
	}
	if failure.Err != nil {
		detail += "\n" + failure.Err.Error()
	}
	return result, detail
}

// untestable returns checkOK for a sink that this process can test, and
// otherwise says why only a worker can.
func untestable(settings tideline.Pipeline) (checkGrade, string) {
	config := settings.Sink
	driver, builtIn := builtin.ByType(config.Type)
	if !builtIn {
		if len(config.Options) == 0 && preflight.Misspelt(config.Type) != "" {
			return checkFailed, fmt.Sprintf("sink.type: unknown sink %q%s",
				config.Type, preflight.Misspelt(config.Type))
		}
		return checkWarning, fmt.Sprintf(
			"%q is not built in (%s); it starts only on a worker of your own that registers it",
			config.Type, strings.Join(builtin.Types(), ", "))
	}
	if err := driver.Keeps(settings.Sequencing); err != nil {
		return checkFailed, err.Error()
	}
	if driver.WorkerOnly != nil {
		return checkSkipped, driver.WorkerOnly(config)
	}
	if driver.Secrets == nil {
		return checkOK, ""
	}
	for _, name := range driver.Secrets(config) {
		if _, err := sink.Secret(name); name != "" && err != nil {
			return checkWarning, "not tested: " + sink.Classify(err).Hint + ", and in this shell to test it"
		}
	}
	return checkOK, ""
}
