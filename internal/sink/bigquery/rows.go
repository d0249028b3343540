package bigquery

import (
	"bytes"
	"encoding/base64"
	"errors"
	"fmt"
	"math"
	"strconv"
	"time"

	"cloud.google.com/go/bigquery/storage/apiv1/storagepb"
	"github.com/go-json-experiment/json/jsontext"
	rest "google.golang.org/api/bigquery/v2"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// A target is the form in which one table's rows are sent, to its changelog or its replica.
type target struct {
	name, stream string
	schema       *storagepb.ProtoSchema
	cells        map[string]cell
	// metadata has the field number of each of [metadataFields], or zero if
	// the table lacks it.
	metadata []protowire.Number
	// nanos is that of [nanosColumn].
	nanos protowire.Number
	// changeType and sequence are zero unless it is a replica.
	changeType, sequence protowire.Number
	// maxRowBytes is what a request has room for besides the schema.
	maxRowBytes int
}

// A cell is how one column is written in a row's protocol buffer.
type cell struct {
	number protowire.Number
	source tideline.Type
	// kind is the BigQuery type, of the elements if the cell is repeated.
	kind     string
	repeated bool
	// exact, if not nil, returns a value's text as it is sent, or [errInexact].
	exact func(text []byte) ([]byte, error)
}

func cellOf(number protowire.Number, column tideline.Column, field *rest.TableFieldSchema) cell {
	c := cell{number: number, source: column.Type, kind: typeOf(field), repeated: field.Mode == repeated}
	switch element := elementOf(column.Type); {
	case element == tideline.TypePGNumeric && c.kind == typeNumeric:
		c.exact = decimalOf(field).fit
	case element == tideline.TypePGJSONB && c.kind == typeJSON:
		c.exact = func(text []byte) ([]byte, error) { return text, checkNumbers(text) }
	}
	return c
}

// wireTypes follows BigQuery's table of supported types. The others are strings.
var wireTypes = map[string]descriptorpb.FieldDescriptorProto_Type{
	typeBool: descriptorpb.FieldDescriptorProto_TYPE_BOOL, typeFloat: descriptorpb.FieldDescriptorProto_TYPE_DOUBLE,
	typeInt: descriptorpb.FieldDescriptorProto_TYPE_INT64, typeTimestamp: descriptorpb.FieldDescriptorProto_TYPE_INT64,
	typeDate: descriptorpb.FieldDescriptorProto_TYPE_INT32, typeBytes: descriptorpb.FieldDescriptorProto_TYPE_BYTES,
}

// newTarget needs fields to have all the table's columns.
func newTarget(dataset, name string, table schema.Table, fields []*rest.TableFieldSchema, isReplica bool) *target {
	message := &descriptorpb.DescriptorProto{Name: new("Change")}
	numbers := make(map[*rest.TableFieldSchema]protowire.Number)
	declare := func(field *rest.TableFieldSchema) protowire.Number {
		if field == nil || numbers[field] != 0 { // a dropped column can come back in another letter case
			return numbers[field]
		}
		wire, ok := wireTypes[typeOf(field)]
		if !ok {
			wire = descriptorpb.FieldDescriptorProto_TYPE_STRING
		}
		label := descriptorpb.FieldDescriptorProto_LABEL_OPTIONAL
		if field.Mode == repeated {
			label = descriptorpb.FieldDescriptorProto_LABEL_REPEATED
		}
		number := int32(len(message.Field) + 1)
		message.Field = append(message.Field,
			&descriptorpb.FieldDescriptorProto{Name: &field.Name, Number: &number, Type: &wire, Label: &label})
		numbers[field] = protowire.Number(number)
		return numbers[field]
	}
	c := &target{
		name: name, stream: dataset + "/tables/" + name + "/streams/_default",
		schema: &storagepb.ProtoSchema{ProtoDescriptor: message}, cells: make(map[string]cell),
	}
	for _, column := range table.Columns {
		field := find(fields, column.Name)
		c.cells[column.Name] = cellOf(declare(field), column, field)
	}
	for _, wanted := range metadataFields {
		c.metadata = append(c.metadata, declare(find(fields, wanted.Name)))
	}
	c.nanos = declare(find(fields, nanosColumn))
	if isReplica {
		c.changeType, c.sequence = declare(changeTypeField), declare(sequenceField)
	}
	c.maxRowBytes = maxRequestBytes - envelopeBytes - proto.Size(c.schema)
	return c
}

var modTypes = map[tideline.Op]string{tideline.Insert: "INSERT", tideline.Update: "UPDATE", tideline.Delete: "DELETE"}

// appendRow appends a change's row. A delete has only its key.
func (c *target) appendRow(b []byte, change *tideline.Change, now time.Time) (_ []byte, err error) {
	for _, part := range change.Key {
		b, err = c.appendColumn(b, change.Table, part.Name, part.Value)
		if err != nil {
			return b, err
		}
	}
	for name, value := range change.New.All() {
		b, err = c.appendColumn(b, change.Table, name, value)
		if err != nil {
			return b, err
		}
	}
	if c.nanos != 0 {
		b = appendText(b, c.nanos, nanosOf(change.Key))
	}
	if c.changeType != 0 {
		return c.appendChangeFields(b, change)
	}
	t, n := &change.Transaction, c.metadata
	b = appendText(b, n[0], modTypes[change.Op])
	b = appendText(b, n[1], change.Table)
	b = appendNumber(b, n[2], change.CommitTime.UnixMicro())
	b = appendText(b, n[3], t.ID)
	b = appendText(b, n[4], t.Sequence)
	b = appendNumber(b, n[5], int64(protowire.EncodeBool(t.LastInPartition)))
	b = appendNumber(b, n[6], int64(t.Records))
	b = appendNumber(b, n[7], int64(t.Partitions))
	return appendNumber(b, n[8], now.UnixMicro()), nil
}

// nanosOf returns three digits for each timestamp of a key.
func nanosOf(key tideline.Key) (digits string) {
	for _, part := range key {
		if part.Type == tideline.TypeTimestamp {
			t, _ := time.Parse(`"`+time.RFC3339Nano+`"`, string(part.Value)) // NULL has none
			digits += fmt.Sprintf("%03d", t.Nanosecond()%int(time.Microsecond))
		}
	}
	return digits
}

var (
	errNullElement = errors.New("a NULL element")
	errWrongType   = errors.New("a value of another type")
)

func (c *target) appendColumn(b []byte, table, column string, value []byte) (_ []byte, err error) {
	cell, ok := c.cells[column]
	switch {
	case !ok:
		return b, sink.BadChange(nil, "a change to table %q has a value for column %q, but no type", table, column)
	case len(value) == 0 || value[0] == 'n':
		return b, nil
	case cell.repeated:
		b, err = cell.appendArray(b, value)
	default:
		b, err = cell.appendScalar(b, value)
	}
	if errors.Is(err, errNullElement) {
		return b, sink.BadChange(err, "an array in column %q of table %q has a NULL element, "+
			"which BigQuery cannot store; rename the column in %q, and add it again as JSON", column, table, c.name)
	}
	if errors.Is(err, errInexact) {
		return b, sink.BadChange(err, "column %q of table %q has a number that BigQuery's %s cannot hold exactly; "+
			"rename the column in %q, and add it again as STRING", column, table, cell.kind, c.name)
	}
	if err != nil {
		return b, sink.BadChange(err, "a value in column %q of table %q is not a valid %s", column, table, cell.source)
	}
	return b, nil
}

func (c cell) appendArray(b, array []byte) ([]byte, error) {
	elements := jsontext.NewDecoder(bytes.NewBuffer(array))
	if open, err := elements.ReadToken(); err != nil || open.Kind() != '[' {
		return b, errWrongType
	}
	for elements.PeekKind() != ']' {
		element, err := elements.ReadValue()
		if err != nil {
			return b, err
		}
		if element.Kind() == 'n' {
			return b, errNullElement
		}
		b, err = c.appendScalar(b, element)
		if err != nil {
			return b, err
		}
	}
	return b, nil
}

// appendScalar takes a value as JSON. One that is not a string stands for its JSON text.
func (c cell) appendScalar(b, value []byte) (_ []byte, err error) {
	text := value
	if value[0] == '"' {
		text = value[1 : len(value)-1]
		if bytes.IndexByte(text, '\\') >= 0 {
			text, err = jsontext.AppendUnquote(nil, value)
			if err != nil {
				return b, err
			}
		}
	}
	if c.exact != nil {
		text, err = c.exact(text)
		if err != nil {
			return b, err
		}
	}
	switch c.kind {
	case typeBool:
		truth, err := strconv.ParseBool(string(text))
		return appendNumber(b, c.number, int64(protowire.EncodeBool(truth))), err
	case typeInt:
		n, err := strconv.ParseInt(string(text), 10, 64)
		return appendNumber(b, c.number, n), err
	case typeFloat:
		// A FLOAT32 is read at the wider width too, so that 0.1 stays 0.1.
		f, err := strconv.ParseFloat(string(text), 64)
		return protowire.AppendFixed64(protowire.AppendTag(b, c.number, protowire.Fixed64Type),
			math.Float64bits(f)), err
	case typeTimestamp:
		t, err := time.Parse(time.RFC3339Nano, string(text))
		return appendNumber(b, c.number, t.UnixMicro()), err
	case typeDate:
		const secondsPerDay = 24 * 60 * 60
		t, err := time.Parse(time.DateOnly, string(text))
		return appendNumber(b, c.number, t.Unix()/secondsPerDay), err
	case typeBytes:
		text, err = base64.StdEncoding.AppendDecode(nil, text)
	}
	return protowire.AppendBytes(protowire.AppendTag(b, c.number, protowire.BytesType), text), err
}

func appendNumber(b []byte, field protowire.Number, n int64) []byte {
	if field == 0 {
		return b
	}
	return protowire.AppendVarint(protowire.AppendTag(b, field, protowire.VarintType), uint64(n))
}

func appendText(b []byte, field protowire.Number, text string) []byte {
	if field == 0 {
		return b
	}
	return protowire.AppendString(protowire.AppendTag(b, field, protowire.BytesType), text)
}
