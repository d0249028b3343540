package local

import (
	"context"
	"fmt"
	"net"
	"slices"

	"go.temporal.io/api/enums/v1"
	"go.temporal.io/api/taskqueue/v1"
	"go.temporal.io/api/workflowservice/v1"
	"google.golang.org/grpc"

	"github.com/tideline-cdc/tideline/internal/local/install"
)

const namespace = "default"

// temporalSettings tune the dev server. Its defaults poll for tasks 20 times a
// second and spread each queue over four partitions, which triples latency.
var temporalSettings = []string{
	"history.transferProcessorMaxPollRPS=1000",
	"history.timerProcessorMaxPollRPS=1000",
	"system.forceSearchAttributesCacheRefreshOnRead=false",
	"matching.numTaskqueueReadPartitions=1",
	"matching.numTaskqueueWritePartitions=1",
	"frontend.enableServerVersionCheck=false",
	// By default one query may wait for a workflow's task, and others are refused. A page of the UI
	// sends two, and takes a refusal for "No Current Details". This leaves room for many pages.
	"history.MaxBufferedQueryCount=100",
}

// TemporalOptions change how the Temporal dev server runs.
type TemporalOptions struct {
	UI bool
	// DBFile keeps workflows across restarts. Without it they are in memory.
	DBFile string
	// Settings are further dynamic configuration, each as key=value.
	Settings []string
}

// Temporal is a Temporal dev server, with the namespace "default".
type Temporal struct {
	*Server
	// UIURL is empty unless the UI was asked for.
	UIURL string
	// CLI is the path of the temporal program.
	CLI string
}

// StartTemporal starts the dev server, and installs it first if need be.
func StartTemporal(ctx context.Context, options TemporalOptions) (*Temporal, error) {
	cli, err := install.Temporal(ctx)
	if err != nil {
		return nil, err
	}
	server, err := NewServer("temporal", temporalReady)
	if err != nil {
		return nil, err
	}
	t := &Temporal{Server: server, CLI: cli}
	flags := []string{"--headless"}
	if options.UI {
		uiPort, err := freePort()
		if err != nil {
			server.Stop()
			return nil, err
		}
		t.UIURL = "http://" + net.JoinHostPort(Loopback, uiPort)
		flags = []string{"--ui-port", uiPort}
	}
	if options.DBFile != "" {
		flags = append(flags, "--db-filename", options.DBFile,
			"--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=NORMAL")
	}
	for _, setting := range slices.Concat(temporalSettings, options.Settings) {
		flags = append(flags, "--dynamic-config-value", setting)
	}
	err = server.Listen(ctx, func(port string) Command {
		return Command{
			Path: cli,
			Args: append([]string{"server", "start-dev", "--ip", Loopback, "--port", port}, flags...),
			Env:  []string{"TEMPORAL_VERSION_CHECK_DISABLED=true"},
		}
	})
	if err != nil {
		return nil, err
	}
	return t, nil
}

// temporalReady makes a call that needs the namespace and the matching service.
func temporalReady(ctx context.Context, addr string) error {
	conn, err := grpc.NewClient("passthrough:///"+addr, plaintext())
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = workflowservice.NewWorkflowServiceClient(conn).DescribeTaskQueue(ctx,
		&workflowservice.DescribeTaskQueueRequest{
			Namespace:     namespace,
			TaskQueue:     &taskqueue.TaskQueue{Name: "ready"},
			TaskQueueType: enums.TASK_QUEUE_TYPE_WORKFLOW,
		})
	if err != nil {
		return fmt.Errorf("describe a task queue: %w", err)
	}
	return nil
}

// Env returns the variables that point a worker or a CLI at the server.
func (t *Temporal) Env() []string {
	return []string{"TEMPORAL_ADDRESS=" + t.Addr, "TEMPORAL_NAMESPACE=" + namespace}
}
