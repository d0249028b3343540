package postgres

import (
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
)

const (
	timestampType   = "timestamp with time zone"
	timestampDigits = 6
)

// typesFor lists the types that either hold a scalar or refuse it, as
// format_type spells them. The first is the one that the sink creates.
func typesFor(t tideline.Type) []string {
	switch t {
	case tideline.TypeBool:
		return []string{"boolean"}
	case tideline.TypeInt64, tideline.TypeEnum:
		return []string{"bigint", "integer", "smallint", "numeric"}
	case tideline.TypeFloat32:
		return []string{"real", "double precision"}
	case tideline.TypeFloat64:
		return []string{"double precision"}
	case tideline.TypeNumeric, tideline.TypePGNumeric:
		return []string{"numeric"}
	case tideline.TypeBytes, tideline.TypeProto:
		return []string{"bytea"}
	case tideline.TypeJSON, tideline.TypePGJSONB:
		return []string{"jsonb", "json", "text"}
	case tideline.TypeDate:
		return []string{"date"}
	case tideline.TypeTimestamp:
		return []string{timestampType}
	case tideline.TypeUUID:
		return []string{"uuid", "text", "character varying"}
	default:
		return []string{"text", "character varying"}
	}
}

// converter gives a column's values in PostgreSQL's text input format.
func converter(column *catalog.Column) replica.Converter[pgtype.Text] {
	return replica.Converter[pgtype.Text]{
		Null: func() pgtype.Text { return pgtype.Text{} },
		Scalar: func(t tideline.Type, text string) (pgtype.Text, error) {
			text, err := input(column, t, text)
			return pgtype.Text{String: text, Valid: true}, err
		},
		Array: arrayInput,
	}
}

func input(column *catalog.Column, t tideline.Type, text string) (string, error) {
	switch t {
	case tideline.TypeBytes, tideline.TypeProto:
		data, err := base64.StdEncoding.DecodeString(text)
		return `\x` + hex.EncodeToString(data), err
	case tideline.TypeTimestamp:
		at, err := time.Parse(time.RFC3339Nano, text)
		// PostgreSQL would round, which can carry into another day.
		cut := at.Truncate(time.Microsecond)
		if column.Key && !cut.Equal(at) {
			return "", replica.Refusal("PostgreSQL keeps microseconds, so this key could collide with another")
		}
		return cut.Format(time.RFC3339Nano), err
	case tideline.TypeNumeric, tideline.TypePGNumeric:
		if column.Scale >= 0 && replica.Scale(text) > column.Scale {
			return "", replica.Refusal("the column's scale would round it")
		}
	}
	if strings.IndexByte(text, 0) >= 0 {
		return "", replica.Refusal("PostgreSQL text cannot hold NUL")
	}
	return text, nil
}

var elementEscaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`)

func arrayInput(elements []pgtype.Text) pgtype.Text {
	quoted := make([]string, len(elements))
	for i, element := range elements {
		quoted[i] = "NULL"
		if element.Valid {
			quoted[i] = `"` + elementEscaper.Replace(element.String) + `"`
		}
	}
	return pgtype.Text{String: "{" + strings.Join(quoted, ",") + "}", Valid: true}
}

// outputSettings fix the text that output reads, whatever the server's defaults.
const outputSettings = `SELECT set_config('TimeZone', 'UTC', true), set_config('DateStyle', 'ISO', true),
  set_config('bytea_output', 'hex', true), set_config('extra_float_digits', '1', true)`

// selection returns SQL for a column of table t as the JSON that output reads.
func selection(column *catalog.Column) string {
	cast := "text"
	if strings.HasSuffix(column.Type, "[]") {
		cast = "text[]"
	}
	return "to_json(t." + quote(column.Name) + "::" + cast + ")::text"
}

var outputConverter = replica.Converter[json.RawMessage]{
	Null:  func() json.RawMessage { return replica.Null },
	Array: replica.Array,
	Scalar: func(t tideline.Type, text string) (json.RawMessage, error) {
		switch t {
		case tideline.TypeBytes, tideline.TypeProto:
			data, err := hex.DecodeString(strings.TrimPrefix(text, `\x`))
			return replica.FromText(t, base64.StdEncoding.EncodeToString(data)), err
		case tideline.TypeTimestamp:
			text = strings.Replace(strings.Replace(text, " ", "T", 1), "+00", "Z", 1)
		}
		return replica.FromText(t, text), nil
	},
}

// output encodes a selected value as a change would. One that does not convert
// stays as it is, and so compares as different.
func output(column tideline.Column, selected []byte) json.RawMessage {
	value, err := outputConverter.Convert("", replica.Cell{Column: column, Value: selected})
	if err != nil {
		return selected
	}
	return value
}
