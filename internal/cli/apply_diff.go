package cli

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/config/pipelinefile"
)

// A difference is a setting that a file changes. A value that is not set is empty.
type difference struct {
	Field string          `json:"field"`
	From  json.RawMessage `json:"from,omitempty"`
	To    json.RawMessage `json:"to,omitempty"`
}

// confidential settings may hold a token, so their values are not shown.
var confidential = []string{"sink.url", "sink.headers.", "sink.options."}

func differences(stored, wanted tideline.Pipeline) []difference {
	// An earlier version stored no defaults for the settings that it lacked.
	if text, err := json.Marshal(stored); err == nil {
		if complete, err := pipelinefile.Parse(text); err == nil {
			stored = complete
		}
	}
	from, to := fieldsOf(stored), fieldsOf(wanted)
	all := maps.Clone(from)
	maps.Copy(all, to)
	found := []difference{}
	for _, field := range slices.Sorted(maps.Keys(all)) {
		switch {
		case field == "name" || slices.Equal(from[field], to[field]):
		case slices.ContainsFunc(confidential, func(prefix string) bool { return strings.HasPrefix(field, prefix) }):
			found = append(found, difference{Field: field})
		default:
			found = append(found, difference{field, from[field], to[field]})
		}
	}
	return found
}

// fieldsOf returns the settings by their paths, such as "source.stream".
func fieldsOf(settings tideline.Pipeline) map[string]json.RawMessage {
	fields := make(map[string]json.RawMessage)
	var flatten func(path string, value json.RawMessage)
	flatten = func(path string, value json.RawMessage) {
		var object map[string]json.RawMessage
		if json.Unmarshal(value, &object) != nil {
			fields[path[1:]] = value
		}
		for name, member := range object {
			flatten(path+"."+name, member)
		}
	}
	text, _ := compactJSON(settings) // it holds nothing that JSON cannot
	flatten("", json.RawMessage(text))
	return fields
}

func (d difference) String() string {
	switch {
	case d.From == nil && d.To == nil:
		return fmt.Sprintf("~ %s (its value is not shown)", d.Field)
	case d.From == nil:
		return fmt.Sprintf("+ %s: %s", d.Field, d.To)
	case d.To == nil:
		return fmt.Sprintf("- %s: %s", d.Field, d.From)
	default:
		return fmt.Sprintf("~ %s: %s -> %s", d.Field, d.From, d.To)
	}
}
