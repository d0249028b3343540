package wire

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/stream"
)

// This file writes records in each wire form, with the generated protobuf code.

// An object is a record or part of one, as the PostgreSQL dialect spells it.
type object = map[string]any

// A form is the type of a query's column, and the way to write a record as a row.
type form struct {
	column *spannerpb.Type
	row    func(record object) *structpb.Value
}

func newDecoder(source tideline.Source) *decoder {
	return &decoder{workspaces: newWorkspaces(schema.Select(source))}
}

func plainDecoder() *decoder { return newDecoder(tideline.Source{}) }

func (d *decoder) decode(message []byte) ([]stream.Record, error) {
	return d.decodeAll(nil, slices.Values([][]byte{message}))
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func forms(random *rand.Rand) map[string]form {
	shape := structType(random)
	return map[string]form{
		"struct": {shape, func(r object) *structpb.Value {
			wrapped := object{}
			for kind, fields := range r {
				wrapped[kind] = []any{fields}
			}
			return structValue(shape, []any{wrapped})
		}},
		"json":  {scalar(spannerpb.TypeCode_JSON), func(r object) *structpb.Value { return jsonValue(r) }},
		"proto": {scalar(spannerpb.TypeCode_PROTO), protoValue},
	}
}

func (f form) metadata() *spannerpb.ResultSetMetadata {
	return &spannerpb.ResultSetMetadata{
		RowType: &spannerpb.StructType{Fields: []*spannerpb.StructType_Field{{Type: f.column}}},
	}
}

func (f form) message(rows ...*structpb.Value) []byte {
	return must(proto.Marshal(&spannerpb.PartialResultSet{Metadata: f.metadata(), Values: rows}))
}

func (f form) decode(t *testing.T, record object) stream.Record {
	t.Helper()
	records, err := plainDecoder().decode(f.message(f.row(record)))
	require.NoError(t, err)
	require.Len(t, records, 1)
	return records[0]
}

func inEachForm(t *testing.T, test func(*testing.T, form)) {
	for name, f := range forms(rand.New(rand.NewPCG(1, 1))) {
		t.Run(name, func(t *testing.T) { test(t, f) })
	}
}

func scalar(code spannerpb.TypeCode) *spannerpb.Type { return &spannerpb.Type{Code: code} }

func arrayOf(element *spannerpb.Type) *spannerpb.Type {
	return &spannerpb.Type{Code: spannerpb.TypeCode_ARRAY, ArrayElementType: element}
}

// structType is GoogleSQL's record type, with its fields shuffled and some unknown ones added.
func structType(random *rand.Rand) *spannerpb.Type {
	type field = spannerpb.StructType_Field
	text := scalar(spannerpb.TypeCode_STRING)
	flag := scalar(spannerpb.TypeCode_BOOL)
	document := scalar(spannerpb.TypeCode_JSON)
	f := func(name string, t *spannerpb.Type) *field { return &field{Name: name, Type: t} }
	structs := func(fields ...*field) *spannerpb.Type {
		for i := range random.IntN(3) {
			fields = append(fields,
				f(fmt.Sprint("future_", i), []*spannerpb.Type{text, flag, arrayOf(text)}[random.IntN(3)]))
		}
		random.Shuffle(len(fields), func(i, j int) { fields[i], fields[j] = fields[j], fields[i] })
		return arrayOf(&spannerpb.Type{
			Code:       spannerpb.TypeCode_STRUCT,
			StructType: &spannerpb.StructType{Fields: fields},
		})
	}
	return structs(
		f("data_change_record", structs(
			f("commit_timestamp", text), f("record_sequence", text),
			f("server_transaction_id", text), f("table_name", text),
			f("column_types",
				structs(f("name", text), f("type", document), f("is_primary_key", flag), f("ordinal_position", text))),
			f("mods", structs(f("keys", document), f("new_values", document), f("old_values", document))),
			f("mod_type", text), f("value_capture_type", text),
			f("transaction_tag", text), f("is_system_transaction", flag),
			f("number_of_records_in_transaction", text), f("number_of_partitions_in_transaction", text),
			f("is_last_record_in_transaction_in_partition", flag))),
		f("heartbeat_record", structs(f("timestamp", text))),
		f("child_partitions_record", structs(f("start_timestamp", text),
			f("child_partitions", structs(f("token", text), f("parent_partition_tokens", arrayOf(text)))))))
}

func jsonValue(v any) *structpb.Value { return structpb.NewStringValue(string(must(json.Marshal(v)))) }

func structValue(t *spannerpb.Type, v any) *structpb.Value {
	list := new(structpb.ListValue)
	switch t.GetCode() {
	case spannerpb.TypeCode_ARRAY:
		items, _ := v.([]any)
		for _, item := range items {
			list.Values = append(list.Values, structValue(t.GetArrayElementType(), item))
		}
	case spannerpb.TypeCode_STRUCT:
		for _, field := range t.GetStructType().GetFields() {
			list.Values = append(list.Values, structValue(field.GetType(), v.(object)[field.GetName()]))
		}
	case spannerpb.TypeCode_JSON:
		return jsonValue(v)
	default:
		if n, ok := v.(int); ok {
			v = strconv.Itoa(n)
		}
		return must(structpb.NewValue(v))
	}
	return structpb.NewListValue(list)
}

// protoValue knows data records and heartbeats, which are what the forms share.
func protoValue(record object) *structpb.Value {
	data, ok := record["data_change_record"].(object)
	if !ok {
		return protoRow(string(must(json.Marshal(record))))
	}
	columns := data["column_types"].([]any)
	var mods []any
	for _, mod := range data["mods"].([]any) {
		indexed := object{}
		for part, cells := range mod.(object) {
			var values []any
			for i, column := range columns {
				if value, ok := cells.(object)[column.(object)["name"].(string)]; ok {
					values = append(values, object{"column_metadata_index": i, "value": value})
				}
			}
			indexed[part] = values
		}
		mods = append(mods, indexed)
	}
	renamed := object{"table": data["table_name"], "column_metadata": columns}
	for name, value := range data {
		renamed[name] = value
	}
	renamed["mods"] = mods
	return protoRow(string(must(json.Marshal(object{"data_change_record": renamed}))))
}

func protoRow(text string) *structpb.Value {
	var record spannerpb.ChangeStreamRecord
	if err := (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal([]byte(text), &record); err != nil {
		panic(err)
	}
	return structpb.NewStringValue(base64.StdEncoding.EncodeToString(must(proto.Marshal(&record))))
}

var commitTime = time.Date(2026, 12, 1, 2, 3, 4, 5006, time.UTC)

func column(name string, t object, ordinal int) object {
	return object{"name": name, "type": t, "is_primary_key": name[0] == 'k', "ordinal_position": ordinal}
}

func code(name string) object { return object{"code": name} }

// data returns a data record. Columns whose names begin with k are the key.
func data(modType string, columns []any, mods ...any) object {
	return object{"data_change_record": object{
		"commit_timestamp":      commitTime.Format(time.RFC3339Nano),
		"record_sequence":       "00000001",
		"server_transaction_id": "txn",
		"table_name":            "T",
		"column_types":          columns,
		"mods":                  mods,
		"mod_type":              modType,
		"value_capture_type":    "OLD_AND_NEW_VALUES",
		"transaction_tag":       "", "is_system_transaction": false, "future_0": nil,
		"number_of_records_in_transaction": 3, "number_of_partitions_in_transaction": 2,
	}}
}

func mod(keys, newValues, oldValues object) object {
	return object{"keys": keys, "new_values": newValues, "old_values": oldValues}
}

func with(record object, field string, value any) object {
	record["data_change_record"].(object)[field] = value
	return record
}

// insertOf inserts a row with one column "v".
func insertOf(t object, value any) object {
	return data("INSERT", []any{column("k", code("INT64"), 1), column("v", t, 2)},
		mod(object{"k": "1"}, object{"v": value}, object{}))
}
