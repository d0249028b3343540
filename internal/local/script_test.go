package local

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/schema"
)

func TestOnlyABareSemicolonEndsAStatement(t *testing.T) {
	require.Equal(t, []statement{
		{`A ';\';' ";" ` + "`;`", 2}, {"B '''it's;\n--''' \"\"\";\"\"\"", 4}, {"C   D", 7},
	}, statements("-- it's;\nA ';\\';' \";\" `;`; /* ;\n*/ ;\nB '''it's;\n--''' \"\"\";\"\"\";\r\n# ;\nC /**/ D",
		schema.GoogleSQL))
	require.Equal(t, []statement{{`A '\' ''';' "#;"`, 1}, {`B $$;$$ E'\';' # 1`, 2}},
		statements("A '\\' ''';' \"#;\"; -- ;\nB $$;$$ E'\\';' # 1;\n", schema.PostgreSQL))
}

func FuzzStatementsStartOnTheirLines(f *testing.F) {
	f.Add("a; /* \n */ b '\n;'; -- c\n d")
	f.Fuzz(func(t *testing.T, script string) {
		lines := strings.Split(script, "\n")
		for dialect := range tokens {
			for _, s := range statements(script, dialect) {
				require.Contains(t, lines[s.line-1], s.sql[:1])
			}
		}
	})
}
