package bigquery

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	rest "google.golang.org/api/bigquery/v2"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// This file is `mode: replica`: what BigQuery calls change data capture.

const (
	// trustedAge is how old a change may be, and be written as it is. BigQuery forgets a
	// delete after two days, and an older upsert would then revive its row. A delete that
	// follows a change comes after its commit, so it is still known for a day past this.
	trustedAge = 24 * time.Hour
	// defaultStaleness is Datastream's.
	defaultStaleness = 15 * time.Minute

	mostKeyColumns = 16
	mostColumns    = 2000

	replicaValue = "replica" // of [ownLabel]
)

// The two fields of a row that are no columns.
var (
	changeTypeField = &rest.TableFieldSchema{Name: "_CHANGE_TYPE", Type: typeString}
	sequenceField   = &rest.TableFieldSchema{Name: "_CHANGE_SEQUENCE_NUMBER", Type: typeString}
)

// appendChangeFields appends those two. Of a key's changes, BigQuery keeps the one with the greatest sequence number.
func (c *target) appendChangeFields(b []byte, change *tideline.Change) ([]byte, error) {
	for _, part := range change.Key {
		if len(part.Value) == 0 || part.Value[0] == 'n' {
			return b, sink.BadChange(nil, "key column %q of table %q is NULL, which a key in BigQuery cannot be; "+
				"leave such rows out with source.where, or use a changelog", part.Name, change.Table)
		}
	}
	changeType := "UPSERT"
	if change.Op == tideline.Delete {
		changeType = "DELETE"
	}
	var digits [2*16 + 1]byte
	sequence := append(strconv.AppendInt(digits[:0], change.CommitTime.UnixNano(), 16), '/')
	sequence = strconv.AppendInt(sequence, sink.Rank(change), 16)
	return appendText(appendText(b, c.changeType, changeType), c.sequence, string(sequence)), nil
}

// replicaKey returns the key of a table's replica, or why BigQuery cannot have it.
func replicaKey(table schema.Table) ([]string, error) {
	refuse := func(cause string, args ...any) ([]string, error) {
		return nil, sink.NeedsOperator(nil, "table %q cannot have a replica in BigQuery: %s; "+
			"exclude the table, or give it a changelog", table.Name, fmt.Sprintf(cause, args...))
	}
	for _, column := range table.KeyColumns() {
		if field := fieldOf(column); field.Type == typeFloat || field.Type == typeJSON || field.Mode == repeated {
			return refuse("its key column %q is %s", column.Name, column.Type)
		}
	}
	key := table.PrimaryKey
	if hasTimestampKey(table) {
		key = append(slices.Clip(key), nanosColumn)
	}
	switch {
	case len(key) == 0:
		return refuse("it has no key column")
	case len(key) > mostKeyColumns:
		return refuse("its key needs %d columns, and may have %d", len(key), mostKeyColumns)
	case len(table.Columns)+len(key)-len(table.PrimaryKey) > mostColumns:
		return refuse("it has more than %d columns", mostColumns)
	default:
		return key, nil
	}
}

// inspectReplica returns a table's replica, or nil if there is none yet, and the columns that it lacks.
func (s *Sink) inspectReplica(
	ctx context.Context, table schema.Table, name string,
) (existing *rest.Table, lacks []*rest.TableFieldSchema, err error) {
	key, err := replicaKey(table)
	if err != nil {
		return nil, nil, err
	}
	existing, err = s.get(ctx, name)
	if err != nil {
		return nil, nil, err
	}
	var fields []*rest.TableFieldSchema
	if existing != nil {
		if err := checkReplica(existing, name, key); err != nil {
			return nil, nil, err
		}
		fields = existing.Schema.Fields
	}
	lacks, err = missingColumns(table, name, fields)
	if existing == nil && hasTimestampKey(table) {
		lacks = append(lacks, nanosField)
	}
	if err == nil && len(lacks) > 0 && s.fixedSchema {
		err = notFixed(name, existing, lacks)
	}
	return existing, lacks, err
}

// checkReplica requires an existing table to tell apart just the rows that the source does.
func checkReplica(existing *rest.Table, name string, key []string) error {
	var has []string
	if c := existing.TableConstraints; c != nil && c.PrimaryKey != nil && existing.Schema != nil {
		has = c.PrimaryKey.Columns
	}
	isIn := func(names []string, name string) bool {
		return slices.ContainsFunc(names, func(other string) bool { return strings.EqualFold(name, other) })
	}
	if len(has) != len(key) || slices.ContainsFunc(key, func(name string) bool { return !isIn(has, name) }) {
		return sink.NeedsOperator(nil, "BigQuery table %q must have PRIMARY KEY (%s) NOT ENFORCED; "+
			"drop it so that it is made again, or set sink.rename to use another", name, strings.Join(key, ", "))
	}
	for _, field := range existing.Schema.Fields {
		switch isKey := isIn(key, field.Name); {
		case isKey && field.Collation != "":
			return sink.NeedsOperator(nil, "key column %q of BigQuery table %q has a collation, "+
				"under which different keys are one; make the table again without it", field.Name, name)
		case !isKey && field.Mode == required:
			return notNullable(field, name)
		}
	}
	return nil
}

// setUpReplica makes a table's replica, or adds the columns that it lacks. It returns all of them.
func (s *Sink) setUpReplica(ctx context.Context, table schema.Table, name string) ([]*rest.TableFieldSchema, error) {
	existing, lacks, err := s.inspectReplica(ctx, table, name)
	switch {
	case err != nil:
		return nil, err
	case existing == nil:
		key, err := replicaKey(table)
		return lacks, cmp.Or(err, s.create(ctx, name, &rest.Table{
			Schema:           schemaOf(lacks),
			TableConstraints: &rest.TableConstraints{PrimaryKey: &rest.TableConstraintsPrimaryKey{Columns: key}},
			Clustering:       clustering(table),
			MaxStaleness:     intervalOf(s.maxStaleness),
			Labels:           map[string]string{ownLabel: replicaValue},
			ForceSendFields:  []string{"DefaultCollation"},
		}))
	case len(lacks) == 0:
		return existing.Schema.Fields, nil
	default:
		fields := slices.Concat(existing.Schema.Fields, lacks)
		return fields, s.patch(ctx, name, existing, &rest.Table{Schema: schemaOf(fields)})
	}
}

// intervalOf spells a span as BigQuery's INTERVAL: years-months days hours:minutes:seconds.
func intervalOf(d time.Duration) string {
	return fmt.Sprintf("0-0 0 %d:%d:%d", d/time.Hour, d%time.Hour/time.Minute, d%time.Minute/time.Second)
}
