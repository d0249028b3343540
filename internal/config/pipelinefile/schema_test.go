package pipelinefile

import (
	"encoding/json"
	"maps"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v4"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	_ "github.com/tideline-cdc/tideline/sinks"
)

func compileSchema(t *testing.T) *jsonschema.Schema {
	t.Helper()
	schema, err := jsonschema.NewCompiler().Compile("../../../pipeline.schema.json")
	require.NoError(t, err)
	return schema
}

// asJSON returns a YAML file as an editor's validator sees it.
func asJSON(t *testing.T, text string) any {
	t.Helper()
	var tree any
	require.NoError(t, yaml.Unmarshal([]byte(text), &tree))
	encoded, err := json.Marshal(tree)
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(encoded, &tree))
	return tree
}

func TestTheSchemaHasEveryFieldWithItsChoicesAndDefault(t *testing.T) {
	root := compileSchema(t)
	delete(root.Properties, "$schema")
	delete(root.Properties, "variables") // it is about the file, and no part of the pipeline
	requireInStep(t, root, reflect.ValueOf(mustParse(t, minimal)), "")
}

func requireInStep(t *testing.T, schema *jsonschema.Schema, value reflect.Value, field string) {
	if schema.Default != nil {
		text, err := json.Marshal(*schema.Default)
		require.NoError(t, err)
		stated := reflect.New(value.Type()).Elem()
		require.NoError(t, decodeValue(strings.Trim(string(text), `"`), stated), field)
		require.Equal(t, value.Interface(), stated.Interface(), field)
	}
	if schema.Ref != nil {
		schema = schema.Ref
	}
	switch kind := value.Kind(); {
	case choices[value.Type()] != nil:
		require.ElementsMatch(t, choices[value.Type()], schema.Enum.Values, field)
	case kind == reflect.Map:
		requireInStep(t, schema.AdditionalProperties.(*jsonschema.Schema), reflect.Zero(value.Type().Elem()), field)
	case kind == reflect.Struct && value.Type() != reflect.TypeFor[tideline.Moment]():
		names := fieldNames(value.Type())
		require.ElementsMatch(t, names, slices.Collect(maps.Keys(schema.Properties)), field)
		require.Equal(t, false, schema.AdditionalProperties, field)
		for i, name := range names {
			require.NotEmpty(t, schema.Properties[name].Description, name)
			requireInStep(t, schema.Properties[name], value.Field(i), entryField(field, name))
		}
	}
}

func TestTheSchemaGivesEachSinkItsOwnFields(t *testing.T) {
	variants := compileSchema(t).Properties["sink"].OneOf
	require.Len(t, variants, len(builtin.Types())+1)
	for i, sinkType := range builtin.Types() {
		driver, _ := builtin.ByType(sinkType)
		require.Equal(t, driver.Type, *variants[i].Properties["type"].Const)
		require.ElementsMatch(t, append([]string{"type", "timeout"}, driver.Fields...),
			variants[i].PropertyNames.Enum.Values)
	}
}

func TestTheSchemaAndTheParserAgree(t *testing.T) {
	schema := compileSchema(t)
	for _, text := range validFiles() {
		filled, err := json.Marshal(mustParse(t, text))
		require.NoError(t, err)
		assert.NoError(t, schema.Validate(asJSON(t, text)))
		assert.NoError(t, schema.Validate(asJSON(t, string(filled))))
	}
	for _, text := range []string{
		source, minimal + "extra: 1", minimal + "resumeDuration: 5",
		minimal + "name: a/b", minimal + "limits: {heldKeys: 0}",
		minimal + "  topic: projects/p/topics/t", withSink("{type: webhook}"), withSink("{type: mine, path: a}"),
	} {
		_, err := Parse([]byte(text))
		assert.Error(t, err, text)
		assert.Error(t, schema.Validate(asJSON(t, text)), text)
	}
}

func TestTheReferenceNamesEveryFieldAndItsExamplesParse(t *testing.T) {
	page, err := os.ReadFile("../../../docs/reference/pipeline-file.md")
	require.NoError(t, err)
	for name, section := range compileSchema(t).Properties {
		names := slices.Collect(maps.Keys(section.Properties))
		if len(names) == 0 {
			names = []string{name}
		}
		for _, name := range names {
			assert.Regexp(t, "[`.]"+regexp.QuoteMeta(name)+"`", string(page))
		}
	}
	shaping, err := os.ReadFile("../../../docs/reference/shaping.md")
	require.NoError(t, err)
	examples := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllSubmatch(append(page, shaping...), -1)
	require.NotEmpty(t, examples)
	for _, example := range examples {
		p, err := Expand(example[1], func(string) (string, bool) { return "my-project", true })
		require.NoError(t, err)
		require.NoError(t, shape.New(p.Source, nil).Err())
	}
}
