package main

import (
	"context"
	"fmt"
	"os"
	"slices"
	"time"

	"go.temporal.io/sdk/client"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// servers are the processes that a pipeline needs beside its workers.
type servers struct {
	spanner  *devstack.Spanner
	temporal *devstack.Temporal
	client   client.Client
	// metricsURL is the Temporal server's.
	metricsURL string
}

// startServers returns what it has started, for stop, even with an error.
func startServers(ctx context.Context) (s *servers, err error) {
	s = &servers{}
	s.spanner, err = devstack.StartSpanner(ctx, devstack.SpannerOptions{})
	if err != nil {
		return s, err
	}
	// The metadata store's clients in this process look nowhere else.
	if err := os.Setenv("SPANNER_EMULATOR_HOST", s.spanner.Addr); err != nil {
		return s, err
	}
	s.temporal, err = devstack.StartTemporal(ctx, devstack.TemporalOptions{})
	if err != nil {
		return s, err
	}
	s.metricsURL, err = findMetrics(ctx, s.temporal)
	if err != nil {
		return s, err
	}
	s.client, err = testbed.Dial(ctx, s.temporal)
	return s, err
}

func (s *servers) stop() {
	if s.client != nil {
		s.client.Close()
	}
	if s.temporal != nil {
		s.temporal.Stop()
	}
	if s.spanner != nil {
		s.spanner.Stop()
	}
}

// A rig is what one scenario runs on, and what it finds.
type rig struct {
	*bench
	*result
	simulator *simulator.Server
	// packed has the simulator fill its messages. Otherwise each has one record.
	packed bool

	names    int
	cleanups []func()
}

func (r *rig) start(ctx context.Context) (err error) {
	if r.servers == nil {
		r.servers, err = startServers(ctx)
		if err != nil {
			return err
		}
	}
	return r.startSimulator(simulator.Options{})
}

// startSimulator starts the one that serves the streams from now on.
func (r *rig) startSimulator(options simulator.Options) (err error) {
	options.Upstream = r.spanner.Addr
	r.simulator, err = simulator.Start(options)
	if err != nil {
		return err
	}
	r.atClose(r.simulator.Stop)
	return nil
}

func (r *rig) atClose(cleanup func()) { r.cleanups = append(r.cleanups, cleanup) }

func (r *rig) close() {
	for _, cleanup := range slices.Backward(r.cleanups) {
		cleanup()
	}
}

// newName returns a name that no database, pipeline or file of the run has.
func (r *rig) newName() string {
	r.names++
	return fmt.Sprintf("%s-%d", r.Name, r.names)
}

func (r *rig) database(id string) string { return r.spanner.Instance + "/databases/" + id }

func (r *rig) serve(ctx context.Context, timeline *simulator.Timeline) (*simulator.Stream, error) {
	stream, err := r.simulator.CreateDatabase(ctx, r.database(r.newName()), timeline)
	if err == nil {
		stream.SetOneRecordAMessage(!r.packed)
	}
	return stream, err
}

func (r *rig) generate(ctx context.Context, workload simulator.Workload) (*simulator.Stream, error) {
	timeline, err := simulator.Generate(workload)
	if err != nil {
		return nil, err
	}
	return r.serve(ctx, timeline)
}

// env points a process at the rig, whatever Temporal profile its user has.
func (r *rig) env() []string {
	return slices.Concat(r.spanner.Env(), r.temporal.Env(), []string{
		"SPANNER_EMULATOR_HOST=" + r.simulator.Addr,
		"TIDELINE_FILE_ROOT=" + r.dir, "TEMPORAL_CONFIG_FILE=" + os.DevNull,
	})
}

// until waits for a condition that nothing announces.
func until(ctx context.Context, what string, condition func() bool) error {
	for !condition() {
		if err := wait.Sleep(ctx, 20*time.Millisecond); err != nil {
			return fmt.Errorf("wait until %s: %w", what, err)
		}
	}
	return nil
}
