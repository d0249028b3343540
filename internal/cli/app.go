// Package cli is the tideline command. It reads state from the metadata
// database, so that it works with no worker, and acts through Temporal's
// signals, so that the Temporal CLI and UI can do the same.
package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"go.temporal.io/sdk/client"
	"google.golang.org/grpc/grpclog"

	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/spannerdb"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/version"
)

const rootHelp = `Tideline delivers a Cloud Spanner change stream to a sink, in order for each row.

It reaches Temporal as any client does: TEMPORAL_ADDRESS, TEMPORAL_NAMESPACE,
TEMPORAL_API_KEY, TEMPORAL_TLS_*, TEMPORAL_PROFILE. It reaches Spanner with
Application Default Credentials, or at SPANNER_EMULATOR_HOST.

Exit codes: 0 done, 1 failed, 2 bad input, 3 unhealthy, 4 not found, 5 not all verified.`

// An app is one run of the command: its global flags and its connections.
type app struct {
	stdin, stdout, stderr *os.File

	json      bool
	taskQueue string
	metadata  string
	endpoint  string
	timeout   time.Duration

	// parsed is true once the command line has been accepted.
	parsed    bool
	client    client.Client
	namespace string
	stores    map[string]*metadata.Store
}

// Main runs a command line, and returns the process's exit code.
func Main(args []string) int {
	// Google's clients log their retries. What matters comes back as an error.
	log.SetOutput(io.Discard)
	grpclog.SetLoggerV2(grpclog.NewLoggerV2(io.Discard, io.Discard, io.Discard))
	// A short command would spend its time exporting them.
	_ = os.Setenv("SPANNER_DISABLE_BUILTIN_METRICS", "true")

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal ends the process at once

	a := &app{stdin: os.Stdin, stdout: os.Stdout, stderr: os.Stderr, stores: map[string]*metadata.Store{}}
	defer a.close()
	root := a.rootCommand()
	root.SetArgs(args)
	command, err := root.ExecuteContextC(ctx)
	switch {
	case err == nil:
		return int(exitOK)
	case ctx.Err() != nil:
		err = failf(exitInterrupted, "interrupted; any order that was already sent stands")
	case !a.parsed:
		err = failf(exitBadInput, "%w\nRun `%s --help` for usage.", err, command.CommandPath())
	}
	return int(a.report(err))
}

func (a *app) rootCommand() *cobra.Command {
	cobra.EnableCommandSorting = false // they are in the order of use
	root := &cobra.Command{
		Use: "tideline", Short: "Start and operate Tideline pipelines", Long: rootHelp,
		Version: version.String(), SilenceErrors: true, SilenceUsage: true,
		PersistentPreRunE: func(command *cobra.Command, _ []string) error {
			if a.timeout <= 0 {
				return fmt.Errorf("--timeout: %s is not a positive duration", a.timeout)
			}
			if err := spannerdb.SetEndpoint(a.endpoint); err != nil {
				return err
			}
			// Cobra checks these only after this hook.
			err := cmp.Or(command.ValidateRequiredFlags(), command.ValidateFlagGroups())
			a.parsed = err == nil
			return err
		},
	}
	root.SetVersionTemplate("tideline {{.Version}}\n")
	flags := root.PersistentFlags()
	flags.BoolVar(&a.json, "json", false, "print JSON")
	flags.StringVar(&a.taskQueue, "task-queue", cmp.Or(os.Getenv("TIDELINE_TASK_QUEUE"), protocol.DefaultTaskQueue),
		"the workers' task queue (TIDELINE_TASK_QUEUE)")
	flags.StringVar(&a.metadata, "metadata", "", "the metadata `database`, for a pipeline that Temporal has forgotten")
	flags.StringVar(&a.endpoint, "spanner-endpoint", os.Getenv(spannerdb.EndpointVariable), spannerdb.EndpointUsage)
	flags.DurationVar(&a.timeout, "timeout", 2*time.Minute, "how long to wait for an order to take effect")

	group := func(title string, commands ...*cobra.Command) {
		root.AddGroup(&cobra.Group{ID: title, Title: title + ":"})
		for _, command := range commands {
			command.GroupID = title
			root.AddCommand(command)
		}
	}
	group("Run", a.initCommand(), a.runCommand(), a.checkCommand(), a.applyCommand(),
		a.startCommand(), a.pauseCommand(), a.resumeCommand(), a.stopCommand(), a.deleteCommand())
	group("Look", a.tailCommand(), a.listCommand(), a.statusCommand(), a.waitCommand(),
		a.partitionsCommand(), a.verifyCommand())
	group("Mend", a.keysCommand(), a.transactionCommand(),
		a.deadLettersCommand(), a.backfillCommand(), a.rewindCommand(), a.resyncCommand())
	root.AddCommand(&cobra.Command{
		Use: "version", Short: "Print the version", Args: arguments(0, 0),
		RunE: func(*cobra.Command, []string) error {
			return a.print(map[string]string{"version": version.String()}, "tideline "+version.String())
		},
	})
	return root
}

func (a *app) close() {
	if a.client != nil {
		a.client.Close()
	}
	for _, store := range a.stores {
		store.Close()
	}
}
