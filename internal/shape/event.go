package shape

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/jsonscan"
)

// This file finds a row's plain values around a change: in the change where it can, and
// otherwise in what has been read from the source.

// These say which read of the source would give an input.
var (
	errLacksRow = fmt.Errorf("%w", errIncomplete)
	errLacksOld = fmt.Errorf("%w", errIncomplete)
)

func capturesNoOld(c *tideline.Change) bool {
	return c.Capture == "NEW_ROW" || c.Capture == "NEW_VALUES"
}

// capturesOld is true if Old has every column that an update has written.
func capturesOld(c *tideline.Change) bool {
	return !capturesNoOld(c) && (c.Capture != "" || c.Old != nil)
}

// An event is a change, with the rows that have been read for it.
type event struct {
	*tideline.Change
	table *table
	// isShaped is true once its masked and omitted values are gone.
	isShaped bool
	// after and before are nil until they are read.
	after, before *Found
}

// A cell is an input's value, or else why that is unknown. Its type may be unknown too.
type cell struct {
	t     tideline.Type
	value []byte
	lack  error
}

var nullValue = []byte("null")

func typeIn(columns []tideline.Column, name string) tideline.Type {
	if i := slices.IndexFunc(columns, func(c tideline.Column) bool { return sameName(c.Name, name) }); i >= 0 {
		return columns[i].Type
	}
	return ""
}

// memberOf returns nil for a column that is absent.
func memberOf(values tideline.Values, name string) []byte {
	for column, value := range jsonscan.Members(values) {
		if len(column) == len(name) && (string(column) == name || strings.EqualFold(string(column), name)) {
			return value
		}
	}
	return nil
}

// own returns the change's type for a column, and whether its values of it are the source's.
func (e *event) own(name string) (t tideline.Type, isPlain bool) {
	t = typeIn(e.Columns, name)
	if strings.HasPrefix(string(t), maskedPrefix) {
		return "", false
	}
	return t, t != ""
}

func (e *event) cellOf(in input, row side) cell {
	if in.side == aboutIt {
		return e.about(in.name)
	}
	t, isPlain := e.own(in.name)
	if i := slices.IndexFunc(e.Key, func(part tideline.KeyPart) bool { return sameName(part.Name, in.name) }); i >= 0 {
		if !isPlain && typeIn(e.Columns, in.name) != "" {
			return cell{lack: errLacksRow}
		}
		return cell{t: e.Key[i].Type, value: e.Key[i].Value}
	}
	isOld := in.side == beforeIt || row == beforeIt
	values, read, lack := e.New, e.after, errLacksRow
	if isOld && !e.isUnwritten(in.name) {
		values, read, lack = e.Old, e.before, errLacksOld
	}
	if isOld && e.Op == tideline.Insert || !isOld && e.Op == tideline.Delete {
		return cell{t: t, value: nullValue}
	}
	if value := memberOf(values, in.name); isPlain && value != nil {
		return cell{t: t, value: value}
	}
	switch {
	case read == nil || read.Err != nil:
	case read.Row.Op == tideline.Delete:
		return cell{t: t, value: nullValue}
	case memberOf(read.Row.New, in.name) != nil:
		return cell{t: typeIn(read.Row.Columns, in.name), value: memberOf(read.Row.New, in.name)}
	}
	return cell{t: t, lack: lack}
}

// isUnwritten reports whether an update is known to have left a column as it was.
func (e *event) isUnwritten(name string) bool {
	switch {
	case e.Op != tideline.Update, e.isShaped && e.table.maskOf([]byte(name)) == omit:
		return false
	case e.isShaped && e.Capture == "": // an earlier release has stored it, perhaps without the column
		return false
	case capturesOld(e.Change):
		return memberOf(e.Old, name) == nil
	default:
		return e.Partial && memberOf(e.New, name) == nil
	}
}

func (e *event) about(name string) cell {
	text := e.Transaction.Tag
	switch name {
	case systemName:
		return cell{t: tideline.TypeBool, value: strconv.AppendBool(nil, e.Transaction.System)}
	case opName:
		text = string(e.Op)
	}
	quoted, _ := jsontext.AppendQuote(nil, text) // it mends invalid UTF-8
	return cell{t: tideline.TypeString, value: quoted}
}

// judge evaluates the filter on an event. row says what `row` stands for. It
// fails with errLacksRow or errLacksOld only if the result depends on what is unknown.
func (f *filter) judge(w *work, e *event, row side) (bool, error) {
	if f.err != nil {
		return false, f.err
	}
	w.types, w.values, w.lacks = w.types[:0], w.values[:0], w.lacks[:0]
	for _, in := range f.inputs {
		c := e.cellOf(in, row)
		w.types = append(w.types, c.t)
		w.values = append(w.values, c.value)
		w.lacks = append(w.lacks, c.lack)
	}
	matches, failure := f.evaluate(w)
	if failure != nil {
		return false, &conditionError{f, failure}
	}
	return matches, nil
}

// readsOnly reports whether a key has all the columns that the filter reads.
func (f *filter) readsOnly(key tideline.Key) bool {
	return !slices.ContainsFunc(f.columns(), func(name string) bool {
		return !slices.ContainsFunc(key, func(part tideline.KeyPart) bool { return sameName(part.Name, name) })
	})
}

// A conditionError says which of a table's conditions has failed.
type conditionError struct {
	filter *filter
	cause  error
}

func (e *conditionError) Error() string { return e.cause.Error() }
func (e *conditionError) Unwrap() error { return e.cause }

func isLack(err error) bool { return errors.Is(err, errIncomplete) }
