package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/sr/srfake"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

// This file measures what makes events usable as they come: whole rows, conditions and Avro.

// sourceDelay is how long the source takes over a read.
const sourceDelay = 5 * time.Millisecond

// A variant is one of two ways to run a pipeline. It returns how long that took.
type variant func(name string) (measurement, error)

// compare returns the second's rate against the first's. It runs first, second, second, first,
// which evens out a host that drifts.
func compare(firstName string, first variant, secondName string, second variant) (float64, error) {
	names, variants := []string{firstName, secondName}, []variant{first, second}
	var seconds [2]float64
	for _, i := range []int{0, 1, 1, 0} {
		m, err := variants[i](names[i])
		if err != nil {
			return 0, err
		}
		seconds[i] += m.Seconds
	}
	return seconds[0] / seconds[1], nil
}

// toFile is a variant that writes all of a stream to a file, with the trial adjusted.
func (r *rig) toFile(ctx context.Context, stream *simulator.Stream, adjust func(*trial)) variant {
	return func(name string) (measurement, error) {
		t, err := r.newTrial(ctx, stream, tideline.SequencingExpress)
		if err != nil {
			return measurement{}, err
		}
		if adjust != nil {
			adjust(t)
		}
		return t.run(ctx, name)
	}
}

func withWholeRows(t *trial) { t.settings.Source.WholeRows = new(true) }

func (r *rig) wholeRows(ctx context.Context) error {
	var reads atomic.Int64
	r.simulator.AnswerReads(func(read *spannerpb.ReadRequest) *spannerpb.PartialResultSet {
		reads.Add(1)
		time.Sleep(sourceDelay)
		return itemsOf(read)
	})
	workload := r.standard()
	workload.Backlog, workload.Keys = r.scaled(100_000, 1000), r.scaled(2000, 20)
	partial, err := r.generate(ctx, workload)
	if err != nil {
		return err
	}
	updates := 0
	filled, err := r.toFile(ctx, partial, func(t *trial) {
		withWholeRows(t)
		t.check = func() error { return countFilled(t, &updates) }
	})("express, filling updates")
	if err != nil {
		return err
	}
	r.atLeast("`wholeRows`: updates filled a second, each from its own commit",
		float64(updates)/filled.Seconds, 5000, "")
	r.atMost("`wholeRows`: peak memory", filled.PeakMiB, expressMemoryMiB, "MiB")

	reads.Store(0)
	workload = r.standard()
	workload.Capture = simulator.NewRowAndOldValues
	whole, err := r.generate(ctx, workload)
	if err != nil {
		return err
	}
	plain := r.toFile(ctx, whole, nil)
	share, err := compare("express, plain", plain, "express, wholeRows", r.toFile(ctx, whole, withWholeRows))
	if err != nil {
		return err
	}
	r.atLeast("`wholeRows` on a stream that has whole rows: rate against none", share, 0.9, "x")
	share, err = compare("express, plain", plain, "express, when", r.toFile(ctx, whole, func(t *trial) {
		// It passes every change, so that it saves no writing, and must be evaluated to its end for that.
		t.settings.Source.When = map[string]string{"items": "op != 'update' || old.n != row.n && !transaction.system"}
	}))
	if err != nil {
		return err
	}
	r.atLeast("`when`: rate against none", share, 0.8, "x")
	r.atMost("Reads of the source in those runs", float64(reads.Load()), 0, "")
	return nil
}

// itemsOf makes up a row for each key.
func itemsOf(read *spannerpb.ReadRequest) *spannerpb.PartialResultSet {
	at := read.GetTransaction().GetSingleUse().GetReadOnly().GetReadTimestamp()
	result := &spannerpb.PartialResultSet{Metadata: &spannerpb.ResultSetMetadata{
		RowType: new(spannerpb.StructType), Transaction: &spannerpb.Transaction{ReadTimestamp: at},
	}}
	isText := func(column string) bool { return column == "a" || column == "b" }
	for _, column := range read.GetColumns() {
		field := &spannerpb.StructType_Field{Name: column, Type: &spannerpb.Type{Code: spannerpb.TypeCode_INT64}}
		if isText(column) {
			field.Type.Code = spannerpb.TypeCode_STRING
		}
		result.Metadata.RowType.Fields = append(result.Metadata.RowType.Fields, field)
	}
	text := structpb.NewStringValue(strings.Repeat("x", 100))
	for _, key := range read.GetKeySet().GetKeys() {
		for _, column := range read.GetColumns() {
			value := key.GetValues()[0]
			if isText(column) {
				value = text
			}
			result.Values = append(result.Values, value)
		}
	}
	return result
}

func countFilled(t *trial, updates *int) error {
	var arrivals []arrival
	err := consumeLines(t.output(), func(line []byte) error {
		a, err := tidelineLines.parse(line)
		arrivals = append(arrivals, a)
		if !bytes.Contains(line, []byte(`"op":"update"`)) {
			return err
		}
		*updates++
		for _, part := range []string{`"a":`, `"b":`, `"tie":`, `"partial":false,"snapshot"`} {
			if !bytes.Contains(line, []byte(part)) {
				return fmt.Errorf("an update lacks %s", part)
			}
		}
		return err
	})
	return errors.Join(err, audit(arrivals).exactly(t.stream.Timeline.Count()))
}

func (r *rig) avro(ctx context.Context) error {
	registry := srfake.New()
	r.atClose(registry.Close)
	intoKafka := func(avro tideline.Avro) variant {
		return func(name string) (measurement, error) {
			const topic = "shop.items"
			cluster, err := kfake.NewCluster(kfake.NumBrokers(3), kfake.SeedTopics(kafkaPartitions, topic))
			if err != nil {
				return measurement{}, err
			}
			defer cluster.Close()
			config := tideline.SinkConfig{
				Type: "kafka", Brokers: cluster.ListenAddrs(), Format: "debezium", Connector: "shop", Avro: avro,
			}
			if avro.Registry == "" { // its fastest form
				config.Omit = []string{"keySchema", "valueSchema"}
			}
			return r.intoSink(ctx, name, r.scaled(300_000, 1000), config, nil, recordsIn(cluster, topic))
		}
	}
	share, err := compare("express, Debezium's JSON", intoKafka(tideline.Avro{}),
		"express, Debezium's Avro", intoKafka(tideline.Avro{Registry: registry.URL()}))
	if err == nil {
		r.atLeast("Kafka: rate of Avro against Debezium's JSON without schemas", share, 1, "x")
	}
	return err
}
