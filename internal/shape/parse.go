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

	"github.com/tideline-cdc/tideline"
)

const (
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

// A subject is what an expression is about.
type subject bool

const ofRows, ofEvents subject = false, true

// A side says where an input comes from, in the words of an expression.
type side string

const (
	afterIt  side = "row"
	beforeIt side = "old"
	aboutIt  side = "transaction"
)

// The inputs that are about an event. The first stands alone.
const opName, tagName, systemName = "op", "tag", "system"

// An input is a column that a filter reads, or a fact about an event.
type input struct {
	side side
	name string
	// node is where the expression first names it.
	node int64
}

func (in input) is(other input) bool {
	return in.side == other.side && strings.EqualFold(in.name, other.name)
}

// An expression is a filter's syntax tree, with variables in place of columns.
type expression struct {
	text    string
	subject subject
	tree    *cel.Ast
	inputs  []input
	// constants are the literals that are no ints. converts is true if it has a double() or uint().
	constants []ref.Val
	converts  bool
	// branches is true if it has an ||, which gives only one of two failures.
	branches bool
}

func parseExpression(text string, of subject) (e expression, err error) {
	env, err := language()
	if err != nil {
		return e, err
	}
	var issues *cel.Issues
	plain, literals := liftNumbers(text)
	e.text = text
	e.subject = of
	e.tree, issues = env.Parse(plain)
	if issues.Err() != nil {
		return e, describe(text, issues.Errors()[0])
	}
	factory := ast.NewExprFactory()
	variable := func(prefix string, in input) ast.Expr {
		i := slices.IndexFunc(e.inputs, in.is)
		if i < 0 {
			i, e.inputs = len(e.inputs), append(e.inputs, in)
		}
		return factory.NewIdent(in.node, prefix+strconv.Itoa(i))
	}
	// Nodes that the rewriting adds need IDs that the parser has not used.
	spare := ast.MaxID(e.tree.NativeRep())
	ast.PreOrderVisit(e.tree.NativeRep().Expr(), ast.NewExprVisitor(func(node ast.Expr) {
		err = cmp.Or(err, e.checkOperation(node))
		if in, wantNull, ok := e.nullTest(node); ok {
			in.node = node.ID()
			test := variable(nullPrefix, in)
			if !wantNull {
				spare++
				test = factory.NewCall(node.ID(), operators.LogicalNot, factory.NewIdent(spare, test.AsIdent()))
			}
			node.SetKindCase(test)
		} else if in, ok := e.inputOf(node); ok {
			node.SetKindCase(variable(valuePrefix, in))
		} else if misuse := e.misuse(node); misuse != "" {
			err = cmp.Or(err, e.errorAt(node.ID(), misuse))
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

// isSide reports whether a name has members in this expression.
func (e *expression) isSide(name string) bool {
	return side(name) == afterIt || e.subject == ofEvents && (side(name) == beforeIt || side(name) == aboutIt)
}

// inputOf recognises row.Name, and row['Name'] for names that CEL reserves. In an
// expression of events it does the same for old, and knows op and the transaction's members.
func (e *expression) inputOf(node ast.Expr) (in input, ok bool) {
	switch call := node.AsCall(); {
	case e.subject == ofEvents && node.AsIdent() == opName:
		return input{aboutIt, opName, node.ID()}, true
	case node.Kind() == ast.SelectKind:
		in = input{side(node.AsSelect().Operand().AsIdent()), node.AsSelect().FieldName(), node.ID()}
	case call.FunctionName() == operators.Index:
		name, isText := call.Args()[1].AsLiteral().(types.String)
		if !isText {
			return in, false
		}
		in = input{side(call.Args()[0].AsIdent()), string(name), node.ID()}
	}
	return in, e.isSide(string(in.side)) && (in.side != aboutIt || in.name == tagName || in.name == systemName)
}

// misuse says what is wrong with a node that has one of the given names, and is no input.
func (e *expression) misuse(node ast.Expr) string {
	name := node.AsIdent()
	if node.Kind() == ast.ComprehensionKind {
		name = node.AsComprehension().IterVar()
	}
	switch {
	case e.subject == ofEvents && name == opName:
		return "op is the event's operation; give the variable another name"
	case !e.isSide(name):
		return ""
	case side(name) == aboutIt:
		return "transaction has only tag and system, as in transaction.tag"
	default:
		return fmt.Sprintf("%s must be followed by a column, as in %[1]s.State", name)
	}
}

// nullTest recognises has(row.Name), and a column compared with the literal null.
func (e *expression) nullTest(node ast.Expr) (in input, wantNull, ok bool) {
	if node.Kind() == ast.SelectKind && node.AsSelect().IsTestOnly() {
		in, ok = e.inputOf(node)
		return in, false, ok
	}
	if call := node.AsCall(); call.FunctionName() == operators.Equals || call.FunctionName() == operators.NotEquals {
		for i, operand := range call.Args() {
			in, ok = e.inputOf(operand)
			if ok && call.Args()[1-i].AsLiteral() == types.NullValue {
				return in, call.FunctionName() == operators.Equals, true
			}
		}
	}
	return in, false, false
}

// checkOperation refuses a comparison of op with a text that is no operation, which would never match.
func (e *expression) checkOperation(node ast.Expr) error {
	call := node.AsCall()
	isTest := slices.Contains([]string{operators.Equals, operators.NotEquals, operators.In}, call.FunctionName())
	isOp := func(operand ast.Expr) bool { return operand.AsIdent() == opName }
	if e.subject != ofEvents || !isTest || !slices.ContainsFunc(call.Args(), isOp) {
		return nil
	}
	for _, operand := range slices.Concat(call.Args(), call.Args()[1].AsList().Elements()) {
		text, isText := operand.AsLiteral().(types.String)
		ops := []tideline.Op{tideline.Insert, tideline.Update, tideline.Delete}
		if isText && !slices.Contains(ops, tideline.Op(text)) {
			return e.errorAt(operand.ID(), "op is 'insert', 'update' or 'delete', in lower case")
		}
	}
	return nil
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
