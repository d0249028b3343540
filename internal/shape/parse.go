package shape

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common"
	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/decls"
	"cel.dev/cel-go/common/operators"
	"cel.dev/cel-go/common/overloads"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
)

const (
	rowName = "row"
	// An input becomes two variables, whose names no expression can spell: one
	// of these and its index.
	valuePrefix = "@v"
	nullPrefix  = "@n"
	// A literal that is no int becomes a constant, named likewise.
	constantPrefix = "@c"
	// anyNumber has the checker take a number for an int, and asIndex is [toIndex].
	anyNumber = "@number"
	asIndex   = "@index"

	// maxExpression is in characters: a page of text.
	maxExpression = 4096
)

var language = sync.OnceValues(func() (*cel.Env, error) {
	same := func(v ref.Val) ref.Val { return v }
	anyType := cel.TypeParamType("T")
	unguarded := decls.DisableTypeGuards(true)
	return cel.NewEnv(
		cel.ParserExpressionSizeLimit(maxExpression),
		cel.Function(anyNumber,
			cel.Overload(anyNumber, []*cel.Type{cel.DynType}, cel.IntType, cel.UnaryBinding(same)), unguarded),
		cel.Function(asIndex,
			cel.Overload(asIndex, []*cel.Type{anyType}, anyType, cel.UnaryBinding(toIndex)), unguarded),
		cel.ASTValidators(cel.ValidateRegexLiterals(), cel.ValidateTimestampLiterals(), cel.ValidateDurationLiterals()),
	)
})

// An input is a column that a filter reads.
type input struct {
	name string
	// node is where the expression first names it.
	node int64
}

// An expression is a filter's syntax tree, with variables in place of columns.
type expression struct {
	text   string
	tree   *cel.Ast
	inputs []input
	// constants are the literals that are no ints. converts is true if it has a double() or uint().
	constants []ref.Val
	converts  bool
	// branches is true if it has an ||, which gives only one of two failures.
	branches bool
}

func parseExpression(text string) (e expression, err error) {
	env, err := language()
	if err != nil {
		return e, err
	}
	var issues *cel.Issues
	plain, literals := liftNumbers(text)
	e.text = text
	e.tree, issues = env.Parse(plain)
	if issues.Err() != nil {
		return e, describe(text, issues.Errors()[0])
	}
	factory := ast.NewExprFactory()
	variable := func(prefix, column string, node int64) ast.Expr {
		i := slices.IndexFunc(e.inputs, func(in input) bool { return strings.EqualFold(in.name, column) })
		if i < 0 {
			i, e.inputs = len(e.inputs), append(e.inputs, input{column, node})
		}
		return factory.NewIdent(node, prefix+strconv.Itoa(i))
	}
	// Nodes that the rewriting adds need IDs that the parser has not used.
	spare := ast.MaxID(e.tree.NativeRep())
	ast.PreOrderVisit(e.tree.NativeRep().Expr(), ast.NewExprVisitor(func(node ast.Expr) {
		if column, wantNull, ok := nullTest(node); ok {
			test := variable(nullPrefix, column, node.ID())
			if !wantNull {
				spare++
				test = factory.NewCall(node.ID(), operators.LogicalNot, factory.NewIdent(spare, test.AsIdent()))
			}
			node.SetKindCase(test)
		} else if column, ok := columnOf(node); ok {
			node.SetKindCase(variable(valuePrefix, column, node.ID()))
		} else if isRow(node) || node.Kind() == ast.ComprehensionKind && node.AsComprehension().IterVar() == rowName {
			err = cmp.Or(err, e.errorAt(node.ID(), "row must be followed by a column, as in row.State"))
		}
		e.branches = e.branches || node.Kind() == ast.CallKind && node.AsCall().FunctionName() == operators.LogicalOr
	}))
	if err == nil {
		err = e.keepExact(literals, spare)
	}
	return e, err
}

// keepExact puts the lifted literals back, as constants, and lets all kinds of number
// stand where an int can. The IDs after spare are free.
func (e *expression) keepExact(literals map[int32]string, spare int64) (err error) {
	factory := ast.NewExprFactory()
	wrap := func(function string, node ast.Expr) {
		spare++
		inner := factory.NewUnspecifiedExpr(spare)
		inner.SetKindCase(node)
		e.copyPlace(node.ID(), spare)
		node.SetKindCase(factory.NewCall(node.ID(), function, inner))
	}
	ast.PostOrderVisit(e.tree.NativeRep().Expr(), ast.NewExprVisitor(func(node ast.Expr) {
		place, _ := e.tree.NativeRep().SourceInfo().GetOffsetRange(node.ID())
		if literal, lifted := literals[place.Start]; lifted && node.AsIdent() == "_" {
			value, ok := literalValue(literal)
			if !ok {
				err = cmp.Or(err, e.errorAt(node.ID(), "the number is too long"))
			}
			node.SetKindCase(factory.NewIdent(node.ID(), constantPrefix+strconv.Itoa(len(e.constants))))
			e.constants = append(e.constants, value)
		}
		switch call := node.AsCall(); call.FunctionName() {
		case overloads.TypeConvertDouble, overloads.TypeConvertUint:
			e.converts = true
			wrap(anyNumber, node)
		case operators.Index:
			if index := call.Args()[1]; index.Kind() != ast.LiteralKind {
				wrap(asIndex, index)
			}
		}
	}))
	return err
}

func (e *expression) copyPlace(from, to int64) {
	info := e.tree.NativeRep().SourceInfo()
	if place, found := info.GetOffsetRange(from); found {
		info.SetOffsetRange(to, place)
	}
}

func isRow(node ast.Expr) bool { return node.Kind() == ast.IdentKind && node.AsIdent() == rowName }

// columnOf recognises row.Name, and row['Name'] for names that CEL reserves.
func columnOf(node ast.Expr) (string, bool) {
	if node.Kind() == ast.SelectKind && isRow(node.AsSelect().Operand()) {
		return node.AsSelect().FieldName(), true
	}
	if node.Kind() != ast.CallKind || node.AsCall().FunctionName() != operators.Index ||
		!isRow(node.AsCall().Args()[0]) {
		return "", false
	}
	name, ok := node.AsCall().Args()[1].AsLiteral().(types.String)
	return string(name), ok
}

// nullTest recognises has(row.Name), and a column compared with the literal null.
func nullTest(node ast.Expr) (column string, wantNull, ok bool) {
	if node.Kind() == ast.SelectKind && node.AsSelect().IsTestOnly() {
		column, ok = columnOf(node)
		return column, false, ok
	}
	if node.Kind() != ast.CallKind {
		return "", false, false
	}
	if call := node.AsCall(); call.FunctionName() == operators.Equals || call.FunctionName() == operators.NotEquals {
		for i, operand := range call.Args() {
			column, ok = columnOf(operand)
			if ok && call.Args()[1-i].AsLiteral() == types.NullValue {
				return column, call.FunctionName() == operators.Equals, true
			}
		}
	}
	return "", false, false
}

func (e *expression) location(node int64) common.Location {
	return e.tree.NativeRep().SourceInfo().GetStartLocation(node)
}

func (e *expression) errorAt(node int64, message string) error {
	return describe(e.text, common.NewError(node, message, e.location(node)))
}

// describe gives a problem's place in words, and then marks it under its line.
func describe(text string, problem *common.Error) error {
	message := strings.TrimSuffix(problem.Message, " (in container '')")
	switch {
	case strings.HasPrefix(message, "undeclared reference"):
		message += "; write a column as row.Name, and text in quotes"
	case strings.HasPrefix(message, "Syntax error"):
		message += "; CEL has ==, &&, || and ! where SQL has =, AND, OR and NOT"
	}
	if problem.Location.Line() < 1 {
		return errors.New(message)
	}
	bare := common.NewError(problem.ExprID, "", problem.Location)
	_, marked, _ := strings.Cut(bare.ToDisplayString(common.NewTextSource(text)), "\n")
	return fmt.Errorf("%s: %s\n%s", describeLocation(problem.Location), message, marked)
}

func describeLocation(at common.Location) string {
	return fmt.Sprintf("line %d, column %d", at.Line(), at.Column()+1)
}
