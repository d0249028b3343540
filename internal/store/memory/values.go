package memory

import (
	"database/sql"
	"encoding/binary"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline/internal/store/rowstore"
)

// A row's values are each nil, a string, an int64, a bool, a time, bytes or a list of strings.
type row []any

// commitTime stands for [rowstore.CommitTimestamp] until the commit.
type commitTime struct{}

func (r row) pick(columns []int) row {
	picked := make(row, len(columns))
	for i, place := range columns {
		picked[i] = r[place]
	}
	return picked
}

// stored returns a cell's value in the form that a row has.
func stored(cell any) any {
	switch cell := cell.(type) {
	case nil, string, int64, bool:
		return cell
	case time.Time:
		if cell.Location() == rowstore.CommitTimestamp.Location() {
			return commitTime{}
		}
		return cell.UTC()
	case sql.NullTime:
		return orNull(stored(cell.Time), cell.Valid)
	case sql.NullInt64:
		return orNull(cell.Int64, cell.Valid)
	case sql.NullString:
		return orNull(cell.String, cell.Valid)
	case []byte:
		return orNull(slices.Clone(cell), cell != nil)
	case []string:
		return orNull(slices.Clone(cell), cell != nil)
	}
	value := reflect.ValueOf(cell)
	if value.Kind() == reflect.String {
		return value.String()
	}
	return value.Int()
}

func orNull(value any, valid bool) any {
	if !valid {
		return nil
	}
	return value
}

// Column implements [rowstore.Row].
func (r row) Column(i int, into any) error {
	if scanner, nullable := into.(sql.Scanner); nullable {
		return scanner.Scan(r[i])
	}
	target := reflect.ValueOf(into).Elem()
	value := reflect.ValueOf(stored(r[i])) // a copy, which the caller may append to
	switch {
	case r[i] == nil && target.Kind() == reflect.Slice:
		target.SetZero()
	case r[i] == nil || value.Kind() != target.Kind():
		return fmt.Errorf("cannot read a %T into a %s", r[i], target.Type())
	default:
		target.Set(value.Convert(target.Type()))
	}
	return nil
}

// encode returns a text that sorts as the key does, and that begins with that of each of its prefixes.
func encode(parts []any) string {
	const null, present, signBit = 1, 2, 1 << 63
	var key []byte
	for _, part := range parts {
		switch part := stored(part).(type) {
		case nil:
			key = append(key, null)
		case string:
			key = append(key, present)
			key = append(key, strings.ReplaceAll(part, "\x00", "\x00\xff")...)
			key = append(key, 0, 0)
		case int64:
			key = binary.BigEndian.AppendUint64(append(key, present), uint64(part)^signBit)
		case time.Time:
			key = binary.BigEndian.AppendUint64(append(key, present), uint64(part.Unix())^signBit)
			key = binary.BigEndian.AppendUint32(key, uint32(part.Nanosecond()))
		default:
			panic(fmt.Sprintf("a key cannot hold a %T", part))
		}
	}
	return string(key)
}

// A span is encoded keys from start up to, and without, end.
type span struct{ start, end string }

func spansOf(keys rowstore.KeySet) (spans []span) {
	// No part of a key begins with this byte.
	const pastAnyPart = "\xff"
	switch keys := keys.(type) {
	case rowstore.Key:
		return spansOf(rowstore.Prefix(keys))
	case rowstore.Prefix:
		start := encode(keys)
		return []span{{start, start + pastAnyPart}}
	case rowstore.Range:
		return []span{{encode(keys.Start), encode(keys.End)}}
	case rowstore.Keys:
		for _, key := range keys {
			spans = append(spans, spansOf(key)...)
		}
	case rowstore.Union:
		for _, set := range keys {
			spans = append(spans, spansOf(set)...)
		}
	}
	return spans
}
