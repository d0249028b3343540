package kafka

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/jsonscan"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/layout"
	"github.com/tideline-cdc/tideline/internal/version"
)

// debezium writes the keys and values of Debezium's Spanner connector.
type debezium struct {
	env       sink.Env
	config    tideline.SinkConfig
	connector string
	envelopes *layout.Cache[*envelope]
}

func newDebezium(env sink.Env, config tideline.SinkConfig) *debezium {
	d := &debezium{env: env, config: config, connector: cmp.Or(config.Connector, env.Pipeline)}
	d.envelopes = layout.NewCache(env.Source, d.envelope)
	return d
}

func (d *debezium) omits(part string) bool { return slices.Contains(d.config.Omit, part) }

func (d *debezium) lastWatermark() time.Time {
	if d.config.Watermarks == 0 || d.env.Watermark == nil {
		return time.Time{}
	}
	return d.env.Watermark()
}

// lowWatermark returns the millisecond before which all has been sent, if that is known.
func (b *batch) lowWatermark(c *tideline.Change) (millis int64, known bool) {
	through := b.watermark
	if c.Op == watermarkOp {
		through = c.CommitTime
	}
	return through.Add(time.Nanosecond).UnixMilli(), !through.IsZero()
}

func opOf(c *tideline.Change) string {
	switch {
	case c.Op == watermarkOp:
		return "m"
	case c.Op == tideline.Delete:
		return "d"
	case c.Snapshot:
		return "r"
	case c.Op == tideline.Update:
		return "u"
	default:
		return "c"
	}
}

func hasBefore(c *tideline.Change) bool { return c.Op == tideline.Update || c.Op == tideline.Delete }
func hasAfter(c *tideline.Change) bool  { return c.Op == tideline.Update || c.Op == tideline.Insert }

// isOfTransaction is false for a row of a snapshot, and for a watermark.
func isOfTransaction(c *tideline.Change) bool { return !c.Snapshot && c.Op != watermarkOp }

// An envelope is the form of one table's records.
type envelope struct {
	key, row []field
	index    map[string]int // of row, by column
	// keyStart and valueStart are the schemas, or empty if those are omitted.
	keyStart, valueStart []byte
	// These are the stretches of "source" that all the table's changes share.
	sourceStart, database, place []byte
	// ids are the project, the instance and the database.
	ids             []string
	stream, version string
	// capture is the stream's present type, for a change that was stored without its own.
	capture string
}

type field struct {
	connectSchema
	label []byte // "Name":
}

func (d *debezium) envelope(ctx context.Context, table schema.Table) (*envelope, error) {
	origin, err := d.env.Source.Origin(ctx)
	if err != nil {
		return nil, layout.Unreadable(err)
	}
	order, err := d.keyOrder(ctx, table, origin)
	if err != nil {
		return nil, err
	}
	e := &envelope{index: make(map[string]int), key: make([]field, len(order))}
	for i, column := range table.Columns {
		optional := !table.IsKey(column.Name) || !slices.Contains(origin.NotNull[table.Name], column.Name)
		f := field{schemaOf(column.Name, column.Type, optional), append(appendJacksonString(nil, column.Name), ':')}
		e.row, e.index[column.Name] = append(e.row, f), i
		if at := slices.Index(order, column.Name); at >= 0 {
			e.key[at] = f
		}
	}
	if !d.omits(omitKeySchema) {
		e.keyStart = startWith(structOf(table.Name+".Key", e.key))
	}
	if !d.omits(omitValueSchema) {
		e.valueStart = startWith(d.valueSchema(table.Name, e))
	}
	ids := append(strings.Split(origin.Database, "/"), make([]string, 6)...) // projects/P/instances/I/databases/D
	e.version = version.String()
	e.sourceStart = members(`,"source":{`, "version", e.version, "connector", "spanner", "name", d.connector)
	e.database = members(",", "db", ids[5])
	e.place = members(",", "project_id", ids[1], "instance_id", ids[3],
		"database_id", ids[5], "change_stream_name", origin.Stream, "table", table.Name)
	e.capture = origin.Capture
	e.ids, e.stream = []string{ids[1], ids[3], ids[5]}, origin.Stream
	return e, nil
}

func (d *debezium) valueSchema(table string, e *envelope) connectSchema {
	return envelopeSchema(illegalInOne.ReplaceAllString(d.connector+"."+table, "_"), structOf(table+".Value", e.row))
}

// keyOrder returns the fields of a table's keys. Debezium's order depends on
// the number of columns, so that adding one can move every row to another
// partition. Here the first order stays.
func (d *debezium) keyOrder(ctx context.Context, table schema.Table, origin schema.Origin) ([]string, error) {
	var columns []string
	for _, column := range table.KeyColumns() {
		columns = append(columns, column.Name)
	}
	for name, given := range d.config.KeyOrder {
		if !strings.EqualFold(name, table.Name) {
			continue
		}
		if order, ok := reorderColumns(columns, given); ok {
			return order, nil
		}
		return nil, sink.InTable(table.Name, sink.NeedsOperator(nil, "sink.keyOrder: table %q "+
			"must list each of its key columns once: %s", table.Name, strings.Join(columns, ", ")))
	}
	order := hashMapOrder(columns, max(len(origin.Watched[table.Name]), len(table.Columns)))
	if len(order) < 2 || d.env.Remember == nil {
		return order, nil
	}
	// The name has the columns, since a table can be made anew with another key.
	stored, err := d.env.Remember(ctx,
		"kafka key order of "+table.Name+"("+strings.Join(columns, ",")+")", strings.Join(order, ","))
	if err != nil {
		return nil, sink.Transient(err, "the sink cannot reach the metadata database; delivery resumes by itself")
	}
	return strings.Split(stored, ","), nil
}

// reorderColumns returns columns in the given order, if that names each of them once.
func reorderColumns(columns, given []string) (order []string, ok bool) {
	for _, name := range given {
		i := slices.IndexFunc(columns, func(column string) bool { return strings.EqualFold(column, name) })
		if i < 0 || slices.Contains(order, columns[i]) {
			return nil, false
		}
		order = append(order, columns[i])
	}
	return order, len(order) == len(columns)
}

// members takes pairs of a name and a text.
func members(start string, pairs ...string) []byte {
	b := []byte(start)
	for i := 0; i < len(pairs); i += 2 {
		if i > 0 {
			b = append(b, ',')
		}
		b = appendJacksonString(append(appendJacksonString(b, pairs[i]), ':'), pairs[i+1])
	}
	return b
}

func structOf(name string, fields []field) connectSchema {
	s := connectSchema{Type: "struct", Name: name}
	for _, f := range fields {
		s.Fields = append(s.Fields, f.connectSchema)
	}
	return s
}

func startWith(s connectSchema) []byte {
	text, _ := json.Marshal(s) // it has only strings, numbers and booleans
	return slices.Concat([]byte(`{"schema":`), text, []byte(`,"payload":`))
}

// fieldsOf takes fields as "name type", with ? behind an optional one's type.
func fieldsOf(list ...string) (fields []connectSchema) {
	for _, entry := range list {
		name, t, _ := strings.Cut(entry, " ")
		t, optional := strings.CutSuffix(t, "?")
		fields = append(fields, connectSchema{Type: t, Optional: optional, Field: name})
	}
	return fields
}

func envelopeSchema(topic string, row connectSchema) connectSchema {
	row.Optional = true
	before, after := row, row
	before.Field, after.Field = "before", "after"
	snapshot := connectSchema{
		Type: "string", Optional: true, Name: "io.debezium.data.Enum", Version: 1, Default: "false", Field: "snapshot",
		Parameters: map[string]string{
			"allowed": "true,first,first_in_data_collection,last_in_data_collection,last,false,incremental",
		},
	}
	source := connectSchema{Type: "struct",
		Name:    "com.google.spanner.connector.Source",
		Version: 1,
		Field:   "source",
		Fields: slices.Concat(
			fieldsOf("version string", "connector string", "name string", "ts_ms int64"), []connectSchema{snapshot},
			fieldsOf("db string", "sequence string?", "ts_us int64?", "ts_ns int64?",
				"project_id string", "instance_id string", "database_id string",
				"change_stream_name string", "table string",
				"server_transaction_id string?", "low_watermark int64?",
				"read_at_timestamp int64?", "number_records_in_transaction int64?",
				"transaction_tag string?", "system_transaction boolean?",
				"value_capture_type string?", "partition_token string?", "mod_number int32?",
				"is_last_record_in_transaction_in_partition boolean?", "number_of_partitions_in_transaction int64?"),
		)}
	transaction := connectSchema{
		Type: "struct", Optional: true, Name: "event.block", Version: 1, Field: "transaction",
		Fields: fieldsOf("id string", "total_order int64", "data_collection_order int64"),
	}
	return connectSchema{Type: "struct", Name: topic + ".Envelope", Version: 2, Fields: slices.Concat(
		[]connectSchema{before, after, source},
		fieldsOf("op string", "ts_ms int64?", "ts_us int64?", "ts_ns int64?"), []connectSchema{transaction},
	)}
}

// appendKey appends nothing for a table without key columns.
func (e *envelope) appendKey(b []byte, key tideline.Key) []byte {
	if len(e.key) == 0 {
		return b
	}
	b = append(b, e.keyStart...)
	for i := range e.key {
		f := &e.key[i]
		b = append(append(b, separator(i)), f.label...)
		var value jsontext.Value
		if j := slices.IndexFunc(key, func(part tideline.KeyPart) bool { return part.Name == f.Field }); j >= 0 {
			value = jsontext.Value(key[j].Value)
		}
		b = f.appendValue(b, value, true)
	}
	return closeSchema(append(b, '}'), e.keyStart)
}

// appendValue appends a change's envelope.
func (e *envelope) appendValue(b []byte, c *tideline.Change, in *batch) []byte {
	b = append(append(b, e.valueStart...), `{"before":`...)
	b = e.appendRow(b, hasBefore(c), c.Key, c.Old, in.cells)
	b = e.appendRow(append(b, `,"after":`...), hasAfter(c), c.Key, c.New, in.cells)
	b = e.appendSource(b, c, in)
	b = append(append(append(b, `,"op":"`...), opOf(c)...), '"')
	b = appendFineTimes(strconv.AppendInt(append(b, `,"ts_ms":`...), in.now.UnixMilli(), 10), in.now)
	return closeSchema(append(b, `,"transaction":null}`...), e.valueStart)
}

// appendRow writes null for a column that was not reported, as Debezium does.
func (e *envelope) appendRow(
	b []byte, exists bool, key tideline.Key, values tideline.Values, cells []jsontext.Value,
) []byte {
	if !exists {
		return append(b, "null"...)
	}
	place(cells, e.index, key, values)
	for i := range e.row {
		b = e.row[i].appendValue(append(append(b, separator(i)), e.row[i].label...), cells[i], false)
	}
	return append(b, '}')
}

// place puts each value at its column's index, and nil where there is none.
func place(cells []jsontext.Value, index map[string]int, key tideline.Key, values tideline.Values) {
	clear(cells)
	for _, part := range key {
		cells[index[part.Name]] = jsontext.Value(part.Value)
	}
	for name, value := range jsonscan.Members(values) {
		if i, ok := index[string(name)]; ok {
			cells[i] = value
		}
	}
}

func appendLowWatermark(b []byte, c *tideline.Change, in *batch) []byte {
	b = append(b, `,"low_watermark":`...)
	if millis, known := in.lowWatermark(c); known {
		return strconv.AppendInt(b, millis, 10)
	}
	return append(b, "null"...)
}

func (e *envelope) appendSource(b []byte, c *tideline.Change, in *batch) []byte {
	b = strconv.AppendInt(append(append(b, e.sourceStart...), `,"ts_ms":`...), c.CommitTime.UnixMilli(), 10)
	b = append(strconv.AppendBool(append(b, `,"snapshot":"`...), c.Snapshot), '"')
	b = append(append(b, e.database...), `,"sequence":`...)
	t := &c.Transaction
	if !isOfTransaction(c) {
		b = append(appendFineTimes(append(b, "null"...), c.CommitTime), e.place...)
		b = appendLowWatermark(append(b, `,"server_transaction_id":null`...), c, in)
		return append(b,
			`,"read_at_timestamp":null,"number_records_in_transaction":null,`+
				`"transaction_tag":null,"system_transaction":null,`+
				`"value_capture_type":null,"partition_token":null,"mod_number":null,`+
				`"is_last_record_in_transaction_in_partition":null,"number_of_partitions_in_transaction":null}`...)
	}
	b = appendJacksonString(b, cmp.Or(strings.TrimLeft(t.Sequence, "0"), "0"))
	b = append(appendFineTimes(b, c.CommitTime), e.place...)
	b = appendJacksonString(append(b, `,"server_transaction_id":`...), t.ID)
	b = strconv.AppendInt(append(appendLowWatermark(b, c, in),
		`,"read_at_timestamp":null,"number_records_in_transaction":`...), int64(t.Records), 10)
	b = appendJacksonString(append(b, `,"transaction_tag":`...), t.Tag)
	b = strconv.AppendBool(append(b, `,"system_transaction":`...), t.System)
	b = appendJacksonString(append(b, `,"value_capture_type":`...), cmp.Or(c.Capture, e.capture))
	b = strconv.AppendBool(
		append(b, `,"partition_token":null,"mod_number":null,"is_last_record_in_transaction_in_partition":`...),
		t.LastInPartition)
	b = strconv.AppendInt(append(b, `,"number_of_partitions_in_transaction":`...), int64(t.Partitions), 10)
	return append(b, '}')
}

func appendFineTimes(b []byte, t time.Time) []byte {
	b = strconv.AppendInt(append(b, `,"ts_us":`...), t.UnixMicro(), 10)
	return strconv.AppendInt(append(b, `,"ts_ns":`...), t.UnixNano(), 10)
}

// separator returns what comes before an object's member.
func separator(member int) byte {
	if member == 0 {
		return '{'
	}
	return ','
}

func closeSchema(b, start []byte) []byte {
	if len(start) > 0 {
		return append(b, '}')
	}
	return b
}
