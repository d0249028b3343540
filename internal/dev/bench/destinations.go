package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/url"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	storage "cloud.google.com/go/bigquery/storage/apiv1"
	"cloud.google.com/go/bigquery/storage/apiv1/storagepb"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/sdk/client"
	"golang.org/x/sync/errgroup"
	"google.golang.org/api/option"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/fakebigquery"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

// In each of these scenarios a pipeline goes first. Then the destination's own
// client writes the very same records again, from memory.

const (
	// bareStarts is as many calls at once as the Temporal sink makes.
	bareStarts = 64
	// bareAppends is how many connections append to BigQuery.
	bareAppends = 4

	kafkaPartitions = 12
)

func (r *rig) inserts(ctx context.Context, changes int) (*simulator.Stream, error) {
	workload := r.standard()
	workload.Backlog = changes
	workload.Keys = 0
	workload.Capture = simulator.NewRow
	return r.generate(ctx, workload)
}

// againstFile compares a pipeline with one that writes the same stream to a file.
func (r *rig) againstFile(ctx context.Context, label string, pipeline measurement) error {
	stream, err := r.inserts(ctx, pipeline.Changes)
	if err != nil {
		return err
	}
	file, err := r.runTideline(ctx, "express, to a file", stream, tideline.SequencingExpress)
	if err == nil {
		r.atLeast(label, pipeline.Rate/file.Rate, 0.6, "x")
	}
	return err
}

// intoSink runs a backlog of inserts, and checks that arrived counts them all.
func (r *rig) intoSink(
	ctx context.Context, name string, changes int, config tideline.SinkConfig, env []string, arrived func() int,
) (measurement, error) {
	stream, err := r.inserts(ctx, changes)
	if err != nil {
		return measurement{}, err
	}
	t, err := r.newTrial(ctx, stream, tideline.SequencingExpress)
	if err != nil {
		return measurement{}, err
	}
	t.settings.Sink, t.command.Env = config, append(t.command.Env, env...)
	t.check = func() error {
		if n := arrived(); n != changes {
			return fmt.Errorf("%d changes arrived, of %d", n, changes)
		}
		return nil
	}
	return t.run(ctx, name)
}

// shareOfBare times the bare client, and returns the pipeline's share of its rate.
func (r *rig) shareOfBare(pipeline measurement, bare func() error) (float64, error) {
	runtime.GC()
	began := time.Now()
	if err := bare(); err != nil {
		return 0, fmt.Errorf("the bare client: %w", err)
	}
	m := timed(strings.Replace(pipeline.Name, "express", "bare client", 1), pipeline.Changes, time.Since(began))
	r.record(m)
	return pipeline.Rate / m.Rate, nil
}

func (r *rig) againstBare(destination string, pipeline measurement, bare func() error) error {
	share, err := r.shareOfBare(pipeline, bare)
	if err == nil {
		r.note(destination+": against its bare client", share, "x")
		r.atMost(destination+": peak memory", pipeline.PeakMiB, expressMemoryMiB, "MiB")
	}
	return err
}

func recordsIn(cluster *kfake.Cluster, topic string) func() int {
	return func() (n int) {
		for _, partition := range cluster.PartitionInfos(topic) {
			n += int(partition.HighWatermark)
		}
		return n
	}
}

func (r *rig) kafka(ctx context.Context) error {
	cluster, err := kfake.NewCluster(kfake.NumBrokers(3), kfake.SeedTopics(kafkaPartitions, "changes", "bare"))
	if err != nil {
		return err
	}
	r.atClose(cluster.Close)
	config := tideline.SinkConfig{Type: "kafka", Brokers: cluster.ListenAddrs(), Topic: "changes"}
	pipeline, err := r.intoSink(ctx, "express", r.scaled(300_000, 1000), config, nil, recordsIn(cluster, config.Topic))
	if err != nil {
		return err
	}
	if err := r.againstFile(ctx, "Kafka: against `jsonl`", pipeline); err != nil {
		return err
	}
	bare, err := kgo.NewClient(kgo.SeedBrokers(config.Brokers...), kgo.ConsumeTopics(config.Topic))
	if err != nil {
		return err
	}
	defer bare.Close()
	var records []*kgo.Record
	for len(records) < pipeline.Changes {
		fetches := bare.PollFetches(ctx)
		if err := fetches.Err(); err != nil {
			return err
		}
		for record := range fetches.RecordsAll() {
			records = append(records,
				&kgo.Record{Topic: "bare", Key: record.Key, Value: record.Value, Headers: record.Headers})
		}
	}
	return r.againstBare("Kafka", pipeline, func() error { return bare.ProduceSync(ctx, records...).FirstErr() })
}

// bigQuery runs twice. Where the fake only counts rows, the bare client does no
// more than copy bytes. The target is for a server that decodes and checks each
// row, as BigQuery must.
func (r *rig) bigQuery(ctx context.Context) error {
	server, err := fakebigquery.Start()
	if err != nil {
		return err
	}
	r.atClose(server.Stop)
	config := tideline.SinkConfig{Type: "bigquery", Dataset: "projects/local/datasets/bench"}
	dataset, changes := server.CreateDataset(config.Dataset), r.scaled(300_000, 1000)
	var mu sync.Mutex
	var requests []*storagepb.AppendRowsRequest
	dataset.SetFaults(fakebigquery.Faults{Divert: func(request *storagepb.AppendRowsRequest) {
		mu.Lock()
		defer mu.Unlock()
		requests = append(requests, request)
	}})
	pipeline, err := r.intoSink(ctx, "express, rows only counted", changes, config, server.Env(), dataset.Count)
	if err != nil {
		return err
	}
	if err := r.againstFile(ctx, "BigQuery: against `jsonl`, if the fake only counts rows", pipeline); err != nil {
		return err
	}
	bare, err := storage.NewBigQueryWriteClient(ctx,
		option.WithEndpoint("passthrough:///"+server.GRPCAddr), option.WithoutAuthentication(),
		option.WithGRPCDialOption(grpc.WithTransportCredentials(insecure.NewCredentials())))
	if err != nil {
		return err
	}
	defer bare.Close()
	mu.Lock()
	shares := slices.Collect(slices.Chunk(slices.Clone(requests), len(requests)/bareAppends+1))
	mu.Unlock()
	replay := func() error {
		group, ctx := errgroup.WithContext(ctx)
		for _, share := range shares {
			group.Go(func() error { return appendAll(ctx, bare, share) })
		}
		return group.Wait()
	}
	share, err := r.shareOfBare(pipeline, replay)
	if err != nil {
		return err
	}
	r.note("BigQuery: against its bare client, if the fake only counts rows", share, "x")

	dataset.SetFaults(fakebigquery.Faults{Forget: true})
	before := dataset.Count()
	pipeline, err = r.intoSink(ctx, "express", changes, config, server.Env(), func() int {
		return dataset.Count() - before
	})
	if err != nil {
		return err
	}
	return r.againstBare("BigQuery", pipeline, replay)
}

// appendAll sends all its requests before it reads an answer.
func appendAll(ctx context.Context, c *storage.BigQueryWriteClient, requests []*storagepb.AppendRowsRequest) error {
	stream, err := c.AppendRows(metadata.AppendToOutgoingContext(ctx,
		"x-goog-request-params", "write_stream="+url.QueryEscape(requests[0].GetWriteStream())))
	for i := 0; err == nil && i < len(requests); i++ {
		err = stream.Send(requests[i])
	}
	for i := 0; err == nil && i < len(requests); i++ {
		var answer *storagepb.AppendRowsResponse
		answer, err = stream.Recv()
		if err == nil {
			err = status.ErrorProto(answer.GetError())
		}
	}
	return err
}

func (r *rig) temporalSink(ctx context.Context) error {
	config := tideline.SinkConfig{Type: "temporal", Workflow: "Changed", TaskQueue: "unserved"}
	changes := r.scaled(3000, 100)
	pipeline, err := r.intoSink(ctx, "express", changes, config, nil, func() (n int) {
		_ = until(ctx, "Temporal lists all the workflows", func() bool { // a short count is reported
			count, _ := r.client.CountWorkflow(ctx,
				&workflowservice.CountWorkflowExecutionsRequest{Query: "TaskQueue = '" + config.TaskQueue + "'"})
			n = int(count.GetCount())
			return n >= changes
		})
		return n
	})
	if err != nil {
		return err
	}
	return r.againstBare("Temporal", pipeline, func() error {
		var group errgroup.Group
		group.SetLimit(bareStarts)
		for i := range changes {
			id := fmt.Sprintf("%032x", i)
			payload := json.RawMessage(
				fmt.Sprintf(
					`{"id":%q,"table":"items","op":"insert","key":{"id":"%d"},`+
						`"snapshot":false,"commitTime":"2026-12-01T00:00:00.000000000Z"}`, id, i))
			group.Go(func() error {
				_, err := r.client.ExecuteWorkflow(ctx,
					client.StartWorkflowOptions{ID: "bare/change/" + id, TaskQueue: "bare"}, config.Workflow, payload)
				return err
			})
		}
		return group.Wait()
	})
}
