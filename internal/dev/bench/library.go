package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/stream"
)

// This file measures package stream.

const officialName = "official client, dropping rows"

// countChanges prints how many changes it has read, in commit order.
func countChanges(ctx context.Context, r reading) error {
	start, startErr := time.Parse(time.RFC3339Nano, r.start)
	end, endErr := time.Parse(time.RFC3339Nano, r.end)
	if err := errors.Join(startErr, endErr); err != nil {
		return err
	}
	changes, last := 0, stream.At(start)
	config := stream.Config{Database: r.database, Stream: r.stream, From: last, End: end}
	for txn, err := range stream.Read(ctx, config) {
		if err != nil {
			return err
		}
		if txn.Position <= last {
			return errors.New("the position has not moved on")
		}
		changes, last = changes+len(txn.Changes), txn.Position
	}
	fmt.Println(changes)
	return nil
}

func (r *rig) library(ctx context.Context) error {
	const name = "package stream"
	official, err := r.standardDropper(ctx, officialName, roleClient)
	if err != nil {
		return err
	}
	own, err := r.readStandard(ctx, name, func(s *simulator.Stream) (measurement, error) {
		start, end := bounds(s.Timeline)
		command, changes := r.inRole(roleLibrary, s.Database, s.Name, start, end), s.Timeline.Count()
		return r.median(name, func(name string) (measurement, error) {
			return r.runPeer(ctx, name, command, changes, func(log string) error {
				text, err := os.ReadFile(log)
				if count := strings.TrimSpace(string(text)); err == nil && count != strconv.Itoa(changes) {
					return fmt.Errorf("%s changes were read, of %d", count, changes)
				}
				return err
			})
		})
	})
	if err != nil {
		return err
	}
	r.atLeast("Package `stream`: rate against the official client", own.Rate/official.Rate, 2, "x")
	r.atMost("Package `stream`: peak memory", own.PeakMiB, 128, "MiB")
	return nil
}
