package pipelinefile

import (
	"encoding/json"
	"regexp"
	"strconv"
	"strings"
)

const jsonString = `"(?:[^"\\\n]|\\.)*"`

var (
	// jsonComments are lines of // before a name or a bracket. Any others belong to
	// a YAML value of several lines.
	jsonComments = regexp.MustCompile(`(?m)^(?:\s*//.*$)+\s*(?:["{}\]]|\z)`)
	commentLine  = regexp.MustCompile(`(?m)^[ \t]*//.*$`)

	// surrogatePair is how JSON escapes a character above U+FFFF. An escaped
	// backslash matches too, so that it is not taken for the start of a pair.
	surrogatePair = regexp.MustCompile(`\\\\|\\u[dD][89abAB][[:xdigit:]]{2}\\u[dD][c-fC-F][[:xdigit:]]{2}`)

	// jsonText is a name with its string, or a whole file that is given as one string.
	jsonText = regexp.MustCompile(jsonString + `\s*:\s*` + jsonString + `|\A\s*` + jsonString)
	// exactInJSON are characters that JSON keeps, and that would otherwise be read as
	// a space or a line break, or be refused.
	exactInJSON = regexp.MustCompile(`[\x{85}\x{a0}\x{2028}\x{2029}\x{202f}\x{fffe}\x{ffff}]`)
)

// respellJSON writes in YAML the few things that JSON spells differently, so that
// one parser reads both. Every line keeps its number.
func respellJSON(text string) string {
	text = jsonComments.ReplaceAllStringFunc(text, func(comments string) string {
		return commentLine.ReplaceAllString(comments, "")
	})
	text = jsonText.ReplaceAllStringFunc(text, func(quoted string) string {
		return exactInJSON.ReplaceAllStringFunc(quoted, escape)
	})
	return surrogatePair.ReplaceAllStringFunc(text, func(pair string) string {
		var character string
		_ = json.Unmarshal([]byte(`"`+pair+`"`), &character) // the pattern matches only valid escapes
		return escape(character)
	})
}

// escape uses Go's escapes, which are all YAML's too.
func escape(character string) string { return strings.Trim(strconv.QuoteToASCII(character), `"`) }
