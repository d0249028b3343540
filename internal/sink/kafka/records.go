package kafka

import (
	"context"
	"slices"
	"time"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

const (
	// slabBytes is how much memory the records of a write take at a time.
	slabBytes = 64 << 10
	// framingBytes is more than Kafka adds to a batch of one record: 65 for the
	// batch, and the record's lengths and offsets.
	framingBytes = 128
)

// A batch is the records of one write.
type batch struct {
	records []kgo.Record
	// changes has the change of each record.
	changes []*tideline.Change

	now time.Time
	// watermark is the last one that was sent, or zero.
	watermark time.Time
	topics    map[string]string // by table, if nothing else chooses the topic
	slab      []byte
	headers   []kgo.RecordHeader
	cells     []jsontext.Value
}

// encode turns changes into records. It names all the changes and tables that it refuses.
func (s *Sink) encode(ctx context.Context, changes []tideline.Change) (*batch, error) {
	b := &batch{
		records: make([]kgo.Record, 0, len(changes)), changes: make([]*tideline.Change, 0, len(changes)),
		now: time.Now(), topics: make(map[string]string), headers: make([]kgo.RecordHeader, 0, 3*len(changes)),
	}
	if s.debezium != nil {
		b.watermark = s.debezium.lastWatermark()
	}
	var refusals sink.Refusals
	for i := range changes {
		if err := refusals.Add(s.add(ctx, b, &changes[i])); err != nil {
			return nil, err
		}
	}
	return b, refusals.Err()
}

func (s *Sink) add(ctx context.Context, b *batch, change *tideline.Change) (err error) {
	record := kgo.Record{Topic: b.topics[change.Table]}
	if record.Topic == "" {
		record.Topic, err = s.topic.topic(change)
		if err != nil {
			return err
		}
		if len(s.topic.columns) == 0 {
			b.topics[change.Table] = record.Topic
		}
	}
	if err := s.fill(ctx, b, &record, change); err != nil {
		return err
	}
	first := len(b.headers)
	b.headers = append(b.headers, b.header("id", change.ID),
		b.header("table", change.Table), b.header("op", string(change.Op)))
	if !change.FilledAt.IsZero() {
		b.headers = append(b.headers, b.header("filledAt", sink.TimeText(change.FilledAt)))
	}
	record.Headers = slices.Clip(b.headers[first:])
	b.records, b.changes = append(b.records, record), append(b.changes, change)
	if change.Op == tideline.Delete && s.debezium != nil && record.Key != nil && !s.debezium.omits(omitTombstones) {
		record.Value = nil
		b.records, b.changes = append(b.records, record), append(b.changes, change)
	}
	return nil
}

// fill gives a record its key and value.
func (s *Sink) fill(ctx context.Context, b *batch, record *kgo.Record, change *tideline.Change) (err error) {
	switch {
	case s.avro != nil:
		return s.avro.fill(ctx, b, record, change)
	case s.debezium != nil:
		return s.debezium.fill(ctx, b, record, change)
	case change.Op == watermarkOp:
		record.Key = []byte(watermarkHeader) // a compacted topic needs one
		record.Value = []byte(`{"watermark":"` + sink.TimeText(change.CommitTime) + `"}`)
		return nil
	}
	key := b.recordBuffer(change, 0)
	if s.key != nil {
		key, err = s.key.appendTo(key, change.Table, change)
	} else {
		// The table is in it because tables can share a topic, which can be compacted.
		key, _ = jsontext.AppendQuote(append(key, `{"table":`...), change.Table)
		key = append(append(append(key, `,"key":`...), change.Key.String()...), '}')
	}
	record.Key = b.keep(key)
	record.Value = b.keep(change.AppendJSON(b.slab))
	return err
}

func (d *debezium) fill(ctx context.Context, b *batch, record *kgo.Record, change *tideline.Change) error {
	e, err := d.envelopes.For(ctx, change)
	if err != nil {
		return err
	}
	key := e.appendKey(b.recordBuffer(change, len(e.keyStart)+len(e.valueStart)), change.Key)
	if len(key) > 0 && change.Op != watermarkOp {
		record.Key = b.keep(key)
	}
	b.cells = slices.Grow(b.cells[:0], len(e.row))[:len(e.row)]
	record.Value = b.keep(e.appendValue(b.slab, change, b))
	return nil
}

// recordBuffer returns an empty slice that probably holds all of a change's record.
func (b *batch) recordBuffer(change *tideline.Change, extra int) []byte {
	const envelopeBytes, columnBytes = 1024, 64
	size := envelopeBytes + extra + len(change.New) + len(change.Old) +
		columnBytes*len(change.Columns)
	if cap(b.slab) < size {
		b.slab = make([]byte, 0, max(size, min(slabBytes, size*cap(b.changes))))
	}
	return b.slab
}

// keep takes bytes that were appended to the slab out of it.
func (b *batch) keep(appended []byte) []byte {
	b.slab = appended[len(appended):]
	return slices.Clip(appended)
}

func (b *batch) header(name, value string) kgo.RecordHeader {
	return kgo.RecordHeader{Key: name, Value: b.keep(append(b.slab, value...))}
}

func sizeOf(record *kgo.Record) int {
	size := framingBytes + len(record.Key) + len(record.Value)
	for _, header := range record.Headers {
		size += len(header.Key) + len(header.Value)
	}
	return size
}
