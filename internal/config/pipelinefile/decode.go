package pipelinefile

import (
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"go.yaml.in/yaml/v4"

	"github.com/tideline-cdc/tideline"
)

const (
	optionsPrefix = "sink.options."
	wherePrefix   = "source.where."
)

var (
	// choices are the values of the types that have only a few.
	choices = map[reflect.Type][]string{
		reflect.TypeFor[tideline.Sequencing](): {
			string(tideline.SequencingAuto),
			string(tideline.SequencingWorkflow),
			string(tideline.SequencingExpress),
			string(tideline.SequencingTransaction),
		},
		reflect.TypeFor[tideline.BadChangePolicy](): {string(tideline.Hold), string(tideline.DeadLetter)},
		reflect.TypeFor[tideline.BackfillPolicy]():  {string(tideline.BackfillsAuto), string(tideline.BackfillsManual)},
		reflect.TypeFor[tideline.Mask](): {
			string(tideline.MaskRedact), string(tideline.MaskHash), string(tideline.MaskPass),
		},
		reflect.TypeFor[tideline.NewColumnPolicy](): {
			string(tideline.NewColumnsWithhold), string(tideline.NewColumnsPass),
		},
		reflect.TypeFor[tideline.Naming](): {string(tideline.NamingSnakeCase), string(tideline.NamingLower)},
		reflect.TypeFor[tideline.Priority](): {
			string(tideline.PriorityLow), string(tideline.PriorityMedium), string(tideline.PriorityHigh),
		},
	}
	// quotable is a name that is safe to show. A slip of the colon can turn a
	// whole URL into a field's name.
	quotable = regexp.MustCompile(`^[\pL\pN_$. -]{1,64}$`)
)

// decode stores node in target. The type, not the tree, drives the recursion,
// so an alias that contains itself ends with a mismatch.
func (r *reader) decode(node *yaml.Node, target reflect.Value, field string) {
	node = r.visit(node)
	if node == nil || isNull(node) {
		return
	}
	switch kind := target.Kind(); {
	case node.Style&yaml.TaggedStyle != 0 && (!strings.HasPrefix(node.Tag, "!!") || node.Tag == "!!binary"):
		r.failAt(node.Line, field, "YAML tags are not supported; put a value that starts with ! in quotes")
	case kind == reflect.Pointer:
		target.Set(reflect.New(target.Type().Elem()))
		r.decode(node, target.Elem(), field)
	case kind == reflect.Slice:
		r.decodeList(node, target, field)
	case kind == reflect.Map, kind == reflect.Struct && target.Type() != reflect.TypeFor[tideline.Moment]():
		r.decodeSection(node, target, field)
	case node.Kind != yaml.ScalarNode:
		r.failAt(node.Line, field, "want a single value, not a list or a section")
	case strings.HasPrefix(field, optionsPrefix):
		target.SetString(node.Value) // only the user's own sink knows what matters in it
	case strings.HasPrefix(field, wherePrefix) && node.Tag == bareTag:
		r.failAt(node.Line, field,
			"YAML drops this !, which would reverse the condition; put the whole condition in quotes")
	case strings.HasPrefix(field, wherePrefix):
		target.SetString(trim(node.Value)) // an expression may run over several lines
	default:
		if err := decodeValue(trim(node.Value), target); err != nil {
			r.failAt(node.Line, field, "%v", err)
		}
	}
}

// visit follows an alias, and returns nil once the budget is spent.
func (r *reader) visit(node *yaml.Node) *yaml.Node {
	if r.budget < 0 {
		return nil
	}
	if node.Kind == yaml.AliasNode {
		node = node.Alias
	}
	r.budget -= len(node.Value) + 1
	if r.budget < 0 {
		r.failAt(node.Line, "", "aliases expand the pipeline past the limit of %s", sizeLimit)
		return nil
	}
	return node
}

// decodeList also takes one name in place of a list of one.
func (r *reader) decodeList(node *yaml.Node, target reflect.Value, field string) {
	items := node.Content
	switch node.Kind {
	case yaml.ScalarNode:
		items = []*yaml.Node{node}
	case yaml.MappingNode:
		r.failAt(node.Line, field, "want a list of names, such as [A, B]")
		return
	}
	for i, item := range items {
		element := reflect.New(target.Type().Elem()).Elem()
		r.lines[itemField(field, i)] = item.Line
		r.decode(item, element, itemField(field, i))
		target.Set(reflect.Append(target, element))
	}
}

func itemField(field string, i int) string { return fmt.Sprintf("%s[%d]", field, i) }

// decodeSection fills a struct or a map.
func (r *reader) decodeSection(node *yaml.Node, target reflect.Value, field string) {
	isMap := target.Kind() == reflect.Map
	if node.Kind != yaml.MappingNode {
		want := "lines of `name: value`"
		if !isMap {
			want += ", with a space after the colon, for the fields " + strings.Join(fieldNames(target.Type()), ", ")
		}
		r.failAt(node.Line, field, "want %s", want)
		return
	}
	seen := map[string]int{}
	for pair := range slices.Chunk(node.Content, 2) {
		key, value := r.visit(pair[0]), pair[1]
		if key == nil {
			return
		}
		name, ok := r.entryName(key, target.Type(), field)
		if !ok {
			continue
		}
		path, identity := entryField(field, name), name
		if !strings.HasPrefix(path, optionsPrefix) {
			identity = strings.ToLower(name) // as Spanner and HTTP compare names
		}
		if first, repeated := seen[identity]; repeated {
			r.failAt(key.Line, path, "given twice; the first is on line %d", first)
			continue
		}
		seen[identity] = key.Line
		if isMap || !isBlank(value) {
			r.lines[path] = key.Line
		}
		if isMap {
			r.decodeEntry(value, target, name, path)
		} else {
			r.decode(value, target.Field(slices.Index(fieldNames(target.Type()), name)), path)
		}
	}
}

// isBlank reports whether a field was left to its default.
func isBlank(node *yaml.Node) bool {
	if node.Kind == yaml.AliasNode {
		node = node.Alias
	}
	return isNull(node) || node.Kind == yaml.ScalarNode && trim(node.Value) == ""
}

func (r *reader) decodeEntry(value *yaml.Node, target reflect.Value, name, field string) {
	element := reflect.New(target.Type().Elem()).Elem()
	r.decode(value, element, field)
	if target.IsNil() {
		target.Set(reflect.MakeMap(target.Type()))
	}
	target.SetMapIndex(reflect.ValueOf(name), element)
}

// entryName returns a map's key, or the proper spelling of a struct's field.
func (r *reader) entryName(key *yaml.Node, section reflect.Type, field string) (string, bool) {
	name := trim(key.Value)
	switch {
	case key.Kind != yaml.ScalarNode || name == "":
		r.failAt(key.Line, field, "a name is missing before the colon")
	case name == "<<":
		r.failAt(key.Line, field, "YAML merge keys are not supported; write the fields out")
	case section.Kind() == reflect.Map:
		return name, true
	case field == "" && name == "$schema": // for editors
	default:
		if proper, ok := match(name, fieldNames(section)); ok {
			return proper, true
		}
		r.failAt(key.Line, entryField(field, name), "unknown field; %s", advise(name, section))
	}
	return "", false
}

// advise names the field that was meant, which may be in another section.
func advise(name string, section reflect.Type) string {
	if strings.Contains(name, ":") {
		return "put a space after the colon"
	}
	var places []string
	pipeline := reflect.TypeFor[tideline.Pipeline]()
	for i, top := range fieldNames(pipeline) {
		if fold(top) == fold(name) {
			places = append(places, "at the top level")
		}
		if inner := pipeline.Field(i).Type; inner.Kind() == reflect.Struct {
			if _, ok := match(name, fieldNames(inner)); ok {
				places = append(places, "under "+top)
			}
		}
	}
	if _, near := Nearest(name, fieldNames(section)); len(places) > 0 && !near {
		return "it belongs " + strings.Join(places, " or ") + ", so check the indentation"
	}
	return suggest(name, fieldNames(section))
}

func entryField(section, name string) string {
	if !quotable.MatchString(name) {
		name = "(name not shown)"
	}
	if section == "" {
		return name
	}
	return section + "." + name
}

// fieldNames returns a struct's JSON names, in the order of its fields.
func fieldNames(t reflect.Type) []string {
	names := make([]string, t.NumField())
	for i := range names {
		names[i], _, _ = strings.Cut(t.Field(i).Tag.Get("json"), ",")
	}
	return names
}

func decodeValue(text string, target reflect.Value) error {
	if strings.ContainsFunc(text, unicode.IsControl) {
		return errors.New("the value holds a line break, tab or other control character")
	}
	if strings.TrimLeft(text, "“”„‘’") != text {
		return errors.New(`the value is in curly quotes; use " or none`)
	}
	if text == "" {
		return nil
	}
	var err error
	switch value := target.Addr().Interface().(type) {
	case *string:
		*value = text
	case *bool:
		*value, err = parseBool(text)
	case *int:
		*value, err = parseCount(text)
	case *int64:
		*value, err = parseSize(text)
	case *tideline.Duration:
		*value, err = parseDuration(text)
	case *tideline.Moment:
		*value, err = ParseMoment(text)
	default:
		choice, ok := match(text, choices[target.Type()])
		if !ok {
			return errors.New("unknown value; " + suggest(text, choices[target.Type()]))
		}
		target.SetString(choice)
	}
	return err
}
