package pipelinefile

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestJSONKeepsEveryCharacterOfAValue(t *testing.T) {
	pieces := rapid.OneOf(rapid.String(), rapid.SampledFrom([]string{
		" ", "\t", "\n", "\r", `\`, `"`, ":", "#", "//", "```", `\ud83d\ude00`, "😀",
		"\x7f", "\u0085", "\u009b", "\u00a0", "\u2028", "\u202f", "\ufeff", "\ufffe", "\uffff",
	}))
	pipeline := mustParse(t, withSink("{type: mine}"))
	rapid.Check(t, func(t *rapid.T) {
		var value string
		for _, piece := range rapid.SliceOf(pieces).Draw(t, "pieces") {
			value += piece
		}
		pipeline.Sink.Options = map[string]string{"a": value, "b": value}
		encoded, err := json.Marshal(pipeline)
		require.NoError(t, err)
		got, err := Parse(encoded)
		require.NoError(t, err)
		require.Equal(t, pipeline, got)
	})
}

func TestSlashesInAValueOfSeveralLinesAreNoComment(t *testing.T) {
	p := mustParse(t, source+"sink:\n  type: mine\n  options:\n    script: |\n      // kept\n      run()\n")
	require.Equal(t, "// kept\nrun()\n", p.Sink.Options["script"])
}
