package replica

import (
	"bytes"
	"encoding/json"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline"
)

// Equal reports whether stored is the source value, in a target that cuts
// timestamps to a multiple of tick. Spelling does not matter.
func Equal(t tideline.Type, source, stored json.RawMessage, tick time.Duration) bool {
	if IsNull(source) || IsNull(stored) {
		return IsNull(source) == IsNull(stored)
	}
	if element, isArray := t.Element(); isArray {
		want, wantErr := Elements(source)
		got, gotErr := Elements(stored)
		return wantErr == nil && gotErr == nil &&
			slices.EqualFunc(want, got, func(a, b json.RawMessage) bool { return Equal(element, a, b, tick) })
	}
	want, wantErr := Text(source)
	got, gotErr := Text(stored)
	if wantErr != nil || gotErr != nil {
		return bytes.Equal(source, stored)
	}
	switch t {
	case tideline.TypeTimestamp:
		if at, err := time.Parse(time.RFC3339Nano, want); err == nil {
			want = at.Truncate(tick).Format(time.RFC3339Nano)
		}
	case tideline.TypeNumeric, tideline.TypePGNumeric:
		return SameNumber(want, got)
	case tideline.TypeJSON, tideline.TypePGJSONB:
		a, aErr := parseJSON(want)
		b, bErr := parseJSON(got)
		return want == got || aErr == nil && bErr == nil && sameJSON(a, b)
	}
	return Canonical(t, want) == Canonical(t, got)
}

// SameNumber compares two decimal numbers exactly.
func SameNumber(a, b string) bool { return a == b || parseDecimal(a) == parseDecimal(b) }

// Scale returns how many digits a decimal number needs after its point.
func Scale(number string) int { return max(0, -parseDecimal(number).exponent) }

// A decimal is digits times ten to the exponent. Unlike a big.Rat, it takes no
// more room than its text, however large the exponent.
type decimal struct {
	negative bool
	digits   string
	exponent int
}

func parseDecimal(text string) decimal {
	unsigned, negative := strings.CutPrefix(strings.ToLower(text), "-")
	mantissa, power, hasPower := strings.Cut(unsigned, "e")
	exponent, err := strconv.Atoi(power)
	if hasPower && err != nil || mantissa == "" {
		return decimal{digits: "?" + text}
	}
	whole, fraction, _ := strings.Cut(mantissa, ".")
	padded := strings.TrimLeft(whole+fraction, "0")
	digits := strings.TrimRight(padded, "0")
	if digits == "" {
		return decimal{}
	}
	return decimal{negative, digits, exponent - len(fraction) + len(padded) - len(digits)}
}

func parseJSON(text string) (value any, err error) {
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.UseNumber()
	err = decoder.Decode(&value)
	return value, err
}

func sameJSON(a, b any) bool {
	switch a := a.(type) {
	case map[string]any:
		b, ok := b.(map[string]any)
		return ok && maps.EqualFunc(a, b, sameJSON)
	case []any:
		b, ok := b.([]any)
		return ok && slices.EqualFunc(a, b, sameJSON)
	case json.Number:
		b, ok := b.(json.Number)
		return ok && SameNumber(string(a), string(b))
	default:
		return a == b
	}
}
