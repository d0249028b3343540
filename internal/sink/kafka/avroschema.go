package kafka

import (
	"cmp"
	"encoding/json"
	"regexp"
	"slices"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
)

// This file gives Connect's schemas their Avro form, as Confluent's converter does.

// An avroType is a schema as Avro's JSON has it: a name, a union or else a definition.
type avroType struct {
	name  string
	union []avroType
	avroDefinition
}

type avroDefinition struct {
	Type       string            `json:"type"`
	Name       string            `json:"name,omitempty"`
	Namespace  string            `json:"namespace,omitempty"`
	Fields     []avroField       `json:"fields,omitzero"`
	Items      *avroType         `json:"items,omitempty"`
	Version    int               `json:"connect.version,omitzero"`
	Parameters map[string]string `json:"connect.parameters,omitempty"`
	Default    string            `json:"connect.default,omitempty"`
	Connect    string            `json:"connect.name,omitempty"`
}

type avroField struct {
	Name    string          `json:"name"`
	Type    avroType        `json:"type"`
	Default json.RawMessage `json:"default,omitempty"`
}

func (t avroType) MarshalJSON() ([]byte, error) {
	switch {
	case t.name != "":
		return json.Marshal(t.name)
	case t.union != nil:
		return json.Marshal(t.union)
	default:
		return json.Marshal(t.avroDefinition)
	}
}

func (t *avroType) UnmarshalJSON(text []byte) error {
	switch text[0] {
	case '"':
		return json.Unmarshal(text, &t.name)
	case '[':
		return json.Unmarshal(text, &t.union)
	default:
		return json.Unmarshal(text, &t.avroDefinition)
	}
}

var (
	avroName      = regexp.MustCompile(`^[A-Za-z_]\w*$`)
	notInAvroName = regexp.MustCompile(`[^\w.]`)
	digitInFront  = regexp.MustCompile(`(^|\.)(\d)`)
	// avroPrimitives has those of Connect's types that Avro calls otherwise.
	avroPrimitives = map[string]string{"int32": "int", "int64": "long"}
)

func fullNameOf(s connectSchema) string {
	return digitInFront.ReplaceAllString(notInAvroName.ReplaceAllString(s.Name, "_"), "${1}_$2")
}

func avroText(s connectSchema) string {
	text, _ := json.Marshal(avroOf(s, make(map[string]bool))) // it has only strings and numbers
	return string(text)
}

// avroOf defines a record where it first comes, and names it after that.
func avroOf(s connectSchema, defined map[string]bool) avroType {
	primitive, full := cmp.Or(avroPrimitives[s.Type], s.Type), fullNameOf(s)
	t := avroType{avroDefinition: avroDefinition{
		Type: primitive, Version: s.Version, Parameters: s.Parameters, Default: s.Default, Connect: full,
	}}
	switch {
	case s.Type == "struct" && defined[full]:
		t = avroType{name: full}
	case s.Type == "struct":
		defined[full] = true
		dot := strings.LastIndexByte(full, '.')
		t.Type, t.Namespace, t.Name = "record", full[:dot], full[dot+1:]
		t.Fields = []avroField{}
		for _, member := range s.Fields {
			t.Fields = append(t.Fields, avroField{member.Field, avroOf(member, defined), defaultOf(member)})
		}
	case s.Type == "array":
		t.Items = new(avroOf(*s.Items, defined))
	case s.Name == "":
		t = avroType{name: primitive}
	}
	switch {
	case !s.Optional:
		return t
	case s.Default != "": // a default is of a union's first type
		return avroType{union: []avroType{t, {name: "null"}}}
	default:
		return avroType{union: []avroType{{name: "null"}, t}}
	}
}

func defaultOf(s connectSchema) json.RawMessage {
	switch {
	case s.Default != "":
		return appendJacksonString(nil, s.Default)
	case s.Optional:
		return json.RawMessage("null")
	default:
		return nil
	}
}

// keyFieldsIn returns the key's fields as a registered schema has them, if it is a schema of that key.
func keyFieldsIn(text string, key []connectSchema) (fields []connectSchema, fits bool) {
	var record avroType
	if json.Unmarshal([]byte(text), &record) != nil || len(record.Fields) != len(key) {
		return nil, false
	}
	for _, theirs := range record.Fields {
		i := slices.IndexFunc(key, func(f connectSchema) bool { return f.Field == theirs.Name })
		t := theirs.Type
		isOptional := len(t.union) == 2 && t.union[0].name == "null"
		if isOptional {
			t = t.union[1]
		}
		if i < 0 || cmp.Or(t.name, t.Type) != cmp.Or(avroPrimitives[key[i].Type], key[i].Type) {
			return nil, false
		}
		f := key[i]
		f.Optional = isOptional
		fields = append(fields, f)
	}
	return fields, true
}

// ownKey is the schema of a key in Tideline's format.
func ownKey(table schema.Table) connectSchema {
	key := connectSchema{Type: "struct", Name: "tideline." + table.Name + ".Key"}
	for _, column := range table.KeyColumns() {
		key.Fields = append(key.Fields, schemaOf(column.Name, column.Type, true))
	}
	return key
}

// ownValue is the schema of a value in Tideline's format. A column is null if the change does not
// report it, and otherwise a record with its value. So a NULL stays one, and a reader
// with a newer schema finds a new column absent in older records.
func ownValue(table schema.Table, columns []tideline.Column) connectSchema {
	space := "tideline." + table.Name
	values := connectSchema{Type: "struct", Name: space + ".Values", Optional: true}
	for _, column := range columns {
		values.Fields = append(values.Fields, connectSchema{
			Type: "struct", Name: space + ".column." + column.Name, Optional: true, Field: column.Name,
			Fields: []connectSchema{schemaOf("value", column.Type, true)},
		})
	}
	named := func(field string, s connectSchema) connectSchema {
		s.Field = field
		return s
	}
	key := ownKey(table)
	key.Optional = true
	transaction := connectSchema{Type: "struct", Name: "tideline.Transaction", Optional: true, Fields: fieldsOf(
		"id string", "tag string", "sequence string", "system boolean",
		"records int64", "partitions int64", "lastInPartition boolean",
	)}
	return connectSchema{Type: "struct", Name: space + ".Change", Fields: slices.Concat(
		fieldsOf("id string", "table string", "op string"),
		[]connectSchema{named("key", key), named("new", values), named("old", values)},
		fieldsOf("partial boolean", "filledAt string?", "snapshot boolean", "commitTime string"),
		[]connectSchema{named("transaction", transaction)},
	)}
}
