package pipelinefile

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"
	"go.yaml.in/yaml/v4/plugin/loaderlimits"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	nullTag = "!!null"
	// bareTag is a ! and a space before a value. It is no part of the value.
	bareTag = "!"
)

var (
	errEmpty   = &Error{Cause: "the pipeline is empty; it needs source.database, source.stream and sink"}
	depthLimit = yaml.WithPlugin(loaderlimits.New(loaderlimits.DepthValue(maxDepth)))

	lineEnds = strings.NewReplacer("\r\r\n", "\n", "\r\n", "\n", "\r", "\n")
	// padding is blanks at the end of a line, and a Markdown code fence. Its line
	// stays, so that errors have the file's line numbers.
	padding = regexp.MustCompile("(?m)[ \t]+$|^```[a-z]* *$")
)

// readDocument returns the file's tree, with aliases not yet expanded.
func readDocument(data []byte) (*yaml.Node, error) {
	if len(data) > MaxBytes {
		return nil, errTooLarge
	}
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return nil, &Error{Cause: "the file is not text; save it as UTF-8"}
	}
	written := respellJSON(lineEnds.Replace(string(text)))
	root, err := parseYAML(padding.ReplaceAll([]byte(hardSpaces.Replace(written)), nil))
	if err != nil {
		return nil, err
	}
	// A workflow's input is JSON, so YAML gets there as one string.
	if root.Style == yaml.DoubleQuotedStyle {
		return readDocument([]byte(root.Value))
	}
	return root, checkConditionSpaces(root, written)
}

// parseYAML returns the root of the one document that is not empty.
func parseYAML(text []byte) (*yaml.Node, error) {
	var documents []yaml.Node
	if err := yaml.Load(text, &documents, yaml.WithAllDocuments(), depthLimit); err != nil {
		return nil, explainYAML(err, text)
	}
	documents = slices.DeleteFunc(documents, func(document yaml.Node) bool { return isNull(document.Content[0]) })
	switch len(documents) {
	case 0:
		return nil, errEmpty
	case 1:
		return documents[0].Content[0], nil
	default:
		return nil, &Error{Line: documents[1].Line, Cause: "a second document starts here; a file holds one pipeline"}
	}
}

func isNull(node *yaml.Node) bool { return node.Kind == yaml.ScalarNode && node.ShortTag() == nullTag }

func isIndentedWithTab(text []byte, line int) bool {
	lines := strings.Split(string(text), "\n")
	return line > 0 && line <= len(lines) && strings.HasPrefix(strings.TrimLeft(lines[line-1], " "), "\t")
}

// explainYAML words a syntax error for someone who does not know the parser.
func explainYAML(err error, text []byte) *Error {
	syntax, ok := errors.AsType[*yaml.LoadError](err)
	if !ok {
		return &Error{Cause: "not valid YAML or JSON: " + err.Error()}
	}
	line, cause := syntax.Mark.Line, syntax.Message
	switch {
	case syntax.Stage == yaml.ReaderStage:
		// This stage counts bytes, not lines.
		line = 1 + bytes.Count(text[:min(syntax.Mark.Index, len(text))], []byte("\n"))
		cause = "this is not UTF-8 text, or has a control character; save the file as UTF-8"
	case strings.Contains(cause, "max depth"):
		cause = fmt.Sprintf("nested deeper than the limit of %d levels", maxDepth)
	case strings.Contains(cause, "unknown anchor"):
		cause = "a value that starts with * is an alias of no anchor; put it in quotes"
	case strings.Contains(cause, "tab character"),
		strings.Contains(cause, "cannot start any token") && isIndentedWithTab(text, line):
		cause = "YAML is indented with spaces, and this line has a tab"
	case strings.Contains(cause, "<document start>"):
		cause = "there is more after the closing brace or the last field; a file holds one pipeline"
	default:
		// An open quote or a missing colon is noticed later than where it is.
		if syntax.Stage == yaml.ScannerStage && syntax.ContextMsg != "" {
			line = syntax.ContextMark.Line
		}
		cause = "not valid YAML or JSON: " + strings.TrimSpace(cause+" "+syntax.ContextMsg) +
			"; check the indentation, colons and quotes here and on the line before"
	}
	return &Error{Line: line, Cause: cause}
}
