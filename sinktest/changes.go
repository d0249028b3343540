package sinktest

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
	"github.com/tideline-cdc/tideline/internal/stream/wire"
	"github.com/tideline-cdc/tideline/internal/structs"
)

// Insert returns the change that inserts a row. row is a struct, or a pointer to one, with the
// tags and types that Spanner's client takes. key names its key columns; the default is its first.
//
// Each change has a new ID, and a commit time later than any before it. These functions
// panic if the row cannot be a table's.
func Insert(table string, row any, key ...string) tideline.Change {
	return changeOf(tideline.Insert, table, nil, row, key)
}

// Update returns the change from one row to another, with both whole.
func Update(table string, before, after any, key ...string) tideline.Change {
	return changeOf(tideline.Update, table, before, after, key)
}

// Delete returns the change that deletes a row, with its old values.
func Delete(table string, row any, key ...string) tideline.Change {
	return changeOf(tideline.Delete, table, row, nil, key)
}

func changeOf(op tideline.Op, name string, before, after any, key []string) tideline.Change {
	var table schema.Table
	var keys []rowcodec.Cell
	valuesOf := func(row any) []byte {
		if row == nil {
			return nil
		}
		var cells []rowcodec.Cell
		table, cells = encode(name, row, key)
		isKey := func(cell rowcodec.Cell) bool { return table.IsKey(cell.Column) }
		keys = slices.DeleteFunc(slices.Clone(cells), func(cell rowcodec.Cell) bool { return !isKey(cell) })
		return rowcodec.Object(slices.DeleteFunc(cells, isKey))
	}
	mod := rowcodec.Mod{Old: valuesOf(before), New: valuesOf(after)}
	mod.Keys = rowcodec.Object(keys)
	layout, err := rowcodec.TableLayout(table)
	check(name, err)
	header := &rowcodec.Header{
		Op:         op,
		CommitTime: nextCommitTime(),
		Capture:    "NEW_ROW_AND_OLD_VALUES",
		Transaction: tideline.Transaction{
			ID: rand.Text(), Sequence: "00000000", Records: 1, Partitions: 1, LastInPartition: true,
		},
	}
	changes, err := new(rowcodec.Encoder).Append(nil, layout, header, mod)
	check(name, err)
	return changes[0].Change
}

// encode has Spanner's own client spell the values.
func encode(name string, row any, key []string) (table schema.Table, cells []rowcodec.Cell) {
	value := reflect.Indirect(reflect.ValueOf(row))
	if value.Kind() != reflect.Struct {
		check(name, fmt.Errorf("the row is a %T, and no struct", row))
	}
	fields, err := structs.FieldsOf(value.Type())
	check(name, err)
	inOrder := func(a, b structs.Field) int { return slices.Compare(a.Index, b.Index) }
	table.Name = name
	for i, field := range slices.SortedFunc(maps.Values(fields), inOrder) {
		encoded, err := spanner.NewRow([]string{field.Column}, []any{value.FieldByIndex(field.Index).Interface()})
		check(name+"."+field.Column, err)
		column := tideline.Column{Name: field.Column, Type: wire.TypeOf(encoded.ColumnType(0))}
		table.Columns = append(table.Columns, column)
		if element, _ := column.Type.Element(); cmp.Or(element, column.Type) == tideline.TypeNumeric {
			trimZeros(encoded.ColumnValue(0))
		}
		cells = append(cells, rowcodec.Cell{Column: field.Column, Value: encoded.ColumnValue(0)})
		isNamed := slices.ContainsFunc(key, func(part string) bool { return strings.EqualFold(part, field.Column) })
		if isNamed || len(key) == 0 && i == 0 {
			table.PrimaryKey = append(table.PrimaryKey, field.Column)
		}
	}
	if len(table.PrimaryKey) < len(key) {
		check(name, fmt.Errorf("%T lacks one of the key columns %q", row, key))
	}
	return table, cells
}

// trimZeros spells a NUMERIC, or an array of them, as a stream does. The client always gives nine places.
func trimZeros(value *structpb.Value) {
	for _, element := range value.GetListValue().GetValues() {
		trimZeros(element)
	}
	if text, ok := value.GetKind().(*structpb.Value_StringValue); ok && strings.Contains(text.StringValue, ".") {
		text.StringValue = strings.TrimSuffix(strings.TrimRight(text.StringValue, "0"), ".")
	}
}

func check(subject string, err error) {
	if err != nil {
		panic(fmt.Sprintf("sinktest: %s: %v", subject, err))
	}
}

var clock struct {
	sync.Mutex
	last time.Time
}

func nextCommitTime() time.Time {
	clock.Lock()
	defer clock.Unlock()
	now := time.Now().UTC().Truncate(time.Microsecond)
	if !now.After(clock.last) {
		now = clock.last.Add(time.Microsecond)
	}
	clock.last = now
	return now
}
