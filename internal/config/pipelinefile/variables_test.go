package pipelinefile_test

import (
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/config/pipelinefile"
)

const (
	literalSource  = "source: {database: projects/p/instances/i/databases/d, stream: S}\n"
	variableSource = "source:\n  database: projects/${PROJECT}/instances/i/databases/d\n  stream: S\n"
)

func someVariables(name string) (string, bool) {
	value, set := map[string]string{
		"PROJECT": "shop", "PAUSE": "7s", "TABLE": "Orders", "EMPTY": "", "LARGE": strings.Repeat("x", 100<<10),
		"ODD": "a\"\nsequencing: express # ${PROJECT}", "TIDELINE_SECRET_KEY": "hunter2", "TEMPORAL_API_KEY": "hunter2",
	}[name]
	return value, set
}

func TestVariablesFillValuesAndStayText(t *testing.T) {
	p, err := pipelinefile.Expand([]byte(variableSource+`  tables: {include: ["${TABLE}"]} # ${UNSET}
resumeDuration: ${PAUSE}
sink:
  type: mine
  options:
    odd: &odd ${ODD}
    again: *odd
    kept: $PROJECT $$ $${PROJECT}
`), someVariables)
	require.NoError(t, err)
	odd, _ := someVariables("ODD")
	require.Equal(t, "projects/shop/instances/i/databases/d", p.Source.Database)
	require.Equal(t, []string{"Orders"}, p.Source.Tables.Include)
	require.Equal(t, tideline.Duration(7*time.Second), p.ResumeDuration)
	require.Equal(t, tideline.SequencingAuto, p.Sequencing)
	require.Equal(t, map[string]string{"odd": odd, "again": odd, "kept": "$PROJECT $$ ${PROJECT}"}, p.Sink.Options)

	t.Setenv("PROJECT", "the-workers-own")
	input, err := json.Marshal(p)
	require.NoError(t, err)
	onWorker, err := pipelinefile.Parse(input)
	require.NoError(t, err)
	require.Equal(t, p, onWorker)
	_, err = pipelinefile.Parse([]byte("variables: true\n" + literalSource + "sink: {type: jsonl, path: '${PROJECT}'}"))
	require.ErrorContains(t, err, "variables: unknown field", "a worker cannot be asked to expand")
}

func TestVariablesExpandUnlessTheFileSaysNoAndNeverOnAWorker(t *testing.T) {
	const file = literalSource + "sink: {type: jsonl, path: '${TABLE}.jsonl'}"
	for first, path := range map[string]string{
		"": "Orders.jsonl", "variables: true": "Orders.jsonl", "variables: false": "${TABLE}.jsonl",
	} {
		p, err := pipelinefile.Expand([]byte(first+"\n"+file), someVariables)
		require.NoError(t, err)
		require.Equal(t, path, p.Sink.Path)
	}
	t.Setenv("TABLE", "the-workers-own")
	onWorker, err := pipelinefile.Parse([]byte(file))
	require.NoError(t, err)
	require.Equal(t, "${TABLE}.jsonl", onWorker.Sink.Path)
}

func TestAVariableThatCannotBeUsedIsNamed(t *testing.T) {
	for value, cause := range map[string]string{
		"${UNSET}": "UNSET is not set", "${EMPTY}": "EMPTY is not set, or is empty",
		"${UNSET:-hunter2}": "with no default", "${PROJECT": "as ${NAME}", "${}": "as ${NAME}",
		"${TIDELINE_SECRET_KEY}": "would be stored in Temporal", "${TEMPORAL_API_KEY}": "would be stored in Temporal",
		"${LARGE}${LARGE}${LARGE}": "past the limit",
	} {
		_, err := pipelinefile.Expand([]byte(variableSource+"sink:\n  type: jsonl\n  path: "+value), someVariables)
		require.ErrorContains(t, err, "line 6: sink.path: ", value)
		require.ErrorContains(t, err, cause)
		require.NotContains(t, err.Error(), "hunter2")
	}
}

func FuzzExpandKeepsWhatAFileMeant(f *testing.F) {
	f.Add(literalSource + "sink: {type: mine, options: {a: '$TABLE $$ {$}'}}")
	f.Add(literalSource + "sink: {type: mine, options: {a: '${TABLE} $${ ${'}}")
	f.Add("variables: true\n" + variableSource + "sink: {type: jsonl, path: x}")
	f.Fuzz(func(t *testing.T, file string) {
		expanded, err := pipelinefile.Expand([]byte(file), someVariables)
		written, invalid := pipelinefile.Parse([]byte(file))
		text, _ := json.Marshal(written) // as it was parsed from text, it marshals
		if invalid == nil && !strings.Contains(file+string(text), "${") {
			require.NoError(t, err)
			require.Equal(t, written, expanded)
		}
	})
}
