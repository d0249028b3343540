package pipelinefile

import (
	"regexp"
	"slices"
	"strings"
	"unicode"

	"go.yaml.in/yaml/v4"
)

// hardSpaces replaces what text copied from a web page or a chat has in place of spaces.
var hardSpaces = strings.NewReplacer("\u00a0", " ", "\u202f", " ")

// trim removes spaces, and invisible marks such as U+200B, from both ends.
func trim(text string) string {
	return strings.TrimFunc(text, func(r rune) bool { return unicode.IsSpace(r) || unicode.Is(unicode.Cf, r) })
}

// Either kind of quotes can stand inside the other, so each is looked for by itself.
var (
	singleQuoted = regexp.MustCompile(`'[^'\n]*'`)
	doubleQuoted = regexp.MustCompile(`"[^"\n]*"`)
)

// checkConditionSpaces refuses a non-breaking space in a condition's quoted text. It
// may be meant, or come from a web page, and a wrong guess would deliver other rows.
// written is the file before such spaces were replaced.
func checkConditionSpaces(node *yaml.Node, written string) error {
	for i, child := range node.Content {
		if i > 0 && child.Kind == yaml.MappingNode && strings.EqualFold(trim(node.Content[i-1].Value), "where") {
			return checkConditions(child.Content, written)
		}
		if err := checkConditionSpaces(child, written); err != nil {
			return err
		}
	}
	return nil
}

func checkConditions(conditions []*yaml.Node, written string) error {
	for _, quoted := range slices.Concat(singleQuoted.FindAllString(written, -1),
		doubleQuoted.FindAllString(written, -1)) {
		plain := hardSpaces.Replace(quoted)
		if plain == quoted {
			continue
		}
		i := slices.IndexFunc(conditions, func(c *yaml.Node) bool { return strings.Contains(c.Value, plain) })
		if i >= 0 {
			return &Error{Line: conditions[i].Line, Field: "source.where",
				Cause: `a quoted text has a non-breaking space; type a plain one, ` +
					`or write it as \u00a0 or \u202f if it is meant`}
		}
	}
	return nil
}
