package shape

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/cost"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/interpreter"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/jsonscan"
)

// maxCost bounds one evaluation, in CEL's units: about one for an operation or
// for ten characters scanned. It is Kubernetes' limit for one expression.
const maxCost = 1_000_000

var (
	errNull = errors.New("NULL")
	// null stands for NULL. As an error of CEL it spreads through every
	// operation but && and ||, which is SQL's rule. Having a node keeps CEL
	// from writing one into it.
	null = types.NewErrWithNodeID(-1, "%w", errNull)

	// unknown stands for a value that only the source has.
	unknown = types.NewErrWithNodeID(-1, "%w", errIncomplete)

	// errIncomplete is a change that does not hold the plain value of every input.
	errIncomplete = errors.New("the change lacks a column that the expression reads")
)

// A filter is one table's expression.
type filter struct {
	field, text string
	subject     subject
	inputs      []input
	// err is set if the text does not parse.
	err error

	// A column's type can change in mid-stream, so there is a program for each
	// list of the inputs' types.
	last     atomic.Pointer[program]
	mu       sync.Mutex
	programs []*program
}

type program struct {
	expression
	types []tideline.Type
	// tracing also records the value of every node. It is nil without branches.
	plain, tracing cel.Program
	err            error
}

func parse(field, text string, of subject) *filter {
	e, err := parseExpression(text, of)
	return &filter{field: field, text: text, subject: of, inputs: e.inputs, err: err}
}

// columns names those that it reads, perhaps twice. The filter may be nil.
func (f *filter) columns() (names []string) {
	for i := 0; f != nil && i < len(f.inputs); i++ {
		if f.inputs[i].side != aboutIt {
			names = append(names, f.inputs[i].name)
		}
	}
	return names
}

func (f *filter) program(inputs []tideline.Type) *program {
	if p := f.last.Load(); p != nil && slices.Equal(p.types, inputs) {
		return p
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	i := slices.IndexFunc(f.programs, func(p *program) bool { return slices.Equal(p.types, inputs) })
	if i < 0 {
		p := &program{types: slices.Clone(inputs)}
		p.err = p.compile(f.text, f.subject)
		i, f.programs = len(f.programs), append(f.programs, p)
	}
	f.last.Store(f.programs[i])
	return f.programs[i]
}

// compile parses anew, since checking a tree changes it.
func (p *program) compile(text string, of subject) (err error) {
	p.expression, err = parseExpression(text, of)
	if err != nil {
		return err
	}
	var variables []cel.EnvOption
	for i, t := range p.types {
		variables = append(variables, cel.Variable(valuePrefix+strconv.Itoa(i), celType(t)),
			cel.Variable(nullPrefix+strconv.Itoa(i), cel.BoolType))
	}
	for i, value := range p.constants {
		variables = append(variables, cel.Constant(constantPrefix+strconv.Itoa(i), cel.IntType, value))
	}
	env, _ := language() // parsing has used it
	env, err = env.Extend(variables...)
	if err != nil {
		return err
	}
	checked, issues := env.Check(p.tree)
	if issues.Err() != nil {
		return describe(text, issues.Errors()[0])
	}
	if result := checked.OutputType(); !result.IsAssignableType(cel.BoolType) {
		return p.errorAt(checked.NativeRep().Expr().ID(),
			fmt.Sprintf("the expression gives %s; want true or false", result))
	}
	estimate, err := env.EstimateCost(checked, anySize{})
	if err != nil {
		return err
	}
	if estimate.Min > maxCost {
		return fmt.Errorf("the expression costs at least %d steps for each row, and the limit is %d",
			estimate.Min, maxCost)
	}
	options := []cel.ProgramOption{cel.OptimizeRegex(interpreter.MatchesRegexOptimization)}
	if len(p.constants) > 0 || p.converts || slices.ContainsFunc(p.types, hasFractions) {
		// CEL's own are exact for ints, and faster
		options = append(options, cel.CustomDecoratorV2(withExactOperators))
	}
	if estimate.Max > maxCost { // counting is slow, and most expressions need none
		options = append(options, cel.CostLimit(maxCost))
	}
	p.plain, err = env.Program(checked, options...)
	if err == nil && p.branches {
		p.tracing, err = env.Program(checked, append(options, cel.EvalOptions(cel.OptTrackState))...)
	}
	return err
}

// anySize has CEL assume that a value can be of any size.
type anySize struct{}

func (anySize) EstimateSize(cost.AstNode) *cost.SizeEstimate { return nil }

func (anySize) EstimateCallCost(string, string, *cost.AstNode, []cost.AstNode) *cost.CallEstimate {
	return nil
}

// matches evaluates the filter on a change's key and on one side of its values.
func (f *filter) matches(w *work, c *tideline.Change, values tideline.Values) (bool, error) {
	n := len(f.inputs)
	w.types = slices.Grow(w.types[:0], n)[:n]
	w.values = slices.Grow(w.values[:0], n)[:n]
	w.keyOnly = true
	if f.err != nil {
		return false, f.err
	}
	for i, input := range f.inputs {
		w.types[i], w.values[i] = "", nil
		at := slices.IndexFunc(c.Key, func(part tideline.KeyPart) bool {
			return sameName(part.Name, input.name)
		})
		if at >= 0 {
			w.types[i], w.values[i] = c.Key[at].Type, c.Key[at].Value
			continue
		}
		w.keyOnly = false
		at = slices.IndexFunc(c.Columns, func(column tideline.Column) bool {
			return sameName(column.Name, input.name)
		})
		if at >= 0 {
			w.types[i] = c.Columns[at].Type
		}
	}
	if !w.keyOnly {
		if c.Partial { // even with every input, since a row that enters must arrive whole
			return false, errIncomplete
		}
		f.load(w, values)
	}
	for i, t := range w.types {
		if t == "" || w.values[i] == nil || strings.HasPrefix(string(t), maskedPrefix) {
			return false, errIncomplete
		}
	}
	return f.evaluate(w)
}

func sameName(a, b string) bool { return len(a) == len(b) && (a == b || strings.EqualFold(a, b)) }

// load takes the inputs that are among the values, and returns their number.
func (f *filter) load(w *work, values tideline.Values) (loaded int) {
	for name, value := range jsonscan.Members(values) {
		for i, input := range f.inputs {
			if len(name) == len(input.name) &&
				(string(name) == input.name || bytes.EqualFold(name, []byte(input.name))) {
				w.values[i] = value
				loaded++
			}
		}
		if loaded >= len(f.inputs) {
			break
		}
	}
	return loaded
}

// An evaluationError's cause may quote the values that the expression read.
type evaluationError struct {
	// where is a clause that holds no value, or is empty.
	where string
	cause error
}

func (e *evaluationError) Error() string { return e.cause.Error() }

func (f *filter) evaluate(w *work) (bool, error) {
	p := f.program(w.types)
	if p.err != nil {
		return false, p.err
	}
	w.converted = slices.Grow(w.converted[:0], len(w.values))[:len(w.values)]
	clear(w.converted)
	w.lacked = nil
	result, _, err := p.plain.Eval(w)
	if err != nil && w.lacked != nil {
		return false, w.lacked
	}
	if err == nil {
		if matches, ok := result.(types.Bool); ok || result == types.NullValue {
			return bool(matches), nil
		}
		err = errors.New("the expression gave neither true nor false")
	}
	if errors.Is(err, errNull) {
		err = p.hiddenFailure(w)
		if err == nil {
			return false, nil
		}
	}
	failure := &evaluationError{cause: err}
	if _, cancelled := errors.AsType[interpreter.EvalCancelledError](err); cancelled {
		failure.where = fmt.Sprintf(", at its limit of %d steps", maxCost)
	} else if at, ok := errors.AsType[*types.Err](err); ok && p.location(at.NodeID()).Line() > 0 {
		failure.where = ", at " + describeLocation(p.location(at.NodeID()))
	}
	return false, failure
}

// hiddenFailure finds the failure in `NULL || failure`, which might have been true.
func (p *program) hiddenFailure(w *work) error {
	if p.tracing == nil {
		return nil
	}
	_, details, _ := p.tracing.Eval(w) // its error is NULL again
	for _, node := range details.State().IDs() {
		value, _ := details.State().Value(node)
		if failure, ok := value.(*types.Err); ok && !errors.Is(failure, errNull) {
			return failure
		}
	}
	return nil
}

// ResolveName implements [interpreter.Activation].
func (w *work) ResolveName(name string) (any, bool) {
	if !strings.HasPrefix(name, valuePrefix) && !strings.HasPrefix(name, nullPrefix) {
		return nil, false
	}
	i, _ := strconv.Atoi(name[len(valuePrefix):]) // parsing wrote it
	if w.values[i] == nil {                       // `false && unknown` is still false
		w.lacked = cmp.Or(w.lacked, w.lacks[i])
		return unknown, true
	}
	if strings.HasPrefix(name, nullPrefix) {
		return types.Bool(isNull(w.values[i])), true
	}
	if w.converted[i] == nil {
		w.converted[i] = celValue(w.types[i], w.values[i])
	}
	return w.converted[i], true
}

// Parent implements [interpreter.Activation].
func (w *work) Parent() interpreter.Activation { return nil }
