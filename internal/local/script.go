package local

import (
	"regexp"
	"strings"

	"github.com/tideline-cdc/tideline/internal/schema"
)

// tokens match what can hide a semicolon, and the semicolon.
var tokens = map[schema.Dialect]*regexp.Regexp{
	schema.GoogleSQL: regexp.MustCompile(
		`(?s)'''(?:\\.|[^\\])*?'''|"""(?:\\.|[^\\])*?"""|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|` +
			"`(?:\\\\.|[^`\\\\])*`" + `|(?:--|#)[^\n]*|/\*.*?\*/|;`),
	schema.PostgreSQL: regexp.MustCompile(
		`(?s)\b[eE]'(?:\\.|''|[^'\\])*'|'[^']*'|"[^"]*"|\$\$.*?\$\$|--[^\n]*|/\*.*?\*/|;`),
}

var comment = regexp.MustCompile(`^(--|#|/\*)`)

type statement struct {
	sql string
	// line is where it starts in its script, counting from 1.
	line int
}

// statements splits a script, and drops its comments: Spanner's API takes one
// statement at a time.
func statements(script string, dialect schema.Dialect) (all []statement) {
	var text strings.Builder
	line, done := 1, 0
	finish := func() {
		written := text.String()
		if sql := strings.TrimSpace(written); sql != "" {
			all = append(all, statement{sql, line + strings.Count(written[:strings.Index(written, sql)], "\n")})
		}
		line += strings.Count(written, "\n")
		text.Reset()
	}
	for _, at := range tokens[dialect].FindAllStringIndex(script, -1) {
		text.WriteString(script[done:at[0]])
		done = at[1]
		switch token := script[at[0]:at[1]]; {
		case token == ";":
			finish()
		case comment.MatchString(token):
			text.WriteString(" " + strings.Repeat("\n", strings.Count(token, "\n")))
		default:
			text.WriteString(token)
		}
	}
	text.WriteString(script[done:])
	finish()
	return all
}

// blank puts underscores in place of a statement's strings and quoted names. A pattern
// then matches only its syntax, at the same offsets, and \w+ matches any name or value.
func blank(sql string, dialect schema.Dialect) string {
	return tokens[dialect].ReplaceAllStringFunc(sql, func(token string) string {
		return strings.Repeat("_", len(token))
	})
}
