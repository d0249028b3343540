package kafka

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/jsonscan"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// This file writes Avro's binary form straight from a change's JSON. Fields
// come in the order of their schemas, in avroschema.go and debezium.go.

// The branches of a union with null, as Avro writes their indexes.
const absent, present byte = 0, 2

var errNull = errors.New("NULL")

// An avroWriter appends to b, and keeps its first failure.
type avroWriter struct {
	b   []byte
	err error
}

// start writes Confluent's header.
func (w *avroWriter) start(schemaID int) {
	w.b = binary.BigEndian.AppendUint32(append(w.b, 0), uint32(schemaID))
}

func (w *avroWriter) long(n int64) { w.b = binary.AppendVarint(w.b, n) }

func (w *avroWriter) text(s string) { w.b = append(binary.AppendVarint(w.b, int64(len(s))), s...) }

func (w *avroWriter) boolean(truth bool) {
	w.b = append(w.b, 0)
	if truth {
		w.b[len(w.b)-1] = 1
	}
}

// optional chooses a union's branch, and reports whether a value must follow.
func (w *avroWriter) optional(exists bool) bool {
	w.b = append(w.b, absent)
	if exists {
		w.b[len(w.b)-1] = present
	}
	return exists
}

// some chooses the branch with a value.
func (w *avroWriter) some() *avroWriter {
	w.b = append(w.b, present)
	return w
}

func (w *avroWriter) nulls(n int) {
	for range n {
		w.b = append(w.b, absent)
	}
}

// column writes a column's value, which is nil if it was not reported.
func (w *avroWriter) column(s *connectSchema, value []byte) {
	if err := w.value(s, value); err != nil && w.err == nil {
		w.err = sink.BadChange(err, "a value in column %q does not fit its Avro type, %s", s.Field, s.Type)
	}
}

func (w *avroWriter) value(s *connectSchema, value []byte) (err error) {
	exists := len(value) > 0 && value[0] != 'n'
	switch {
	case s.Optional && !w.optional(exists):
		return nil
	case !exists:
		return errNull
	case s.Type == "array":
		return w.array(s.Items, value)
	}
	text := value
	if value[0] == '"' {
		text = value[1 : len(value)-1]
		if bytes.IndexByte(text, '\\') >= 0 {
			text, _ = jsontext.AppendUnquote(nil, value) // a change holds valid JSON
		}
	}
	switch s.Type {
	case "boolean":
		w.boolean(string(text) == "true")
	case "int64":
		n, err := strconv.ParseInt(string(text), 10, 64)
		w.long(n)
		return err
	case "float":
		f, err := strconv.ParseFloat(string(text), 32)
		w.b = binary.LittleEndian.AppendUint32(w.b, math.Float32bits(float32(f)))
		return err
	case "double":
		f, err := strconv.ParseFloat(string(text), 64)
		w.b = binary.LittleEndian.AppendUint64(w.b, math.Float64bits(f))
		return err
	case "bytes":
		text, err = base64.StdEncoding.AppendDecode(nil, text)
		fallthrough
	default:
		w.long(int64(len(text)))
		w.b = append(w.b, text...)
	}
	return err
}

func (w *avroWriter) array(items *connectSchema, array []byte) error {
	var count int64
	for range jsonscan.Members(array) {
		count++
	}
	if count > 0 {
		w.long(count)
	}
	for _, element := range jsonscan.Members(array) {
		if err := w.value(items, element); err != nil {
			return err
		}
	}
	w.long(0)
	return nil
}

func (w *avroWriter) key(fields []connectSchema, key tideline.Key) {
	for i := range fields {
		var value []byte
		for _, part := range key {
			if part.Name == fields[i].Field {
				value = part.Value
			}
		}
		w.column(&fields[i], value)
	}
}

// change writes the record of [ownValue].
func (w *avroWriter) change(t *avroTable, c *tideline.Change, cells []jsontext.Value) {
	w.text(c.ID)
	w.text(c.Table)
	w.text(string(c.Op))
	if w.optional(c.Op != watermarkOp) {
		w.key(t.key.Fields, c.Key)
	}
	for _, values := range []tideline.Values{c.New, c.Old} {
		if !w.optional(values != nil) {
			continue
		}
		place(cells, t.index, nil, values)
		for i, cell := range cells {
			if w.optional(cell != nil) {
				w.column(&t.columns[i], cell)
			}
		}
	}
	w.boolean(c.Partial)
	if w.optional(!c.FilledAt.IsZero()) {
		w.text(sink.TimeText(c.FilledAt))
	}
	w.boolean(c.Snapshot)
	w.text(sink.TimeText(c.CommitTime))
	if w.optional(isOfTransaction(c)) {
		tx := &c.Transaction
		w.text(tx.ID)
		w.text(tx.Tag)
		w.text(tx.Sequence)
		w.boolean(tx.System)
		w.long(int64(tx.Records))
		w.long(int64(tx.Partitions))
		w.boolean(tx.LastInPartition)
	}
}

// envelope writes the record of [envelopeSchema].
func (w *avroWriter) envelope(t *avroTable, connector string, c *tideline.Change, in *batch) {
	row := func(exists bool, values tideline.Values) {
		if !w.optional(exists) {
			return
		}
		place(in.cells, t.index, c.Key, values)
		for i, cell := range in.cells {
			w.column(&t.columns[i], cell)
		}
	}
	row(hasBefore(c), c.Old)
	row(hasAfter(c), c.New)
	w.source(t.envelope, connector, c, in)
	w.text(opOf(c))
	w.some().long(in.now.UnixMilli())
	w.fineTimes(in.now)
	w.nulls(1) // transaction
}

func (w *avroWriter) fineTimes(t time.Time) {
	w.some().long(t.UnixMicro())
	w.some().long(t.UnixNano())
}

func (w *avroWriter) source(e *envelope, connector string, c *tideline.Change, in *batch) {
	tx, isStreamed := &c.Transaction, isOfTransaction(c)
	w.text(e.version)
	w.text("spanner")
	w.text(connector)
	w.long(c.CommitTime.UnixMilli())
	w.long(0) // snapshot has a default, so its text is the first branch
	w.text(strconv.FormatBool(c.Snapshot))
	w.text(e.ids[len(e.ids)-1])
	if w.optional(isStreamed) {
		w.text(cmp.Or(strings.TrimLeft(tx.Sequence, "0"), "0"))
	}
	w.fineTimes(c.CommitTime)
	for _, id := range e.ids {
		w.text(id)
	}
	w.text(e.stream)
	w.text(c.Table)
	if w.optional(isStreamed) {
		w.text(tx.ID)
	}
	if millis, known := in.lowWatermark(c); w.optional(known) {
		w.long(millis)
	}
	w.nulls(1) // read_at_timestamp
	if !isStreamed {
		const rest = 8
		w.nulls(rest)
		return
	}
	w.some().long(int64(tx.Records))
	w.some().text(tx.Tag)
	w.some().boolean(tx.System)
	w.some().text(cmp.Or(c.Capture, e.capture))
	w.nulls(2) // partition_token and mod_number
	w.some().boolean(tx.LastInPartition)
	w.some().long(int64(tx.Partitions))
}
