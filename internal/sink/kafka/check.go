package kafka

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/layout"
)

// Check implements [sink.Checker].
func (s *Sink) Check(ctx context.Context) error {
	tables, err := s.source.Tables(ctx)
	if err != nil {
		return layout.Unreadable(err)
	}
	origin, err := s.source.Origin(ctx)
	if err != nil {
		return layout.Unreadable(err)
	}
	var warnings []string
	for _, p := range []*pattern{&s.topic, s.key} {
		if p == nil {
			continue
		}
		outside, err := p.check(tables)
		if err != nil {
			return err
		}
		if outside != "" {
			warnings = append(warnings, fmt.Sprintf("%s names %s, which is not in the primary key: a row's changes "+
				"lose their order when it changes, and a change that does not carry it is held", p.setting, outside))
		}
	}
	if s.debezium != nil {
		if err := s.debezium.check(ctx, tables, origin); err != nil {
			return err
		}
		if origin.WholeRowsDDL != "" {
			warnings = append(warnings, "an update has null for the columns that it did not write, "+
				"as in Debezium; for whole rows, remove `source.wholeRows: false` or run "+origin.WholeRowsDDL)
		}
	}
	if s.avro != nil {
		if err := s.avro.check(ctx, tables); err != nil {
			return err
		}
	}
	if err := s.checkTopics(ctx, tables); err != nil || len(warnings) == 0 {
		return err
	}
	return sink.Warning(strings.Join(warnings, "; "))
}

// check refuses a column that a table lacks, and returns one that is outside a table's key.
func (p pattern) check(tables []schema.Table) (outside string, err error) {
	for _, table := range tables {
		for _, name := range p.columns {
			i := slices.IndexFunc(table.Columns, func(c tideline.Column) bool {
				return strings.EqualFold(c.Name, name)
			})
			if i < 0 {
				return "", sink.NeedsOperator(nil, "%s names column %q, which table %q does not deliver; "+
					"correct it, or exclude the table", p.setting, name, table.Name)
			}
			if !table.IsKey(table.Columns[i].Name) {
				outside = table.Name + "." + table.Columns[i].Name
			}
		}
	}
	return outside, nil
}

func (d *debezium) check(ctx context.Context, tables []schema.Table, origin schema.Origin) error {
	for _, name := range slices.Sorted(maps.Keys(d.config.KeyOrder)) {
		i := slices.IndexFunc(tables, func(t schema.Table) bool { return strings.EqualFold(t.Name, name) })
		if i < 0 {
			return sink.NeedsOperator(nil, "sink.keyOrder: the pipeline delivers no table %q", name)
		}
		if _, err := d.keyOrder(ctx, tables[i], origin); err != nil {
			return err
		}
	}
	return nil
}

// checkTopics signs in, and names all the missing topics at once. It cannot
// know the topics that values choose.
func (s *Sink) checkTopics(ctx context.Context, tables []schema.Table) error {
	byTopic := make(map[string]*tideline.Change)
	for i := 0; i < len(tables) && len(s.topic.columns) == 0; i++ {
		change := &tideline.Change{Table: tables[i].Name}
		topic, err := s.topic.topic(change)
		if err != nil {
			return err
		}
		byTopic[topic] = change
	}
	topics := slices.Sorted(maps.Keys(byTopic))
	states, err := s.describe(ctx, topics)
	if err != nil {
		return err
	}
	missing := slices.DeleteFunc(slices.Clone(topics), func(topic string) bool {
		return !isAny(states[topic].refusal, kerr.UnknownTopicOrPartition)
	})
	if len(missing) > 1 {
		return sink.NeedsOperator(nil, "these Kafka topics do not exist; create them, or exclude their tables: %s",
			strings.Join(missing, ", "))
	}
	for _, topic := range topics {
		if refusal := states[topic].refusal; refusal != nil {
			return s.classifyTopic(refusal, topic, byTopic[topic])
		}
	}
	return nil
}
