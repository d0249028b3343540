package simulator

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"
)

// A wireForm writes each record as the value of a query's one column.
type wireForm interface {
	// function is the name that a query must call, up to the stream's name.
	function() string
	column() *spannerpb.StructType_Field
	data(d *dataRecord) *structpb.Value
	heartbeat(at instant) *structpb.Value
	children(at instant, sequence int32, tokens, parents []string) *structpb.Value
	malformed() *structpb.Value
}

func newWireForm(config Config) wireForm {
	switch {
	case config.Mutable:
		return protoForm{config}
	case config.Dialect == PostgreSQL:
		return jsonForm{config}
	}
	return structForm{config, map[placedColumn]*structpb.Value{}}
}

const (
	// nullToken is written as NULL in a list of parents.
	nullToken = ""
	// unknownField names what Config.UnknownFields adds.
	unknownField = "added_later"
)

func (c Config) sequenceText(sequence int32) string {
	if c.Mutable && c.LongSequences {
		return fmt.Sprintf("963d1af435fb3e79-%08d", sequence)
	}
	return fmt.Sprintf("%08d", sequence)
}

// typeJSON is a type as the struct and JSON forms describe it.
type typeJSON struct {
	Element    *typeJSON `json:"array_element_type,omitempty"`
	Code       string    `json:"code"`
	ProtoName  string    `json:"proto_type_fqn,omitempty"`
	Annotation string    `json:"type_annotation,omitempty"`
}

func (d Dialect) describe(t Type) *typeJSON {
	out := &typeJSON{Code: t.Code, ProtoName: t.ProtoName}
	switch {
	case t.Element != nil:
		out.Element = d.describe(*t.Element)
	case d == PostgreSQL && t == Numeric:
		out.Annotation = spannerpb.TypeAnnotationCode_PG_NUMERIC.String()
	case d == PostgreSQL && t == JSON:
		out.Annotation = spannerpb.TypeAnnotationCode_PG_JSONB.String()
	}
	return out
}

// must unwraps the result of encoding. That fails only for a script's bad
// value, such as a string that is not UTF-8.
func must[T any](value T, err error) T {
	if err != nil {
		panic("simulator: " + err.Error())
	}
	return value
}

func marshal(m proto.Message) []byte { return must(proto.Marshal(m)) }

// encoded returns a value that is good only for marshalling, which then copies
// its bytes instead of walking it.
func encoded(value *structpb.Value) *structpb.Value {
	raw := &structpb.Value{}
	raw.ProtoReflect().SetUnknown(marshal(value))
	return raw
}

func jsonText(value any) string {
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(value)
	return must(strings.TrimSuffix(text.String(), "\n"), err)
}

// rowText is jsonText, but quicker for the plain rows of a large backlog.
func rowText(row Row) string {
	isPlain := func(s string) bool {
		return !strings.ContainsFunc(s, func(r rune) bool { return r < ' ' || r > '~' || r == '"' || r == '\\' })
	}
	if len(row) == 0 {
		return jsonText(row)
	}
	names := make([]string, 0, 8)
	for name := range row {
		names = append(names, name)
	}
	slices.Sort(names)
	b := make([]byte, 0, 512)
	for _, name := range names {
		b = append(append(append(b, `,"`...), name...), `":`...)
		switch value, isText := row[name].(string); {
		case isPlain(name) && isText && isPlain(value):
			b = append(append(append(b, '"'), value...), '"')
		case isPlain(name) && row[name] == nil:
			b = append(b, "null"...)
		default:
			return jsonText(row)
		}
	}
	b[0] = '{'
	return string(append(b, '}'))
}

func text(s string) *structpb.Value { return structpb.NewStringValue(s) }

func list(values ...*structpb.Value) *structpb.Value {
	return structpb.NewListValue(&structpb.ListValue{Values: values})
}

func field(name string, code spannerpb.TypeCode) *spannerpb.StructType_Field {
	return &spannerpb.StructType_Field{Name: name, Type: &spannerpb.Type{Code: code}}
}

func metadataOf(fields ...*spannerpb.StructType_Field) *spannerpb.ResultSetMetadata {
	return &spannerpb.ResultSetMetadata{RowType: &spannerpb.StructType{Fields: fields}}
}
