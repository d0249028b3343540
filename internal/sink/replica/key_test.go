package replica

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tideline-cdc/tideline"
)

func TestEveryKeyDecodesToItselfAndIsAValidID(t *testing.T) {
	pair := []tideline.Column{{Name: "A", Type: "STRING"}, {Name: "B", Type: "STRING"}}
	rapid.Check(t, func(t *rapid.T) {
		columns := pair[:rapid.IntRange(0, 2).Draw(t, "parts")]
		key := tideline.Key{}
		for _, column := range columns {
			part := Cell{Column: column, Value: Null}
			if rapid.IntRange(0, 4).Draw(t, "null") > 0 {
				part.Value = FromText(column.Type,
					rapid.StringMatching(`([%#/._\x00é"]|23|null|empty){0,4}`).Draw(t, "text"))
			}
			key = append(key, part)
		}
		path, err := EncodeKey(key)
		require.NoError(t, err)
		require.Regexp(t, `^[^._/][^/]*$`, path)
		decoded, err := DecodeKey(columns, path)
		require.NoError(t, err)
		require.Equal(t, key, decoded)
	})
}

func FuzzDecodeKeyAcceptsOnlyWhatEncodeKeyWrites(f *testing.F) {
	for _, seed := range []string{"a#1.5", "%null#NaN", "%zz#1", "a#1.50", "a", "a#1#2", "%61#1"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, path string) {
		key, err := DecodeKey([]tideline.Column{{Name: "A", Type: "STRING"}, {Name: "B", Type: "FLOAT64"}}, path)
		if err != nil {
			return
		}
		require.Len(t, key, 2)
		require.True(t, json.Valid([]byte(key.String())))
		again, err := EncodeKey(key)
		require.NoError(t, err)
		require.Equal(t, path, again)
	})
}

func FuzzAParsedVersionSurvivesStorage(f *testing.F) {
	f.Add("2026-12-01T00:00:00.000000001Z a b")
	f.Add("2026-12-01T00:00:00Z")
	f.Fuzz(func(t *testing.T, text string) {
		version, err := ParseVersion(text)
		if year := version.Time.UTC().Year(); err != nil || year < 0 || year > 9999 {
			return
		}
		again, err := ParseVersion(version.String())
		require.NoError(t, err)
		require.True(t, version.Time.Equal(again.Time))
		require.Equal(t, version.Applied, again.Applied)
	})
}

func TestEqualIgnoresSpellingButNotValue(t *testing.T) {
	for _, c := range []struct {
		t              tideline.Type
		source, stored string
		equal          bool
	}{
		{"NUMERIC", `"1.50"`, `"1.5"`, true},
		{"NUMERIC", `"100"`, `"1"`, false},
		{"NUMERIC", `"-1"`, `"1"`, false},
		{"PG_NUMERIC", `"NaN"`, `"0"`, false},
		{"STRING", `"1.50"`, `"1.5"`, false},
		{"STRING", `"null"`, `null`, false},
		{"FLOAT64", `1e2`, `100`, true},
		{"JSON", `"{\"a\":1e2,\"b\":[]}"`, `"{\"b\": [], \"a\": 100.0}"`, true},
		{"JSON", `"[9007199254740993]"`, `"[9007199254740992]"`, false},
		{"JSON", `"[1e999999999]"`, `"[1e999999998]"`, false},
		{"JSON", `"{\"a\":{}}"`, `"{\"a\":[]}"`, false},
		{"TIMESTAMP", `"2026-12-01T00:00:00.000001999Z"`, `"2026-12-01T00:00:00.000001Z"`, true},
		{"TIMESTAMP", `"2026-12-01T00:00:00.000001999Z"`, `"2026-12-01T00:00:00.000002Z"`, false},
		{"ARRAY<INT64>", `["1",null]`, `["1"]`, false},
		{"ARRAY<INT64>", `[]`, `null`, false},
	} {
		require.Equal(t, c.equal, Equal(c.t, []byte(c.source), []byte(c.stored), time.Microsecond), "%+v", c)
	}
}
