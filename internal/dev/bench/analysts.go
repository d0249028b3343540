package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"cloud.google.com/go/bigquery/storage/apiv1/storagepb"
	"github.com/parquet-go/parquet-go"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/fakebigquery"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

// This file measures the Parquet sink and BigQuery's replica.

// intoParquet is a variant that leaves the sizes of its files.
func (r *rig) intoParquet(ctx context.Context, stream *simulator.Stream, sizes *[]int64) variant {
	return r.toFile(ctx, stream, func(t *trial) {
		t.settings.Sink = tideline.SinkConfig{Type: "parquet", Path: t.name + "-files"}
		t.check = func() (err error) {
			*sizes, err = consumeParquet(filepath.Join(r.dir, t.settings.Sink.Path), stream.Timeline.Count())
			return err
		}
	})
}

// consumeParquet requires each of the changes once, and removes the files.
func consumeParquet(dir string, changes int) (sizes []int64, err error) {
	defer os.RemoveAll(dir)
	files, err := filepath.Glob(filepath.Join(dir, "*", "date=*", "*.parquet"))
	if err != nil {
		return nil, err
	}
	type row struct {
		ID string `parquet:"_id,optional"`
	}
	var ids []string
	for _, file := range files {
		rows, readErr := parquet.ReadFile[row](file)
		info, statErr := os.Stat(file)
		if err := errors.Join(readErr, statErr); err != nil {
			return nil, err
		}
		sizes = append(sizes, info.Size())
		for _, r := range rows {
			ids = append(ids, r.ID)
		}
	}
	slices.Sort(ids)
	if all, distinct := len(ids), len(slices.Compact(ids)); all != changes || distinct != changes {
		return nil, fmt.Errorf("%d rows with %d IDs, for %d changes", all, distinct, changes)
	}
	return sizes, nil
}

func (r *rig) parquet(ctx context.Context) error {
	workload := r.standard()
	workload.Capture = simulator.NewRow // so that neither reads the source
	stream, err := r.generate(ctx, workload)
	if err != nil {
		return err
	}
	var sizes []int64
	var jsonBytes int64
	var peak float64
	share, err := compare("express, to a file", r.toFile(ctx, stream, func(t *trial) {
		t.check = func() error {
			if file, err := os.Stat(t.output()); err == nil {
				jsonBytes = file.Size()
			}
			return t.checkFile()
		}
	}), "express, to Parquet", func(name string) (measurement, error) {
		m, err := r.intoParquet(ctx, stream, &sizes)(name)
		peak = max(peak, m.PeakMiB)
		return m, err
	})
	if err != nil {
		return err
	}
	var bytes int64
	for _, size := range sizes {
		bytes += size
	}
	r.atLeast("Parquet: rate against `jsonl`", share, 0.6, "x")
	r.atMost("Parquet: bytes against `jsonl`", float64(bytes)/float64(jsonBytes), 0.2, "x")
	r.atMost("Parquet: peak memory", peak, 384, "MiB")

	workload.TableCount = r.scaled(500, 5)
	if stream, err = r.generate(ctx, workload); err != nil {
		return err
	}
	wide, err := r.intoParquet(ctx, stream, &sizes)("express, to Parquet, many tables")
	if err != nil {
		return err
	}
	r.atMost("Parquet, 500 tables: peak memory", wide.PeakMiB, 512, "MiB")
	r.note("Parquet, 500 tables: files for each table", float64(len(sizes))/float64(workload.TableCount), "")
	return nil
}

func (r *rig) longParquet(ctx context.Context) error {
	timeline, err := r.generateLong()
	if err != nil {
		return err
	}
	stream, err := r.serve(ctx, timeline)
	if err != nil {
		return err
	}
	var sizes []int64
	m, err := r.intoParquet(ctx, stream, &sizes)("express, to Parquet, ten times the backlog")
	if err != nil {
		return err
	}
	fmt.Println("  sizes:", sizes)
	slices.Sort(sizes)
	r.atMost("Parquet, ten times the backlog: peak memory", m.PeakMiB, 384, "MiB")
	r.atLeast("Parquet, ten times the backlog: the median file", float64(sizes[len(sizes)/2])/mebibyte, 32, "MiB")
	return nil
}

// upserts has the fake only count rows, so that its own work is the same for both.
func (r *rig) upserts(ctx context.Context) error {
	server, err := fakebigquery.Start()
	if err != nil {
		return err
	}
	r.atClose(server.Stop)
	inMode := func(mode string) variant {
		return func(name string) (measurement, error) {
			config := tideline.SinkConfig{Type: "bigquery", Dataset: "projects/local/datasets/bench", Mode: mode}
			dataset := server.CreateDataset(config.Dataset)
			dataset.SetFaults(fakebigquery.Faults{Divert: func(*storagepb.AppendRowsRequest) {}})
			return r.intoSink(ctx, name, r.standard().Backlog, config, server.Env(), dataset.Count)
		}
	}
	share, err := compare("express, changelog", inMode("changelog"), "express, replica", inMode("replica"))
	if err == nil {
		r.atLeast("BigQuery: rate of the replica against the changelog", share, 0.95, "x")
	}
	return err
}
