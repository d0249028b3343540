package pipelinefile

import (
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/config/secret"
)

// variablesField can turn expansion off. It is no part of a pipeline, so a
// worker refuses it as unknown.
const variablesField = "variables"

var (
	// reference is an escape, or ${ with all that may be meant as a name.
	reference    = regexp.MustCompile(`\$\$\{|\$\{[^}]*\}?`)
	variableName = regexp.MustCompile(`^\$\{([A-Za-z_][A-Za-z0-9_]{0,127})\}$`)
)

// An Environment looks a variable up, as [os.LookupEnv] does.
type Environment func(name string) (string, bool)

// Expand is Parse for a file in which ${NAME} in a value stands for a variable.
// Only the command line may call it: on a worker, it would give the environment
// to whoever can start a workflow.
func Expand(data []byte, env Environment) (tideline.Pipeline, error) {
	root, err := readDocument(data)
	if err != nil {
		return tideline.Pipeline{}, err
	}
	wanted, err := takeVariablesField(root)
	if err != nil {
		return tideline.Pipeline{}, err
	}
	var values []fieldValue
	if wanted {
		collectReferences(root, "", &values)
	}
	r := &reader{budget: MaxBytes}
	for _, value := range values {
		r.expand(value, env)
	}
	if len(r.problems) > 0 {
		return tideline.Pipeline{}, r.err()
	}
	return parseTree(root)
}

func takeVariablesField(root *yaml.Node) (wanted bool, err error) {
	for i := 0; root.Kind == yaml.MappingNode && i < len(root.Content); i += 2 {
		if key, value := root.Content[i], root.Content[i+1]; key.Value == variablesField {
			wanted, err = parseBool(trim(value.Value))
			if err != nil {
				return false, &Error{Line: key.Line, Field: variablesField, Cause: err.Error()}
			}
			root.Content = slices.Delete(root.Content, i, i+2)
			return wanted, nil
		}
	}
	return true, nil
}

type fieldValue struct {
	field string
	node  *yaml.Node
}

// collectReferences follows no alias, so it finds each value once.
func collectReferences(node *yaml.Node, field string, found *[]fieldValue) {
	switch node.Kind {
	case yaml.ScalarNode:
		if strings.Contains(node.Value, "${") {
			*found = append(*found, fieldValue{field, node})
		}
	case yaml.SequenceNode:
		for i, item := range node.Content {
			collectReferences(item, itemField(field, i), found)
		}
	case yaml.MappingNode:
		for pair := range slices.Chunk(node.Content, 2) {
			if field != "" || pair[0].Value != "$schema" { // which is the editor's
				collectReferences(pair[1], entryField(field, pair[0].Value), found)
			}
		}
	}
}

// expand works on the parsed value, so a variable cannot add a field, and what
// it holds is not expanded again.
func (r *reader) expand(value fieldValue, env Environment) {
	fail := func(cause string, args ...any) string {
		r.failAt(value.node.Line, value.field, cause, args...)
		return ""
	}
	value.node.Value = reference.ReplaceAllStringFunc(value.node.Value, func(written string) string {
		if written == "$${" {
			return "${"
		}
		parts := variableName.FindStringSubmatch(written)
		if parts == nil {
			return fail("write a variable as ${NAME}, with no default, or $${ for the text ${")
		}
		name := parts[1]
		if strings.HasPrefix(name, secret.Prefix) || name == "TEMPORAL_API_KEY" ||
			strings.HasPrefix(name, "TEMPORAL_TLS_") {
			return fail("%s is a secret, and its value would be stored in Temporal", name)
		}
		text, set := env(name)
		// An empty value would select the field's default, such as every table.
		if !set || text == "" {
			return fail("the variable %s is not set, or is empty; "+
				"for the text itself write $${, or set `variables: false`", name)
		}
		r.budget -= len(text)
		if r.budget < 0 {
			return fail("variables expand the pipeline past the limit of %s", sizeLimit)
		}
		return text
	})
}
