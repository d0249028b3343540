// Package pipelinefile reads a pipeline file as people really save it, and
// says where and why one is wrong. Its errors never quote a URL or a header's
// value, since those are where secrets get pasted.
package pipelinefile

import (
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
	"github.com/dustin/go-humanize"
	"go.yaml.in/yaml/v4"

	"github.com/tideline-cdc/tideline"
)

const (
	// MaxBytes bounds a file, and the pipeline that it expands to. The pipeline
	// is a workflow's input, and Temporal warns of payloads above 256 KiB.
	MaxBytes = 256 << 10
	// maxDepth is three times the deepest valid nesting.
	maxDepth = 15
	// maxProblems is as many as a person reads at once.
	maxProblems = 10
)

// Template is the commented file that `tideline init` writes.
//
//go:embed template.yaml
var Template string

// An Error is one problem in a pipeline file. Parse joins those that it finds.
type Error struct {
	// Line counts from 1, and is 0 if the problem is on no one line.
	Line int
	// Field is a path such as "source.stream", or empty for the whole file.
	Field string
	Cause string
}

func (e *Error) Error() string {
	text := e.Cause
	if e.Field != "" {
		text = e.Field + ": " + text
	}
	if e.Line > 0 {
		text = fmt.Sprintf("line %d: %s", e.Line, text)
	}
	return text
}

// Parse reads and validates a pipeline in YAML or JSON, and fills in every
// default. A document that is one JSON string is read as that string's
// content. The JSON of the result parses to the same value.
func Parse(data []byte) (tideline.Pipeline, error) {
	root, err := readDocument(data)
	if err != nil {
		return tideline.Pipeline{}, err
	}
	return parseTree(root)
}

func parseTree(root *yaml.Node) (tideline.Pipeline, error) {
	var p tideline.Pipeline
	r := &reader{lines: map[string]int{}, budget: MaxBytes}
	r.decode(root, reflect.ValueOf(&p).Elem(), "")
	// A field that could not be read would be reported again as missing.
	if len(r.problems) == 0 {
		r.complete(&p)
	}
	if len(r.problems) > 0 {
		return tideline.Pipeline{}, r.err()
	}
	encoded, err := json.Marshal(p)
	if err != nil {
		return tideline.Pipeline{}, err
	}
	if len(encoded) > MaxBytes {
		return tideline.Pipeline{}, errTooLarge
	}
	return p, nil
}

var (
	sizeLimit   = humanize.IBytes(MaxBytes)
	errTooLarge = &Error{Cause: "the pipeline is larger than the limit of " + sizeLimit}
)

// A reader gathers the problems of one file.
type reader struct {
	// lines has the line of each field that was given a value.
	lines    map[string]int
	problems []*Error
	// budget is the bytes left to visit. Aliases spend it each time they are used.
	budget int
}

func (r *reader) failAt(line int, field, cause string, args ...any) {
	if len(r.problems) < maxProblems {
		r.problems = append(r.problems, &Error{Line: line, Field: field, Cause: fmt.Sprintf(cause, args...)})
	}
}

// fail reports a problem on the field's line or, if it is absent, its section's.
func (r *reader) fail(field, cause string, args ...any) {
	line, given := r.lines[field]
	if !given {
		section, _, _ := strings.Cut(field, ".")
		line = r.lines[section]
	}
	r.failAt(line, field, cause, args...)
}

func (r *reader) given(field string) bool {
	_, ok := r.lines[field]
	return ok
}

func (r *reader) err() error {
	slices.SortStableFunc(r.problems, func(a, b *Error) int { return a.Line - b.Line })
	var all []error
	for _, problem := range r.problems {
		all = append(all, problem)
	}
	return errors.Join(all...)
}

var pipelineName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$`)

// ValidateName checks a pipeline's name, which goes into workflow IDs, metric
// labels and command lines.
func ValidateName(name string) error {
	if !pipelineName.MatchString(name) {
		return errors.New("a pipeline's name is 1 to 100 letters, digits, " +
			"dots, dashes and underscores, and starts with a letter or digit")
	}
	return nil
}

// Nearest returns the candidate that name most likely misspells, if one is close.
func Nearest(name string, candidates []string) (string, bool) {
	const shortestPart = 3
	name = fold(name)
	best, least := "", -1
	for _, candidate := range candidates {
		folded := fold(candidate)
		if len(name) > 2*len(folded)+shortestPart {
			continue
		}
		distance := levenshtein.ComputeDistance(name, folded)
		partOf := min(len(name), len(folded)) >= shortestPart &&
			(strings.Contains(folded, name) || strings.Contains(name, folded))
		misspelt := distance <= max(2, len(folded)/3) && distance < len(folded)
		if (partOf || misspelt) && (least < 0 || distance < least) {
			best, least = candidate, distance
		}
	}
	return best, least >= 0
}

var separators = strings.NewReplacer("_", "", "-", "", " ", "", "/", "")

// fold makes camelCase, snake_case, kebab-case and capitals compare equal.
func fold(name string) string { return separators.Replace(strings.ToLower(trim(name))) }

// match returns the one of names that text spells in some style.
func match(text string, names []string) (string, bool) {
	folded := fold(text)
	i := slices.IndexFunc(names, func(name string) bool { return fold(name) == folded })
	if i < 0 {
		return "", false
	}
	return names[i], true
}

// suggest says what to write in place of name.
func suggest(name string, candidates []string) string {
	if nearest, ok := Nearest(name, candidates); ok {
		return fmt.Sprintf("did you mean %q?", nearest)
	}
	return "use one of " + strings.Join(candidates, ", ")
}
