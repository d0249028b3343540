package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"cloud.google.com/go/spanner"
	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"

	"github.com/tideline-cdc/tideline/internal/control/launcher"
	"github.com/tideline-cdc/tideline/internal/control/preflight"
	"github.com/tideline-cdc/tideline/internal/control/status"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/store/spannerstore"
)

// A pipeline is what Temporal and the metadata database know under one name.
type pipeline struct {
	name     string
	detector detector
	// database is the metadata database, and store its client, which the app closes.
	database string
	store    *metadata.Store
	// survey.Pipeline has the stored settings.
	survey *metadata.Survey
	// state is the stored state, corrected by what Temporal knows.
	state protocol.State
}

// pipelineCommand makes a command whose first argument names a stored pipeline.
// Unless the command says otherwise, that is its only argument.
func (a *app) pipelineCommand(
	command *cobra.Command, run func(ctx context.Context, p *pipeline, args []string) error,
) *cobra.Command {
	return a.namedCommand(command, func(ctx context.Context, name string, args []string) error {
		p, err := a.openPipeline(ctx, name)
		if err != nil {
			return err
		}
		return run(ctx, p, args)
	})
}

// namedCommand is pipelineCommand for a command that looks the name up itself.
func (a *app) namedCommand(
	command *cobra.Command, run func(ctx context.Context, name string, args []string) error,
) *cobra.Command {
	if command.Args == nil {
		command.Args = arguments(1, 1)
	}
	command.ValidArgsFunction = a.completeName
	command.RunE = func(command *cobra.Command, args []string) error {
		return run(command.Context(), args[0], args[1:])
	}
	return command
}

// unlimited is the most arguments of a command that takes a list.
const unlimited = -1

// arguments checks the number of arguments, and shows what they should be.
func arguments(least, most int) cobra.PositionalArgs {
	return func(command *cobra.Command, args []string) error {
		switch {
		case len(args) < least:
			return fmt.Errorf("an argument is missing: %s", command.UseLine())
		case most != unlimited && len(args) > most:
			return fmt.Errorf("unexpected argument %q: %s", args[most], command.UseLine())
		default:
			return nil
		}
	}
}

func (a *app) completeName(
	command *cobra.Command, args []string, _ string,
) (names []cobra.Completion, _ cobra.ShellCompDirective) {
	if len(args) == 0 {
		a.timeout = queryTimeout // a person is waiting at the prompt
		// A shell has nowhere to show an error.
		_ = a.eachDetector(command.Context(), "", func(d detector) bool {
			names = append(names, safe(d.name()))
			return true
		})
	}
	slices.Sort(names)
	return slices.Compact(names), cobra.ShellCompDirectiveNoFileComp
}

// openPipeline finds a pipeline by name, and reads its stored state.
func (a *app) openPipeline(ctx context.Context, name string) (*pipeline, error) {
	d, err := a.describe(ctx, name)
	if err != nil {
		return nil, err
	}
	p := &pipeline{name: name, detector: d}
	return p, a.load(ctx, p)
}

// load finds the stored state of a pipeline whose detector has been described.
func (a *app) load(ctx context.Context, p *pipeline) error {
	databases, err := a.databasesOf(ctx, p.detector)
	if err != nil {
		return err
	}
	for _, p.database = range databases {
		p.store, err = a.openStore(ctx, p.database)
		if err != nil {
			return err
		}
		err = a.resurvey(ctx, p)
		if codeOf(err) != exitNotFound {
			return err
		}
	}
	switch {
	case !p.detector.known() && a.metadata == "":
		return failf(exitNotFound, "no pipeline is named %s; "+
			"`tideline list` shows those that Temporal remembers, and --metadata finds older ones", p.name)
	case p.detector.known() && p.detector.database() == "":
		return failf(exitNotFound, "%s has not begun, so nothing is stored for it; `tideline status %[1]s` says why",
			p.name)
	default:
		return err
	}
}

// databasesOf returns the metadata databases that may hold a pipeline, the
// likeliest first.
func (a *app) databasesOf(ctx context.Context, d detector) (databases []string, err error) {
	if database := cmp.Or(a.metadata, d.database()); database != "" {
		return []string{database}, nil
	}
	if !d.known() {
		return nil, nil
	}
	// The input of an execution that did not begin may be the very mistake.
	err = a.eachDetector(ctx, d.name(), func(earlier detector) bool {
		databases = []string{earlier.database()}
		return databases[0] == ""
	})
	databases = append(databases, a.inputDatabase(ctx, d))
	return slices.DeleteFunc(slices.Compact(databases), func(database string) bool { return database == "" }), err
}

func (a *app) openStore(ctx context.Context, database string) (*metadata.Store, error) {
	if store := a.stores[database]; store != nil {
		return store, nil
	}
	store, err := spannerstore.Open(ctx, database)
	if err != nil {
		return nil, fmt.Errorf("metadata database: %w", err)
	}
	a.stores[database] = store
	return store, nil
}

// resurvey reads the pipeline's survey and state again.
func (a *app) resurvey(ctx context.Context, p *pipeline) error {
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	if err := spannerstore.Check(ctx, p.store, p.database); err != nil && !errors.Is(err, spannerstore.ErrNoSchema) {
		return p.explain(err)
	}
	survey, err := p.store.Survey(ctx, p.name)
	if errors.Is(err, metadata.ErrNotFound) || spanner.ErrCode(err) == codes.NotFound {
		return failf(exitNotFound, "%s holds no pipeline named %s", p.database, p.name)
	} else if err != nil {
		return p.explain(err)
	}
	owned, err := launcher.Temporal{Client: a.client}.Owns(ctx, survey.Pipeline.Term)
	if err != nil {
		return fmt.Errorf("ask Temporal about %s: %w", p.name, err)
	}
	p.survey, p.state = survey, status.Of(survey).State
	switch {
	case owned:
	case p.detector.open() && p.detector.database() == "":
		p.state = protocol.Starting
	case p.state != protocol.Completed: // a terminated detector leaves its last state behind
		p.state = protocol.Stopped
	}
	return nil
}

// explain says that an error came from the pipeline's metadata database.
func (p *pipeline) explain(err error) error {
	if err == nil {
		return nil
	}
	return failf(exitFailed, "%w", preflight.Explain("metadata database", p.database, err))
}

// wake asks the detector for a pass now, so that a new queue gets its workflow sooner.
func (a *app) wake(ctx context.Context, p *pipeline) error {
	if err := a.signal(ctx, p.name, protocol.SignalWake); !isMissing(err) {
		return err
	}
	return nil
}

// signal names no run, since every workflow continues as new.
func (a *app) signal(ctx context.Context, workflowID, signal string) error {
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	if err := a.client.SignalWorkflow(ctx, workflowID, "", signal, nil); err != nil {
		return fmt.Errorf("signal %s to %s: %w", signal, workflowID, err)
	}
	return nil
}
