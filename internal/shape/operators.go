package shape

import (
	"math/big"

	"cel.dev/cel-go/common/functions"
	"cel.dev/cel-go/common/operators"
	"cel.dev/cel-go/common/overloads"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"
	"cel.dev/cel-go/interpreter"
)

// This file replaces the operators that CEL would apply to rounded numbers. For all
// other values they do what CEL's do.

var exactOperators = map[string]functions.FunctionOp{
	operators.Equals:        func(v ...ref.Val) ref.Val { return types.Bool(equal(v[0], v[1])) },
	operators.NotEquals:     func(v ...ref.Val) ref.Val { return types.Bool(!equal(v[0], v[1])) },
	operators.Less:          ordering(func(order int) bool { return order < 0 }),
	operators.LessEquals:    ordering(func(order int) bool { return order <= 0 }),
	operators.Greater:       ordering(func(order int) bool { return order > 0 }),
	operators.GreaterEquals: ordering(func(order int) bool { return order >= 0 }),
	operators.In:            func(v ...ref.Val) ref.Val { return contains(v[1], v[0]) },

	operators.Add:      arithmetic(traits.Adder.Add, (*big.Rat).Add),
	operators.Subtract: arithmetic(traits.Subtractor.Subtract, (*big.Rat).Sub),
	operators.Multiply: arithmetic(traits.Multiplier.Multiply, (*big.Rat).Mul),
	operators.Divide:   arithmetic(traits.Divider.Divide, quotient),
	operators.Modulo:   arithmetic(traits.Modder.Modulo, remainder),
	operators.Negate:   func(v ...ref.Val) ref.Val { return negate(v[0]) },

	overloads.TypeConvertDouble: func(v ...ref.Val) ref.Val { return toExact(v[0]) },
	overloads.TypeConvertInt:    func(v ...ref.Val) ref.Val { return v[0].ConvertToType(types.IntType) },
	overloads.TypeConvertUint:   func(v ...ref.Val) ref.Val { return v[0].ConvertToType(types.UintType) },
	overloads.TypeConvertString: func(v ...ref.Val) ref.Val { return v[0].ConvertToType(types.StringType) },
}

// withExactOperators decorates a program's steps.
func withExactOperators(step interpreter.InterpretableV2) (interpreter.InterpretableV2, error) {
	if call, ok := step.(interpreter.InterpretableCall); ok && exactOperators[call.Function()] != nil {
		return interpreter.NewCall(call.ID(), call.Function(),
			call.OverloadID(), call.Args(), exactOperators[call.Function()]), nil
	}
	return step, nil
}

func equal(a, b ref.Val) bool {
	if isNumber(a) {
		if !isNumber(b) {
			return false
		}
		order, ordered := compareNumbers(a, b)
		return ordered && order == 0
	}
	switch a := a.(type) {
	case traits.Lister:
		other, ok := b.(traits.Lister)
		return ok && a.Size() == other.Size() && equalLists(a, other)
	case traits.Mapper:
		other, ok := b.(traits.Mapper)
		return ok && a.Size() == other.Size() && equalMaps(a, other)
	default:
		return types.Equal(a, b) == types.True
	}
}

func equalLists(a, b traits.Lister) bool {
	for x, y := a.Iterator(), b.Iterator(); x.HasNext() == types.True; {
		if !equal(x.Next(), y.Next()) {
			return false
		}
	}
	return true
}

func equalMaps(a, b traits.Mapper) bool {
	for keys := a.Iterator(); keys.HasNext() == types.True; {
		key := keys.Next()
		if other, found := b.Find(key); !found || !equal(a.Get(key), other) {
			return false
		}
	}
	return true
}

// contains looks among a list's elements, or a map's keys.
func contains(collection, element ref.Val) ref.Val {
	if keyed, ok := collection.(traits.Mapper); ok && !isNumber(element) {
		return keyed.Contains(element)
	}
	iterable, ok := collection.(traits.Iterable)
	if !ok {
		return types.NoSuchOverloadErr()
	}
	for each := iterable.Iterator(); each.HasNext() == types.True; {
		if equal(element, each.Next()) {
			return types.True
		}
	}
	return types.False
}

func ordering(holds func(order int) bool) functions.FunctionOp {
	return func(v ...ref.Val) ref.Val {
		if isNumber(v[0]) && isNumber(v[1]) {
			order, ordered := compareNumbers(v[0], v[1])
			return types.Bool(ordered && holds(order))
		}
		if comparer, ok := v[0].(traits.Comparer); ok {
			if order, ok := comparer.Compare(v[1]).(types.Int); ok {
				return types.Bool(holds(int(order)))
			}
		}
		return types.NoSuchOverloadErr()
	}
}

// arithmetic is CEL's own for two integers, and for floats if an operand is one or
// exact gives nil, as it does for a division by zero.
func arithmetic[Operand any](
	own func(Operand, ref.Val) ref.Val, exact func(result, a, b *big.Rat) *big.Rat,
) functions.FunctionOp {
	return func(v ...ref.Val) ref.Val {
		a, b := v[0], v[1]
		if isNumber(a) && isNumber(b) && (a.Type() != b.Type() || a.Type() == types.DoubleType) {
			if result := calculate(exact, a, b); result != nil {
				return result
			}
			a, b = asFloat(a), asFloat(b)
		}
		if operand, ok := a.(Operand); ok {
			return own(operand, b)
		}
		return types.NoSuchOverloadErr()
	}
}

// calculate returns nil where there is no exact result.
func calculate(exact func(result, a, b *big.Rat) *big.Rat, a, b ref.Val) ref.Val {
	_, aIsFloat := a.(types.Double)
	_, bIsFloat := b.(types.Double)
	if aIsFloat || bIsFloat {
		return nil
	}
	x, _ := exactly(a)
	y, _ := exactly(b)
	if (decimal{x}).bits() > maxBits || (decimal{y}).bits() > maxBits {
		return types.NewErr("a number has too many digits to calculate with")
	}
	if result := exact(new(big.Rat), x, y); result != nil {
		return decimal{result}
	}
	return nil
}

func quotient(result, a, b *big.Rat) *big.Rat {
	if b.Sign() == 0 {
		return nil
	}
	return result.Quo(a, b)
}

// remainder has the sign of a, as for integers.
func remainder(result, a, b *big.Rat) *big.Rat {
	if quotient(result, a, b) == nil {
		return nil
	}
	result.SetInt(decimal{result}.whole())
	return result.Sub(a, result.Mul(result, b))
}

func negate(v ref.Val) ref.Val {
	if d, ok := v.(decimal); ok {
		return decimal{new(big.Rat).Neg(d.Rat)}
	}
	if negater, ok := v.(traits.Negater); ok && !types.IsBool(v) {
		return negater.Negate()
	}
	return types.NoSuchOverloadErr()
}
