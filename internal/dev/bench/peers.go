package main

import (
	"context"
	"fmt"
	"os"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

// runPeer times a process from its start to its exit, and has check look at its output.
func (r *rig) runPeer(
	ctx context.Context, name string, command devstack.Command, changes int, check func(log string) error,
) (measurement, error) {
	p, err := r.launch(command)
	if err != nil {
		return measurement{}, err
	}
	began := time.Now()
	defer context.AfterFunc(ctx, p.Kill)()
	<-p.Done()
	m := timed(name, changes, time.Since(began))
	if err := p.account(&m); err != nil {
		return m, err
	}
	if err := check(p.log); err != nil {
		return m, fmt.Errorf("the output of %s: %w", name, err)
	}
	r.record(m)
	return m, nil
}

func bounds(timeline *simulator.Timeline) (start, end string) {
	return timeline.Config().Start.Format(time.RFC3339Nano), timeline.Last().Format(time.RFC3339Nano)
}

func (r *rig) runTail(ctx context.Context, stream *simulator.Stream) (measurement, error) {
	start, end := bounds(stream.Timeline)
	command := devstack.Command{Path: r.tailPath, Args: []string{
		"-project", devstack.Project, "-instance", path.Base(r.spanner.Instance),
		"-database", path.Base(stream.Database),
		"-stream", stream.Name, "-format", "json", "-start", start, "-end", end,
	}}
	changes := stream.Timeline.Count()
	return r.runPeer(ctx, tailName, command, changes, func(log string) error {
		arrivals, err := tailLines.consume(log)
		if err != nil {
			return err
		}
		return audit(arrivals).complete(changes)
	})
}

func (r *rig) runOwnTail(ctx context.Context, name string, stream *simulator.Stream) (measurement, error) {
	start, end := bounds(stream.Timeline)
	command := devstack.Command{
		Path: r.cliPath,
		Args: []string{"tail", stream.Database, stream.Name, "--start", start, "--end", end, "--json"},
	}
	changes := stream.Timeline.Count()
	return r.runPeer(ctx, name, command, changes, func(log string) error {
		arrivals, err := tidelineLines.consume(log)
		if err != nil {
			return err
		}
		if err := inCommitOrder(arrivals); err != nil {
			return err
		}
		return audit(arrivals).exactly(changes)
	})
}

// runDropper runs a reader that has no output but a count. It is given the
// partitions' tokens, as it decodes nothing.
func (r *rig) runDropper(ctx context.Context, name, role string, stream *simulator.Stream) (measurement, error) {
	start, end := bounds(stream.Timeline)
	args := []string{stream.Database, stream.Name, start, end}
	for _, p := range stream.Timeline.Partitions() {
		args = append(args, p.Token)
	}
	changes, earlier := stream.Timeline.Count(), len(stream.Queries(simulator.AnyPartition))
	return r.runPeer(ctx, name, r.inRole(role, args...), changes, func(log string) error {
		text, err := os.ReadFile(log)
		if err != nil {
			return err
		}
		received, err := strconv.Atoi(strings.TrimSpace(string(text)))
		if err != nil {
			return err
		}
		if role == roleClient {
			return tally{distinct: received}.complete(changes)
		}
		// Bytes cannot be told apart, but the simulator knows what it sent.
		var sent tally
		for _, q := range stream.Queries(simulator.AnyPartition)[earlier:] {
			sent.distinct += q.Records
		}
		if received < changes*r.standard().ValueBytes {
			return fmt.Errorf("%d bytes are too few for %d changes", received, changes)
		}
		return sent.complete(changes)
	})
}
