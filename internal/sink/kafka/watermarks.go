package kafka

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/layout"
)

// watermarkHeader is the first header of a watermark's record, and of no other.
const watermarkHeader = "watermark"

// watermarkOp stands for a watermark among changes.
const watermarkOp tideline.Op = "watermark"

func isWatermark(record *kgo.Record) bool {
	return len(record.Headers) > 0 && record.Headers[0].Key == watermarkHeader
}

// WriteWatermark implements [tideline.WatermarkSink], with a record in every partition of every table's topic.
func (s *Sink) WriteWatermark(ctx context.Context, through time.Time) error {
	marks, err := s.marksByTopic(ctx, through)
	if err != nil || len(marks) == 0 {
		return err
	}
	states, err := s.describe(ctx, slices.Collect(maps.Keys(marks)))
	if err != nil {
		return err
	}
	b := &batch{now: time.Now()}
	limits := make(map[string]int32)
	for topic, mark := range marks {
		state := states[topic]
		if state.refusal != nil {
			return s.classifyTopic(state.refusal, topic, mark)
		}
		header := b.header(watermarkHeader, sink.TimeText(through))
		record := kgo.Record{Topic: topic, Headers: []kgo.RecordHeader{header}}
		if err := s.fill(ctx, b, &record, mark); err != nil {
			return err
		}
		for partition := range state.partitions {
			record.Partition = partition
			b.records, b.changes = append(b.records, record), append(b.changes, mark)
		}
		limits[topic] = state.limit
	}
	return s.withProducer(ctx, limits, func(p *producer) error { return s.produce(ctx, p, b) })
}

// marksByTopic returns a change that stands for the watermark, of one of each topic's tables.
func (s *Sink) marksByTopic(ctx context.Context, through time.Time) (map[string]*tideline.Change, error) {
	tables, err := s.source.Tables(ctx)
	if err != nil {
		return nil, layout.Unreadable(err)
	}
	marks := make(map[string]*tideline.Change)
	for _, table := range tables {
		mark := &tideline.Change{Table: table.Name, Op: watermarkOp, CommitTime: through, Columns: table.Columns}
		for _, column := range table.KeyColumns() {
			mark.Key = append(mark.Key, tideline.KeyPart{Column: column})
		}
		topic, err := s.topic.topic(mark)
		if err != nil {
			return nil, err
		}
		marks[topic] = mark
	}
	return marks, nil
}
