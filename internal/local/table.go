package local

import (
	"regexp"
	"slices"
	"strings"

	"github.com/tideline-cdc/tideline/internal/schema"
)

// keyless is how the emulator refuses a GoogleSQL table that has no key.
const keyless = "Must specify either table or column PRIMARY KEY"

var (
	// These find in a refusal the column, or else the function or type, that it is about.
	refusedColumn = regexp.MustCompile("(?:default value of|generated) column `[^`]+`\\.`([^`]+)`")
	refusedWord   = pattern(`(?:function not found|type not found|type is not supported): ([\w.]+)|` +
		`function (?:SPANNER:)?([\w.]+)(?:\(| for\b)`)

	createTable = keywords(`CREATE TABLE`)
	primaryKey  = pattern(`^\)\s*PRIMARY KEY\b`)
	tokenList   = pattern(`^\s*\w+ (?:spanner\.)?TOKENLIST\b`)
	check       = pattern(`^\s*(?:CONSTRAINT \w+ )?CHECK\s*\(`)
	hidden      = pattern(`\w \w.*( HIDDEN)\b`)
	// computed finds the end of the type of a column that has an expression.
	computed = pattern(`(?: NOT NULL| PRIMARY KEY)* (?:DEFAULT|GENERATED ALWAYS AS|AS)\b`)
	// lasting is what a column keeps when it loses its expression.
	lasting = pattern(` PRIMARY KEY\b| OPTIONS\s*\([^()]*\)`)
)

// A table is a CREATE TABLE statement, split at its columns and constraints.
type table struct {
	dialect    schema.Dialect
	head, tail string
	parts      []string
}

func parseTable(sql string, dialect schema.Dialect) (*table, bool) {
	if !createTable.MatchString(sql) {
		return nil, false
	}
	t := &table{dialect: dialect}
	depth, start := 0, 0
	for i, c := range blank(sql, dialect) {
		switch {
		case c == '(' && depth == 0:
			t.head = sql[:i+1]
			depth, start = 1, i+1
		case c == ')' && depth == 1:
			t.parts, t.tail = append(t.parts, sql[start:i]), sql[i:]
			return t, true
		case c == ',' && depth == 1:
			t.parts, start = append(t.parts, sql[start:i]), i+1
		case c == '(' || c == '[':
			depth++
		case c == ')' || c == ']':
			depth--
		}
	}
	return nil, false
}

func (t *table) String() string { return t.head + strings.Join(t.parts, ",") + t.tail }

// simplify takes out one column or expression that may be why the table was refused, and says which.
func (t *table) simplify(refusal string) (note string) {
	if strings.Contains(refusal, keyless) && !primaryKey.MatchString(t.tail) {
		t.parts = slices.Insert(t.parts, 0, "rowid INT64 NOT NULL"+identity+" HIDDEN")
		t.tail = ") PRIMARY KEY (rowid)" + t.tail[1:]
		return "gave a table the key rowid, as Spanner does if it has none"
	}
	if i := t.find(tokenList); i >= 0 {
		t.parts = slices.Delete(t.parts, i, i+1)
		return "left out a TOKENLIST column, which only a search index uses"
	}
	// The emulator has hidden columns only in GoogleSQL.
	if i := t.find(hidden); i >= 0 && t.dialect == schema.PostgreSQL {
		t.parts[i] = rewrite{pattern: hidden}.apply(t.parts[i], t.dialect)
		return "left out HIDDEN"
	}
	reason, _, _ := strings.Cut(refusal, "\n")
	for i, part := range t.parts {
		syntax := blank(part, t.dialect)
		switch expression := computed.FindStringIndex(syntax); {
		case !blames(refusal, part):
		case check.MatchString(syntax):
			t.parts = slices.Delete(t.parts, i, i+1)
			return "left out a check, which the emulator refuses: " + reason
		case expression != nil:
			// NOT NULL goes too, since writers count on the expression for a value.
			t.parts[i] = part[:expression[0]]
			for _, at := range lasting.FindAllStringIndex(syntax[expression[0]:], -1) {
				t.parts[i] += part[expression[0]:][at[0]:at[1]]
			}
			return "made " + columnName(part) + " a plain column, as the emulator refuses its expression: " + reason
		}
	}
	return ""
}

// find returns the index of the first part that matches, or -1.
func (t *table) find(pattern *regexp.Regexp) int {
	return slices.IndexFunc(t.parts, func(part string) bool { return pattern.MatchString(blank(part, t.dialect)) })
}

// blames reports whether a refusal is about a column or a constraint.
func blames(refusal, part string) bool {
	if column := firstGroup(refusedColumn, refusal); column != "" {
		return strings.EqualFold(column, columnName(part))
	}
	word := firstGroup(refusedWord, refusal)
	return word != "" && pattern(`\S.*\b`+regexp.QuoteMeta(word)+`\b`).MatchString(part)
}

func columnName(part string) string {
	for name := range strings.FieldsSeq(part) {
		return strings.Trim(name, "`\"")
	}
	return ""
}
