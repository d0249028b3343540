package postgres

import (
	"bytes"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
)

const (
	timestampType   = "timestamp with time zone"
	uuidType        = "uuid"
	timestampDigits = 6
	// anyScale is the Scale of a column that sets no limit. -1 is taken, by numeric(p, -1).
	anyScale = math.MaxInt32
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
		return []string{uuidType, "text", "character varying"}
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
	case tideline.TypeString:
		if strings.TrimSuffix(column.Type, "[]") == uuidType {
			return text, replica.CheckUUID(text)
		}
	}
	return text, fit(column, text)
}

// fit refuses a value that the column would round or cut, as varchar(n) cuts
// spaces without a word, or that is out of its range.
func fit(column *catalog.Column, text string) error {
	switch bits := integerBits[strings.TrimSuffix(column.Type, "[]")]; {
	case strings.IndexByte(text, 0) >= 0:
		return replica.Refusal("PostgreSQL text cannot hold NUL")
	case column.Length > 0 && utf8.RuneCountInString(text) > column.Length:
		return replica.Refusal(fmt.Sprintf("it is longer than the column's %d characters", column.Length))
	case column.Scale != anyScale && exceedsScale(text, column.Scale):
		return replica.Refusal("the column's scale would round it")
	case column.Labels != nil && !slices.Contains(column.Labels, text):
		return replica.Refusal(
			"it is no label of the enum " + strings.TrimSuffix(column.Type, "[]") + "; add it with ALTER TYPE")
	case bits > 0:
		if _, err := strconv.ParseInt(text, 10, bits); errors.Is(err, strconv.ErrRange) {
			return replica.Refusal("it is out of the range of " + column.Type)
		}
	}
	return nil
}

var integerBits = map[string]int{"smallint": 16, "integer": 32, "bigint": 64}

// exceedsScale reports whether a number has digits beyond a scale, which can be negative.
func exceedsScale(number string, scale int) bool {
	mantissa, power, _ := strings.Cut(strings.ToLower(number), "e")
	exponent, _ := strconv.Atoi(power)
	return number != "NaN" && replica.Scale(mantissa+"e"+strconv.Itoa(exponent+scale)) > 0
}

// verbatim reports whether a JSON string of the type, if it has no escapes,
// is already the column's input and cannot be refused by [input].
func verbatim(column *catalog.Column, t tideline.Type) bool {
	switch t {
	case tideline.TypeInt64, tideline.TypeEnum:
		return column.Type == "bigint"
	case tideline.TypeString:
		return column.Length == 0 && column.Labels == nil && column.Type != uuidType
	case tideline.TypeDate, tideline.TypeUUID, tideline.TypeNumeric, tideline.TypePGNumeric:
		return column.Length == 0 && column.Scale == anyScale
	default:
		return false
	}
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
		return bytes.Clone(selected)
	}
	return value
}
