package shape

import (
	"bytes"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/jsonscan"
	"github.com/tideline-cdc/tideline/internal/schema"
)

// This file masks members inside JSON columns.

// A pathRule masks what a path leads to. It goes through every element of an array on its way.
type pathRule struct {
	// name is as in the settings: the column and the path, joined by dots.
	name, column string
	path         []string
	mask         tideline.Mask
}

// pathsOf leaves out the hashes that are among the masked ones.
func (t *table) pathsOf(column []byte, masked []string) (paths []pathRule) {
	for _, p := range t.paths {
		isDone := p.mask == tideline.MaskHash && schema.Among(masked, p.name)
		if strings.EqualFold(p.column, string(column)) && !isDone {
			paths = append(paths, p)
		}
	}
	return paths
}

// appendDocuments appends a column's value, which is the text of a document or an array of those.
// Anything else becomes NULL, since nothing tells where in it the secret is.
func (s *Shape) appendDocuments(b []byte, w *work, paths []pathRule, value []byte) (_ []byte, err error) {
	if value[0] == '[' {
		copied := 0
		for _, element := range jsonscan.Members(value) {
			from, to := jsonscan.Span(value, element)
			b, err = s.appendDocuments(append(b, value[copied:from]...), w, paths, element)
			if err != nil {
				return nil, err
			}
			copied = to
		}
		return append(b, value[copied:]...), nil
	}
	document := jsontext.Value(unquote(value)).Clone()
	isDocument := value[0] == '"' && document.Compact() == nil && len(document) > 0
	if !isDocument {
		return append(b, nullValue...), nil
	}
	for _, p := range paths {
		if p.mask == tideline.MaskHash {
			if err := s.loadKey(w); err != nil {
				return nil, err
			}
		}
		document = w.appendWithin(nil, document, p.path, p.mask)
	}
	b, _ = jsontext.AppendQuote(b, document) // it mends invalid UTF-8
	return b, nil
}

func (w *work) appendWithin(b, part []byte, path []string, mask tideline.Mask) []byte {
	isObject, isArray := part[0] == '{', part[0] == '['
	switch {
	case len(path) == 0 && (mask != tideline.MaskHash || isObject): // an object has no one spelling to hash
		return append(b, nullValue...)
	case len(path) == 0 && !isArray:
		return w.appendHash(b, part, part[0] != '"' && !bytes.ContainsAny(part, "eE"))
	case !isObject && !isArray:
		return append(b, part...)
	}
	copied := 0
	for name, member := range jsonscan.Members(part) {
		rest := path
		if isObject && !strings.EqualFold(string(name), path[0]) {
			continue
		} else if isObject {
			rest = path[1:]
		}
		from, to := jsonscan.Span(part, member)
		b = w.appendWithin(append(b, part[copied:from]...), member, rest, mask)
		copied = to
	}
	return append(b, part[copied:]...)
}
