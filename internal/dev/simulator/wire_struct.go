package simulator

import (
	"slices"
	"strconv"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/protobuf/types/known/structpb"
)

// structForm is GoogleSQL's nested structs.
type structForm struct {
	Config
	columns map[placedColumn]*structpb.Value // a cache, guarded by the timeline's lock
}

type placedColumn struct {
	Column
	ordinal int
}

func (structForm) function() string { return "READ_" }

func (f structForm) column() *spannerpb.StructType_Field {
	const (
		str       = spannerpb.TypeCode_STRING
		boolean   = spannerpb.TypeCode_BOOL
		integer   = spannerpb.TypeCode_INT64
		jsonValue = spannerpb.TypeCode_JSON
		timestamp = spannerpb.TypeCode_TIMESTAMP
	)
	return f.structsField("ChangeRecord",
		f.structsField(
			"data_change_record",
			field("commit_timestamp", timestamp),
			field("record_sequence", str),
			field("server_transaction_id", str),
			field("is_last_record_in_transaction_in_partition", boolean),
			field("table_name", str),
			f.structsField(
				"column_types",
				field(
					"name",
					str,
				),
				field("type", jsonValue),
				field("is_primary_key", boolean),
				field("ordinal_position", integer),
			),
			f.structsField(
				"mods",
				field("keys", jsonValue),
				field("new_values", jsonValue),
				field("old_values", jsonValue),
			),
			field("mod_type", str),
			field("value_capture_type", str),
			field("number_of_records_in_transaction", integer),
			field("number_of_partitions_in_transaction", integer),
			field("transaction_tag", str),
			field("is_system_transaction", boolean),
		),
		f.structsField("heartbeat_record", field("timestamp", timestamp)),
		f.structsField("child_partitions_record",
			field("start_timestamp", timestamp),
			field("record_sequence", str),
			f.structsField("child_partitions",
				field("token", str), arrayField("parent_partition_tokens", &spannerpb.Type{Code: str}))))
}

func arrayField(name string, element *spannerpb.Type) *spannerpb.StructType_Field {
	return &spannerpb.StructType_Field{
		Name: name,
		Type: &spannerpb.Type{Code: spannerpb.TypeCode_ARRAY, ArrayElementType: element},
	}
}

// structsField describes an array of structs. The unknown field goes second, so
// that a reader which counts on positions fails.
func (f structForm) structsField(name string, fields ...*spannerpb.StructType_Field) *spannerpb.StructType_Field {
	if f.UnknownFields {
		fields = slices.Insert(fields, 1, arrayField(unknownField, &spannerpb.Type{Code: spannerpb.TypeCode_STRING}))
	}
	return arrayField(
		name,
		&spannerpb.Type{Code: spannerpb.TypeCode_STRUCT, StructType: &spannerpb.StructType{Fields: fields}},
	)
}

// structOf is the value of a struct that structsField describes.
func (f structForm) structOf(fields ...*structpb.Value) *structpb.Value {
	if f.UnknownFields {
		fields = slices.Insert(fields, 1, list(text(unknownField)))
	}
	return list(fields...)
}

func (f structForm) data(d *dataRecord) *structpb.Value {
	var columns, mods []*structpb.Value
	for ordinal, c := range d.columns {
		column := f.columns[placedColumn{c, ordinal}]
		if column == nil {
			column = encoded(
				f.structOf(
					text(c.Name),
					text(jsonText(f.Dialect.describe(c.Type))),
					structpb.NewBoolValue(c.Key),
					text(strconv.Itoa(ordinal)),
				),
			)
			f.columns[placedColumn{c, ordinal}] = column
		}
		columns = append(columns, column)
	}
	for _, m := range d.Mods {
		mods = append(mods, f.structOf(text(rowText(m.Keys)), text(rowText(m.New)), text(rowText(m.Old))))
	}
	record := f.structOf(
		text(d.at.String()), text(f.sequenceText(d.sequence)), text(d.tx.ID), structpb.NewBoolValue(d.last),
		text(d.Table.Name), list(columns...), list(mods...), text(string(d.Op)), text(string(d.Capture)),
		text(strconv.Itoa(len(d.tx.Records))), text(strconv.Itoa(d.partitions)),
		text(d.tx.Tag), structpb.NewBoolValue(d.tx.System))
	return list(f.structOf(list(record), list(), list()))
}

func (f structForm) heartbeat(at instant) *structpb.Value {
	return list(f.structOf(list(), list(f.structOf(text(at.String()))), list()))
}

func (f structForm) children(at instant, sequence int32, tokens, parents []string) *structpb.Value {
	var parentValues, children []*structpb.Value
	for _, parent := range parents {
		value := text(parent)
		if parent == nullToken {
			value = structpb.NewNullValue()
		}
		parentValues = append(parentValues, value)
	}
	for _, token := range tokens {
		children = append(children, f.structOf(text(token), list(parentValues...)))
	}
	record := f.structOf(text(at.String()), text(f.sequenceText(sequence)), list(children...))
	return list(f.structOf(list(), list(), list(record)))
}

func (f structForm) malformed() *structpb.Value {
	return list(f.structOf(list(list(text("2026-"))), list(), list()))
}
