package pipelinefile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"sort"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/go-json-experiment/json/jsontext"
	"go.yaml.in/yaml/v3"
	"golang.org/x/text/transform"

	encoding "golang.org/x/text/encoding/unicode"
)

const (
	nullTag = "!!null"
	// bareTag is a ! and a space before a value, which the YAML library discards.
	bareTag = "!"
)

var (
	errEmpty   = &Error{Cause: "the pipeline is empty; it needs source.database, source.stream and sink"}
	causeDepth = fmt.Sprintf("nested deeper than the limit of %d levels", maxDepth)

	lineEnds = strings.NewReplacer("\r\r\n", "\n", "\r\n", "\n", "\r", "\n")
	// Text copied from a web page or a chat has these in place of spaces.
	hardSpaces    = strings.NewReplacer("\u00a0", " ", "\u202f", " ")
	trailingBlank = regexp.MustCompile(`(?m)[ \t]+$`)
	yamlPrefix    = regexp.MustCompile(`^yaml: (line \d+: )?`)
	bareTagStart  = regexp.MustCompile(`(&[\w-]+\s+)?!\s`)
	// Code fences and comments are blanked, not removed, to keep the line numbers.
	codeFence   = regexp.MustCompile("(?m)^```[a-z]* *$")
	commentLine = regexp.MustCompile(`(?m)^[ \t]*//.*$`)
)

// trim removes spaces, and invisible marks such as U+200B, from both ends.
func trim(text string) string {
	return strings.TrimFunc(text, func(r rune) bool { return unicode.IsSpace(r) || unicode.Is(unicode.Cf, r) })
}

// readDocument returns the file's tree, with aliases not yet expanded.
func readDocument(data []byte) (*yaml.Node, error) {
	if len(data) > MaxBytes {
		return nil, errTooLarge
	}
	text, err := decodeText(data)
	if err != nil {
		return nil, err
	}
	var content string
	if strings.HasPrefix(trim(text), `"`) && json.Unmarshal([]byte(text), &content) == nil {
		if text, err = decodeText([]byte(content)); err != nil {
			return nil, err
		}
	}
	text = codeFence.ReplaceAllString(text, "")
	uncommented := commentLine.ReplaceAllString(text, "")
	if !strings.HasPrefix(trim(uncommented), "{") {
		return readYAML(text)
	}
	// YAML lacks some of JSON's escapes, so JSON is read as JSON.
	root, err := readJSON(uncommented)
	if err != nil {
		if flow, yamlErr := readYAML(uncommented); yamlErr == nil {
			return flow, nil
		}
	}
	return root, err
}

// decodeText returns the file as UTF-8, with Unix line ends and no byte order mark.
func decodeText(data []byte) (string, error) {
	var fallback transform.Transformer = transform.Nop
	// A file starts with ASCII, so a zero byte there is UTF-16 without a mark.
	switch {
	case bytes.HasPrefix(data, []byte("\xff\xfe\x00\x00")), bytes.HasPrefix(data, []byte("\x00\x00")):
		return "", &Error{Cause: "the file is binary or UTF-32; save it as UTF-8"}
	case len(data) >= 2 && data[0] == 0:
		fallback = encoding.UTF16(encoding.BigEndian, encoding.IgnoreBOM).NewDecoder()
	case len(data) >= 2 && data[1] == 0:
		fallback = encoding.UTF16(encoding.LittleEndian, encoding.IgnoreBOM).NewDecoder()
	}
	decoded, _, err := transform.Bytes(encoding.BOMOverride(fallback), bytes.TrimPrefix(data, []byte("\ufeff")))
	if err != nil {
		return "", &Error{Cause: "the file is not text; save it as UTF-8"}
	}
	// DOS tools end a file with Ctrl-Z.
	text := lineEnds.Replace(strings.TrimSuffix(strings.TrimLeft(string(decoded), "\ufeff"), "\x1a"))
	for i, line := range strings.Split(text, "\n") {
		if !utf8.ValidString(line) {
			return "", &Error{Line: i + 1, Cause: "this is not UTF-8 or UTF-16 text; save the file as UTF-8"}
		}
		if strings.ContainsFunc(line, func(r rune) bool { return r < ' ' && r != '\t' }) {
			return "", &Error{Line: i + 1, Cause: "there is a control character here; remove it"}
		}
	}
	return text, nil
}

func readYAML(written string) (*yaml.Node, error) {
	text := trailingBlank.ReplaceAllString(hardSpaces.Replace(written), "")
	documents, err := parseYAML(text)
	switch {
	case err != nil:
		return nil, explainYAML(err, text)
	case len(documents) == 0:
		return nil, errEmpty
	case len(documents) > 1:
		return nil, &Error{Line: documents[1].Line, Cause: "a second document starts here; a file holds one pipeline"}
	}
	root := documents[0].Content[0]
	if err := checkDepth(root, 0); err != nil {
		return nil, err
	}
	if err := checkConditionSpaces(root, written); err != nil {
		return nil, err
	}
	markBareTags(root, barePlaces(text))
	return root, nil
}

// barePlaces returns the line and column of all that looks like a value with a bare tag.
func barePlaces(text string) map[[2]int]bool {
	places := make(map[[2]int]bool)
	line, column, done := 1, 1, 0
	for _, match := range bareTagStart.FindAllStringIndex(text, -1) {
		for _, r := range text[done:match[0]] {
			if column++; strings.ContainsRune("\n\u0085\u2028\u2029", r) { // YAML's line breaks
				line, column = line+1, 1
			}
		}
		places[[2]int{line, column}], done = true, match[0]
	}
	return places
}

func markBareTags(node *yaml.Node, places map[[2]int]bool) {
	if node.Kind == yaml.ScalarNode && places[[2]int{node.Line, node.Column}] && !isNull(node) {
		node.Tag = bareTag
	}
	for _, child := range node.Content {
		markBareTags(child, places)
	}
}

// parseYAML returns the documents that are not empty.
func parseYAML(text string) ([]*yaml.Node, error) {
	decoder := yaml.NewDecoder(strings.NewReader(text))
	var documents []*yaml.Node
	for {
		document := new(yaml.Node)
		switch err := decoder.Decode(document); {
		case errors.Is(err, io.EOF):
			return documents, nil
		case err != nil:
			return nil, err
		case len(document.Content) > 0 && !isNull(document.Content[0]):
			documents = append(documents, document)
		}
	}
}

func isNull(node *yaml.Node) bool { return node.Kind == yaml.ScalarNode && node.ShortTag() == nullTag }

func checkDepth(node *yaml.Node, depth int) error {
	if depth > maxDepth {
		return &Error{Line: node.Line, Cause: causeDepth}
	}
	for _, child := range node.Content {
		if err := checkDepth(child, depth+1); err != nil {
			return err
		}
	}
	return nil
}

// explainYAML words a syntax error for someone who does not know the parser.
func explainYAML(err error, text string) error {
	cause := yamlPrefix.ReplaceAllString(err.Error(), "")
	if strings.Contains(cause, "max depth") {
		return &Error{Cause: causeDepth}
	}
	// The parser often names the line where the enclosing section began. The
	// fault is on the last line of the shortest prefix that fails the same way.
	lines := strings.SplitAfter(text, "\n")
	i := sort.Search(len(lines)-1, func(i int) bool {
		_, prefixErr := parseYAML(strings.Join(lines[:i+1], ""))
		return prefixErr != nil && yamlPrefix.ReplaceAllString(prefixErr.Error(), "") == cause
	})
	switch {
	case strings.Contains(cause, "unknown anchor"):
		cause = "a value that starts with * is an alias of no anchor; put it in quotes"
	case strings.HasPrefix(strings.TrimLeft(lines[i], " "), "\t"):
		cause = "YAML is indented with spaces, and this line has a tab"
	default:
		cause = "not valid YAML: " + cause + "; check the indentation, colons and quotes here and on the line before"
	}
	return &Error{Line: i + 1, Cause: cause}
}

// A jsonReader builds the same tree from JSON as the YAML parser would.
type jsonReader struct {
	*jsontext.Decoder
	text         string
	offset, line int
}

func readJSON(text string) (*yaml.Node, error) {
	// The decoder of fields reports duplicates, in every spelling.
	r := &jsonReader{Decoder: jsontext.NewDecoder(strings.NewReader(text), jsontext.AllowDuplicateNames(true)), text: text, line: 1}
	root, err := r.value()
	if err != nil {
		return nil, err
	}
	if rest := strings.TrimLeftFunc(text[r.offset:], unicode.IsSpace); rest != "" {
		return nil, &Error{Line: r.lineAt(len(text) - len(rest)), Cause: "there is more after the closing brace; a file holds one pipeline"}
	}
	return root, nil
}

func (r *jsonReader) lineAt(offset int) int {
	offset = min(max(offset, r.offset), len(r.text))
	r.line += strings.Count(r.text[r.offset:offset], "\n")
	r.offset = offset
	return r.line
}

// value returns the next value, or nil at the end of an object or array.
func (r *jsonReader) value() (*yaml.Node, error) {
	token, err := r.ReadToken()
	if syntax, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		return nil, &Error{Line: r.lineAt(int(syntax.ByteOffset)), Cause: "not valid JSON: " + syntax.Err.Error()}
	} else if err != nil {
		return nil, &Error{Line: r.line, Cause: "not valid JSON: " + err.Error()}
	}
	node := &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Line: r.lineAt(int(r.InputOffset()))}
	switch token.Kind() {
	case '}', ']':
		return nil, nil
	case '{':
		node.Kind = yaml.MappingNode
	case '[':
		node.Kind = yaml.SequenceNode
	case 'n':
		node.Tag = nullTag
		return node, nil
	default:
		node.Value = token.String()
		return node, nil
	}
	if r.StackDepth() > maxDepth {
		return nil, &Error{Line: node.Line, Cause: causeDepth}
	}
	for {
		child, err := r.value()
		if child == nil {
			return node, err
		}
		node.Content = append(node.Content, child)
	}
}
