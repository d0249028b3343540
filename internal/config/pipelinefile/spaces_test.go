package pipelinefile

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestANonBreakingSpaceNeverChangesWhichRowsMatch(t *testing.T) {
	const file = "source:\n  database: projects/p/instances/i/databases/shop\n" +
		"  stream: s\n  where:\n    T: CONDITION\nsink: {type: jsonl, path: out}\n"
	parse := func(condition string) (string, error) {
		p, err := Parse([]byte(strings.Replace(file, "CONDITION", strings.ReplaceAll(condition, "~", "\u00a0"), 1)))
		return p.Source.Where["T"], err
	}
	for _, condition := range []string{`row.City != 'New~York'`, `"row.City != 'New~York'"`, `row.City != "New~York"`} {
		_, err := parse(condition)
		require.ErrorContains(t, err, "line 5: source.where: a quoted text has a non-breaking space", condition)
	}
	asInput, err := json.Marshal(strings.Replace(file, "CONDITION", "row.City != 'New\u00a0York'", 1))
	require.NoError(t, err)
	_, err = Parse(asInput)
	require.ErrorContains(t, err, "a quoted text has a non-breaking space", "the file is given as one JSON string")

	for _, condition := range []string{`row.A~==~'a'~&&~row.B~==~'b'`, `"row.A~==~'a'~&&~row.B~==~'b'"`} {
		got, err := parse(condition)
		require.NoError(t, err, condition)
		require.Equal(t, `row.A == 'a' && row.B == 'b'`, got)
	}
}
