package kafka

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"sync"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/layout"
)

// avro writes either format's records in Confluent's wire form, and registers their schemas.
type avro struct {
	*Sink
	env      sink.Env
	registry *registry
	tables   *layout.Cache[*avroTable]
}

// An avroTable is the form of one table's records.
type avroTable struct {
	key, value connectSchema
	// columns are those of a row in the value, and index finds one by its name.
	columns []connectSchema
	index   map[string]int
	// envelope is nil in Tideline's format.
	envelope *envelope
	// topics has a *subjects for each topic that has had the schemas registered.
	topics sync.Map
}

// subjects are a table's schemas as one topic has them.
type subjects struct {
	keyID, valueID int
	key            []connectSchema
}

func newAvro(env sink.Env, config tideline.SinkConfig, s *Sink) (a *avro, err error) {
	a = &avro{Sink: s, env: env}
	a.tables = layout.NewCache(env.Source, a.describeTable)
	a.registry, err = openRegistry(config.Avro)
	return a, err
}

func checkAvroNames(table schema.Table) error {
	for _, column := range table.Columns {
		if !avroName.MatchString(column.Name) {
			return sink.InTable(table.Name, sink.NeedsOperator(nil, "column %q of table %q has no name in Avro: "+
				"a name is letters, digits and underscores, and starts with no digit; exclude the column",
				column.Name, table.Name))
		}
	}
	return nil
}

func (a *avro) describeTable(ctx context.Context, table schema.Table) (t *avroTable, err error) {
	if err := checkAvroNames(table); err != nil {
		return nil, err
	}
	t = &avroTable{index: make(map[string]int)}
	if a.debezium == nil {
		isKey := func(c tideline.Column) bool { return table.IsKey(c.Name) }
		columns := slices.DeleteFunc(slices.Clone(table.Columns), isKey)
		t.key, t.value = ownKey(table), ownValue(table, columns)
		for i, column := range columns {
			t.columns = append(t.columns, schemaOf(column.Name, column.Type, true))
			t.index[column.Name] = i
		}
		return t, nil
	}
	t.envelope, err = a.debezium.envelope(ctx, table)
	if err != nil {
		return nil, err
	}
	t.key = structOf(table.Name+".Key", t.envelope.key)
	t.value = a.debezium.valueSchema(table.Name, t.envelope)
	t.columns, t.index = structOf("", t.envelope.row).Fields, t.envelope.index
	return t, nil
}

// subjectOf follows Confluent's TopicNameStrategy, or its TopicRecordNameStrategy if tables can share the topic.
func (a *avro) subjectOf(topic, part string, s connectSchema) string {
	if slices.Contains(a.topic.parts, tablePlaceholder) {
		return topic + "-" + part
	}
	return topic + "-" + fullNameOf(s)
}

func (a *avro) subjectsOf(ctx context.Context, t *avroTable, topic string) (*subjects, error) {
	if known, ok := t.topics.Load(topic); ok {
		return known.(*subjects), nil
	}
	s := new(subjects)
	if a.key == nil && len(t.key.Fields) > 0 {
		key, err := a.keySchema(ctx, a.subjectOf(topic, "key", t.key), t.key)
		if err != nil {
			return nil, err
		}
		s.keyID = key.ID
		s.key, _ = keyFieldsIn(key.Schema, t.key.Fields)
	}
	value, err := a.registry.register(ctx, a.subjectOf(topic, "value", t.value), avroText(t.value))
	if err != nil {
		return nil, err
	}
	s.valueID = value.ID
	t.topics.Store(topic, s)
	return s, nil
}

// keySchema prefers one that is registered, and then keeps to it. Its ID is among the
// bytes that choose a row's partition, so even an equal one would move the rows.
func (a *avro) keySchema(ctx context.Context, subject string, own connectSchema) (registered, error) {
	key, err := a.registry.latest(ctx, subject)
	if _, fits := keyFieldsIn(key.Schema, own.Fields); err == nil && !fits {
		key, err = a.registry.register(ctx, subject, avroText(own))
	}
	if err != nil || a.env.Remember == nil {
		return key, err
	}
	// The name has the columns, since a table can be made anew with another key.
	var columns []string
	for _, f := range own.Fields {
		columns = append(columns, f.Field+" "+f.Type)
	}
	slices.Sort(columns)
	text, _ := json.Marshal(key) // a number and a text
	stored, err := a.env.Remember(ctx, fmt.Sprint("avro key of ", a.registry.place, subject, columns), string(text))
	if err != nil {
		return key, sink.Transient(err, "the sink cannot reach the metadata database; delivery resumes by itself")
	}
	err = json.Unmarshal([]byte(stored), &key)
	return key, err
}

func (a *avro) fill(ctx context.Context, b *batch, record *kgo.Record, change *tideline.Change) error {
	t, err := a.tables.For(ctx, change)
	if err != nil {
		return err
	}
	s, err := a.subjectsOf(ctx, t, record.Topic)
	if err != nil {
		return sink.InTable(change.Table, err)
	}
	w := avroWriter{b: b.recordBuffer(change, 0)}
	switch {
	case change.Op == watermarkOp:
	case a.key != nil:
		w.b, w.err = a.key.appendTo(w.b, change.Table, change)
		record.Key = b.keep(w.b)
	case len(s.key) > 0:
		w.start(s.keyID)
		w.key(s.key, change.Key)
		record.Key = b.keep(w.b)
	}
	w.b = b.slab
	w.start(s.valueID)
	b.cells = slices.Grow(b.cells[:0], len(t.columns))[:len(t.columns)]
	if a.debezium != nil {
		w.envelope(t, a.debezium.connector, change, b)
	} else {
		w.change(t, change, b.cells)
	}
	record.Value = b.keep(w.b)
	return sink.InChange(change.ID, w.err)
}

// check signs in to the registry, and registers nothing.
func (a *avro) check(ctx context.Context, tables []schema.Table) error {
	for _, table := range tables {
		if err := checkAvroNames(table); err != nil {
			return err
		}
	}
	_, err := a.registry.client.Subjects(ctx)
	return classifyRegistry(err, "*")
}
