package bigquery

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	rest "google.golang.org/api/bigquery/v2"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// This file decides what a changelog table and its view look like, with no I/O.

// BigQuery's types, by the names that its API returns, and its modes.
const (
	typeBool      = "BOOLEAN"
	typeInt       = "INTEGER"
	typeFloat     = "FLOAT"
	typeNumeric   = "NUMERIC"
	typeString    = "STRING"
	typeBytes     = "BYTES"
	typeDate      = "DATE"
	typeTimestamp = "TIMESTAMP"
	typeJSON      = "JSON"

	nullable = "NULLABLE"
	required = "REQUIRED"
	repeated = "REPEATED"
)

// types is the mapping of Google's Dataflow template, which has no PROTO or
// ENUM. All else is a STRING. So is PostgreSQL's numeric, which fits no decimal
// type, though the template makes it NUMERIC.
var types = map[tideline.Type]string{
	tideline.TypeBool: typeBool, tideline.TypeInt64: typeInt, tideline.TypeEnum: typeInt,
	tideline.TypeFloat32: typeFloat, tideline.TypeFloat64: typeFloat, tideline.TypeNumeric: typeNumeric,
	tideline.TypeBytes: typeBytes, tideline.TypeProto: typeBytes, tideline.TypeDate: typeDate,
	tideline.TypeTimestamp: typeTimestamp, tideline.TypeJSON: typeJSON, tideline.TypePGJSONB: typeJSON,
}

var typeAliases = map[string]string{"BOOL": typeBool, "INT64": typeInt, "FLOAT64": typeFloat, "BIGNUMERIC": typeNumeric}

// The columns that Google's template puts behind a row's own.
const (
	modTypeColumn     = "_metadata_spanner_mod_type"
	tableNameColumn   = "_metadata_spanner_table_name"
	commitTimeColumn  = "_metadata_spanner_commit_timestamp"
	transactionColumn = "_metadata_spanner_server_transaction_id"
	sequenceColumn    = "_metadata_spanner_record_sequence"
	lastRecordColumn  = "_metadata_spanner_is_last_record_in_transaction_in_partition"
	recordsColumn     = "_metadata_spanner_number_of_records_in_transaction"
	partitionsColumn  = "_metadata_spanner_number_of_partitions_in_transaction"
	arrivalColumn     = "_metadata_big_query_commit_timestamp"
)

// nanosColumn has what TIMESTAMP cuts off a key, so that the view can tell apart
// keys within a microsecond. Only a new table with such a key gets it.
const nanosColumn = "_metadata_tideline_key_nanos"

var nanosField = &rest.TableFieldSchema{Name: nanosColumn, Type: typeString, Mode: nullable}

func hasTimestampKey(table schema.Table) bool {
	return slices.ContainsFunc(table.KeyColumns(), func(c tideline.Column) bool {
		return c.Type == tideline.TypeTimestamp
	})
}

var metadataFields = []*rest.TableFieldSchema{
	{Name: modTypeColumn, Type: typeString, Mode: required},
	{Name: tableNameColumn, Type: typeString, Mode: required},
	{Name: commitTimeColumn, Type: typeTimestamp, Mode: required},
	{Name: transactionColumn, Type: typeString, Mode: required},
	{Name: sequenceColumn, Type: typeString, Mode: required},
	{Name: lastRecordColumn, Type: typeBool, Mode: required},
	{Name: recordsColumn, Type: typeInt, Mode: required},
	{Name: partitionsColumn, Type: typeInt, Mode: required},
	{Name: arrivalColumn, Type: typeTimestamp, Mode: required},
}

// orderColumns say which row of a changelog is the latest. The template can be
// told to leave out the others.
var orderColumns = []string{modTypeColumn, commitTimeColumn, transactionColumn, sequenceColumn}

// Names that are valid in BigQuery and in a protocol buffer, and need no escape in SQL.
var (
	validColumn = regexp.MustCompile(`^[A-Za-z]\w{0,299}$`)
	validTable  = regexp.MustCompile(`^[\w-]{1,1000}$`)
)

func fieldOf(column tideline.Column) *rest.TableFieldSchema {
	field, t := &rest.TableFieldSchema{Name: column.Name, Mode: nullable}, column.Type
	if element, ok := t.Element(); ok {
		field.Mode, t = repeated, element
	}
	field.Type = cmp.Or(types[t], typeString)
	return field
}

func typeOf(field *rest.TableFieldSchema) string { return cmp.Or(typeAliases[field.Type], field.Type) }

// find ignores letter case, as BigQuery does in the names of columns.
func find(fields []*rest.TableFieldSchema, name string) *rest.TableFieldSchema {
	i := slices.IndexFunc(fields, func(f *rest.TableFieldSchema) bool {
		return strings.EqualFold(f.Name, name)
	})
	if i >= 0 {
		return fields[i]
	}
	return nil
}

// otherTypes are what an existing column may be instead: the template's choice
// for numeric, and the way to keep all of jsonb's digits.
var otherTypes = map[tideline.Type]string{tideline.TypePGNumeric: typeNumeric, tideline.TypePGJSONB: typeString}

func elementOf(t tideline.Type) tideline.Type {
	if element, ok := t.Element(); ok {
		return element
	}
	return t
}

// acceptsColumn reports whether an existing column can take a source column's values.
func acceptsColumn(existing *rest.TableFieldSchema, column tideline.Column) bool {
	wanted := fieldOf(column)
	if typeOf(existing) == otherTypes[elementOf(column.Type)] {
		wanted.Type = typeOf(existing)
	}
	return accepts(existing, wanted)
}

// accepts reports whether an existing column can take the values of a wanted one.
// JSON takes any array, and is the way to keep NULL elements.
func accepts(existing, wanted *rest.TableFieldSchema) bool {
	if existing.Mode != repeated && wanted.Mode == repeated {
		return existing.Type == typeJSON
	}
	// A decimal column with a scale of its own would round.
	rounds := existing.Precision > 0 && existing.Scale < 9
	return (existing.Mode == repeated) == (wanted.Mode == repeated) && typeOf(existing) == wanted.Type && !rounds
}

func describe(field *rest.TableFieldSchema) string {
	text := field.Type
	if field.Precision > 0 {
		text += fmt.Sprintf("(%d, %d)", field.Precision, field.Scale)
	}
	if field.Mode == repeated {
		return "ARRAY<" + text + ">"
	}
	return text
}

// missingColumns returns the source's columns that a table in BigQuery lacks, or why it
// cannot take them. One that does not exist has no fields.
func missingColumns(
	table schema.Table, name string, fields []*rest.TableFieldSchema,
) (lacks []*rest.TableFieldSchema, err error) {
	for _, column := range table.Columns {
		switch wanted, existing := fieldOf(column), find(fields, column.Name); {
		case !validColumn.MatchString(column.Name):
			return nil, sink.NeedsOperator(nil, "column %q of table %q has no name in BigQuery: "+
				"a name is a letter, then letters, digits and underscores; exclude the column", column.Name, table.Name)
		case existing == nil:
			if find(lacks, column.Name) == nil {
				lacks = append(lacks, wanted)
			}
		case !acceptsColumn(existing, column):
			return nil, sink.NeedsOperator(nil, "column %q of BigQuery table %q is %s, and must be %s; "+
				"rename it there, and add it again as that type",
				existing.Name, name, describe(existing), describe(wanted))
		}
	}
	return lacks, nil
}

// missing returns the columns that a changelog lacks, or why it cannot be the table's.
func missing(table schema.Table, changelog string, fields []*rest.TableFieldSchema) ([]*rest.TableFieldSchema, error) {
	lacks, err := missingColumns(table, changelog, fields)
	if err != nil {
		return nil, err
	}
	if fields == nil {
		lacks = append(lacks, metadataFields...)
		if hasTimestampKey(table) {
			lacks = append(lacks, nanosField)
		}
		return lacks, nil
	}
	for _, wanted := range metadataFields {
		existing := find(fields, wanted.Name)
		if existing == nil && slices.Contains(orderColumns, wanted.Name) ||
			existing != nil && !accepts(existing, wanted) {
			return nil, sink.NeedsOperator(nil, "BigQuery table %q is not a changelog: it needs a column %s of "+
				"type %s; set sink.changelog or sink.rename to use another", changelog, wanted.Name, wanted.Type)
		}
	}
	for _, field := range fields {
		isKey := slices.ContainsFunc(table.PrimaryKey, func(name string) bool {
			return strings.EqualFold(name, field.Name)
		})
		if field.Mode == required && !isKey && find(metadataFields, field.Name) == nil {
			return nil, notNullable(field, changelog)
		}
	}
	return lacks, nil
}

func notNullable(field *rest.TableFieldSchema, table string) error {
	return sink.NeedsOperator(nil, "column %q of BigQuery table %q is REQUIRED, "+
		"but a delete has only its key; make it NULLABLE", field.Name, table)
}

// schemaOf says of each STRING column that has no collation that it has none.
// Otherwise it would get the dataset's, under which keys that differ in letter
// case are one, and a table cannot be clustered.
func schemaOf(fields []*rest.TableFieldSchema) *rest.TableSchema {
	explicit := make([]*rest.TableFieldSchema, len(fields))
	for i, field := range fields {
		explicit[i] = new(*field)
		if field.Type == typeString {
			explicit[i].ForceSendFields = []string{"Collation"}
		}
	}
	return &rest.TableSchema{Fields: explicit}
}

// uncollated returns a changelog for a FROM clause, without the collation of any
// column that the view compares. A table that another tool made can have one.
func uncollated(changelog string, key []string, fields []*rest.TableFieldSchema) string {
	var replaced []string
	for _, name := range slices.Concat(key, orderColumns) {
		if field := find(fields, name); field != nil && field.Collation != "" {
			replaced = append(replaced, fmt.Sprintf("CAST(CAST(`%[1]s` AS BYTES) AS STRING) AS `%[1]s`", name))
		}
	}
	if replaced == nil {
		return changelog
	}
	return "(SELECT * REPLACE (" + strings.Join(replaced, ", ") + ") FROM " + changelog + ")"
}

// clustering puts a key's changes together, which makes the view cheaper for one key.
func clustering(table schema.Table) *rest.Clustering {
	const maxColumns = 4 // BigQuery's limit
	var names []string
	for _, name := range table.PrimaryKey[:min(len(table.PrimaryKey), maxColumns)] {
		i := slices.IndexFunc(table.Columns, func(c tideline.Column) bool { return c.Name == name })
		if i < 0 || slices.Contains([]string{typeFloat, typeBytes, typeJSON}, fieldOf(table.Columns[i]).Type) {
			// which cannot cluster
			break
		}
		names = append(names, name)
	}
	if names == nil {
		return nil
	}
	return &rest.Clustering{Fields: names}
}

// latestQuery selects each row's latest state from a changelog. Repeats and the
// order of arrival do not matter to it. A row that was read from the source has
// no transaction, and covers every change up to its time, so it wins a tie.
//
// It names only the key, so it needs no change when a column is added. It
// groups where a window is more usual, since a window cannot have a FLOAT64 key.
func latestQuery(changelog string, key []string, fields []*rest.TableFieldSchema) string {
	var grouped, selected, except []string
	for _, name := range key {
		grouped = append(grouped, "_change.`"+name+"`")
		selected = append(selected, "`"+name+"`, ")
		except = append(except, "`"+name+"`")
	}
	// The commit time stays, and so the list is never of all the columns.
	for _, field := range metadataFields {
		if field.Name != commitTimeColumn && find(fields, field.Name) != nil {
			except = append(except, field.Name)
		}
	}
	if find(fields, nanosColumn) != nil {
		grouped, except = append(grouped, "_change."+nanosColumn), append(except, nanosColumn)
	}
	groupBy := ""
	if len(key) > 0 {
		groupBy = "\n  GROUP BY " + strings.Join(grouped, ", ")
	}
	return fmt.Sprintf(`SELECT %[1]s_latest.* EXCEPT (%[2]s)
FROM (
  SELECT %[1]sANY_VALUE(_change HAVING MAX CONCAT(
    FORMAT('%%020d', UNIX_MICROS(%[5]s)),
    IF(%[6]s = '', '~', CONCAT(%[7]s, ' ', %[6]s))
  )) AS _latest
  FROM %[3]s AS _change%[4]s
)
WHERE _latest.%[8]s != 'DELETE'`,
		strings.Join(selected, ""), strings.Join(except, ", "), changelog, groupBy,
		commitTimeColumn, transactionColumn, sequenceColumn, modTypeColumn)
}
