package kafka

import (
	"cmp"
	"encoding/json"
	"regexp"
	"slices"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// Kafka's rules for the name of a topic.
var (
	validTopic   = regexp.MustCompile(`^[\w.-]{1,249}$`)
	illegalInOne = regexp.MustCompile(`[^\w.-]`)
)

const (
	internalTopics   = "__"
	tablePlaceholder = "table"
)

// topicPattern defaults to Debezium's names for topics.
func topicPattern(pipeline string, config tideline.SinkConfig) string {
	return cmp.Or(config.Topic, illegalInOne.ReplaceAllString(cmp.Or(config.Connector, pipeline), "_")+".{table}")
}

// A pattern is a text with placeholders, such as "shop.{table}.{Region}".
type pattern struct {
	setting string
	// parts are literal at even indexes, and name a placeholder at odd ones.
	parts []string
	// columns are the placeholders other than {table}.
	columns []string
}

func parsePattern(setting, text string) pattern {
	p := pattern{setting: setting, parts: strings.Split(strings.ReplaceAll(text, "}", "{"), "{")}
	for i := 1; i < len(p.parts); i += 2 {
		if p.parts[i] != tablePlaceholder {
			p.columns = append(p.columns, p.parts[i])
		}
	}
	return p
}

// appendTo appends the pattern's text for a change, with table in the place of {table}.
func (p pattern) appendTo(b []byte, table string, change *tideline.Change) ([]byte, error) {
	for i, part := range p.parts {
		switch {
		case i%2 == 0:
			b = append(b, part...)
		case part == tablePlaceholder:
			b = append(b, table...)
		default:
			value, ok := valueOf(change, part)
			if !ok {
				return b, sink.InChange(change.ID, sink.BadChange(nil,
					"%s names column %q, which this %s of table %q does not carry; "+
						"use key columns, or a stream that captures NEW_ROW_AND_OLD_VALUES",
					p.setting, part, change.Op, change.Table))
			}
			if value[0] == '"' {
				b, _ = jsontext.AppendUnquote(b, value) // a change holds valid JSON
			} else {
				b = append(b, value...)
			}
		}
	}
	return b, nil
}

// valueOf returns a column's value after the change, or before it for a delete.
func valueOf(change *tideline.Change, column string) (json.RawMessage, bool) {
	i := slices.IndexFunc(change.Key, func(part tideline.KeyPart) bool {
		return strings.EqualFold(part.Name, column)
	})
	if i >= 0 {
		return change.Key[i].Value, true
	}
	values := change.New
	if change.Op == tideline.Delete {
		values = change.Old
	}
	for name, value := range values.All() {
		if strings.EqualFold(name, column) {
			return value, true
		}
	}
	return nil, false
}

// topic returns the pattern's topic for a change. A table's name is made to
// fit, as Debezium does. A value is not, since two could become one.
func (p pattern) topic(change *tideline.Change) (string, error) {
	text, err := p.appendTo(nil, illegalInOne.ReplaceAllString(change.Table, "_"), change)
	if name := string(text); err != nil || validTopic.MatchString(name) && !strings.HasPrefix(name, internalTopics) {
		return name, err
	}
	const rule = "a topic has at most 249 letters, digits, dots, dashes and underscores, and does not start with __"
	if len(p.columns) > 0 {
		return "", sink.InChange(change.ID,
			sink.BadChange(nil, "sink.topic gives no valid topic for this row of table %q: %s", change.Table, rule))
	}
	return "", sink.InTable(change.Table,
		sink.NeedsOperator(nil, "sink.topic gives no valid topic for table %q: %s", change.Table, rule))
}
