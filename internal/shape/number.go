package shape

import (
	"cmp"
	"errors"
	"math"
	"math/big"
	"reflect"
	"strconv"

	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
)

// maxBits bounds a literal and the operands of a calculation, so that no one step
// takes long. It is nearly 5,000 digits.
const maxBits = 1 << 14

// A decimal is an exact number that CEL would round to a double: a NUMERIC, a number
// in JSON, or a literal with a fraction or beyond 64 bits. It is never modified.
type decimal struct{ *big.Rat }

func parseDecimal(text string) (decimal, bool) {
	exact, ok := new(big.Rat).SetString(text)
	return decimal{exact}, ok
}

func (d decimal) bits() int { return d.Num().BitLen() + d.Denom().BitLen() }

func (d decimal) whole() *big.Int { return new(big.Int).Quo(d.Num(), d.Denom()) }

func (d decimal) rounded() types.Double {
	f, _ := d.Float64()
	return types.Double(f)
}

// Type implements [ref.Val].
func (decimal) Type() ref.Type { return types.DoubleType }

// Value implements [ref.Val].
func (d decimal) Value() any { return d }

// Equal implements [ref.Val].
func (d decimal) Equal(other ref.Val) ref.Val { return types.Bool(equal(d, other)) }

// ConvertToNative implements [ref.Val].
func (decimal) ConvertToNative(reflect.Type) (any, error) {
	return nil, errors.New("an exact number has no other form")
}

// ConvertToType implements [ref.Val].
func (d decimal) ConvertToType(to ref.Type) ref.Val {
	switch to {
	case types.IntType, types.UintType:
		if whole := d.whole(); to == types.IntType && whole.IsInt64() {
			return types.Int(whole.Int64())
		} else if to == types.UintType && whole.IsUint64() {
			return types.Uint(whole.Uint64())
		}
		return types.NewErr("integer overflow")
	case types.StringType:
		if digits, ends := d.FloatPrec(); ends {
			return types.String(d.FloatString(digits))
		}
	}
	return d.rounded().ConvertToType(to)
}

// exactly returns the value of any finite number.
func exactly(v ref.Val) (*big.Rat, bool) {
	switch v := v.(type) {
	case decimal:
		return v.Rat, true
	case types.Int:
		return new(big.Rat).SetInt64(int64(v)), true
	case types.Uint:
		return new(big.Rat).SetUint64(uint64(v)), true
	case types.Double:
		exact := new(big.Rat).SetFloat64(float64(v))
		return exact, exact != nil
	default:
		return nil, false
	}
}

func isNumber(v ref.Val) bool {
	switch v.(type) {
	case decimal, types.Int, types.Uint, types.Double:
		return true
	default:
		return false
	}
}

// asFloat rounds a number.
func asFloat(number ref.Val) types.Double {
	if d, ok := number.(decimal); ok {
		return d.rounded()
	}
	f, _ := number.ConvertToType(types.DoubleType).(types.Double)
	return f
}

// compareNumbers returns -1, 0 or 1. A NaN has no order.
func compareNumbers(a, b ref.Val) (order int, ordered bool) {
	f, aIsFloat := a.(types.Double)
	g, bIsFloat := b.(types.Double)
	switch {
	case math.IsNaN(float64(f)) || math.IsNaN(float64(g)):
		return 0, false
	case aIsFloat && bIsFloat:
		return cmp.Compare(f, g), true
	case aIsFloat:
		return compareFloat(float64(f), b), true
	case bIsFloat:
		return -compareFloat(float64(g), a), true
	}
	x, _ := exactly(a)
	y, _ := exactly(b)
	return x.Cmp(y), true
}

// compareFloat also takes a float for the number that it is written as, or no
// float would equal 0.1.
func compareFloat(f float64, other ref.Val) int {
	if math.IsInf(f, 0) {
		return cmp.Compare(f, 0)
	}
	y, _ := exactly(other)
	if written, _ := parseDecimal(strconv.FormatFloat(f, 'g', -1, 64)); written.Cmp(y) == 0 {
		return 0
	}
	return new(big.Rat).SetFloat64(f).Cmp(y)
}

// toExact is double(), which rounds nothing that is not a float already.
func toExact(v ref.Val) ref.Val {
	if _, isFloat := v.(types.Double); isFloat {
		return v
	}
	if exact, ok := exactly(v); ok {
		return decimal{exact}
	}
	converted := v.ConvertToType(types.DoubleType)
	text, isText := v.(types.String)
	// One that rounds to zero can have an exponent of any size.
	if f, ok := converted.(types.Double); ok && isText && f != 0 {
		if d, ok := parseDecimal(string(text)); ok {
			return d
		}
	}
	return converted
}

// toIndex gives a whole number the type that lists and maps look for.
func toIndex(v ref.Val) ref.Val {
	if d, ok := v.(decimal); ok && d.IsInt() && d.Num().IsInt64() {
		return types.Int(d.Num().Int64())
	}
	return v
}
