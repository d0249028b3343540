package parquet

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"errors"
	"math"
	"math/big"
	"slices"
	"strconv"
	"time"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// This file turns changes into a spool's rows. A row is a value for each cell of its form.
// A value is a varint, which is zero for NULL and otherwise one more than its length. Then
// come that many bytes, as Parquet has them, or for a list that many values.

const (
	null        = 0
	secondsADay = 24 * 60 * 60
)

var errWrongType = errors.New("a value of another type")

// An encoder has the scratch space of one write.
type encoder struct {
	values      []json.RawMessage
	text, plain []byte
	// nanos has, for each timestamp of the present column, the digits that Parquet's microseconds lack.
	nanos []int
}

func (e *encoder) appendRow(b []byte, f *form, c *tideline.Change) (_ []byte, err error) {
	e.values = slices.Grow(e.values[:0], len(f.places))[:len(f.places)]
	clear(e.values)
	for _, part := range c.Key {
		e.values[f.places[part.Name]] = part.Value
	}
	var written []string
	for name, value := range c.New.All() {
		i, ok := f.places[name]
		if !ok {
			return b, sink.BadChange(nil, "a change to table %q has a value for column %q, but no type", f.table, name)
		}
		e.values[i] = value
		if c.Partial {
			written = append(written, name)
		}
	}
	var nanos map[string][]int
	for i, value := range e.values {
		cell := &f.cells[i]
		e.nanos = e.nanos[:0]
		if b, err = e.appendValue(b, cell, value); err != nil {
			return b, sink.BadChange(err, "a value in column %q of table %q is not a valid %s",
				cell.name, f.table, cell.source)
		}
		if slices.ContainsFunc(e.nanos, func(n int) bool { return n != 0 }) {
			if nanos == nil {
				nanos = make(map[string][]int)
			}
			nanos[cell.name] = slices.Clone(e.nanos)
		}
	}
	return appendOwn(b, c, written, nanos)
}

// appendOwn appends [ownColumns].
func appendOwn(b []byte, c *tideline.Change, written []string, nanos map[string][]int) ([]byte, error) {
	b = appendBytes(b, c.Op)
	b = appendInt(b, c.CommitTime.UnixMicro())
	b = appendInt(b, sink.Rank(c))
	b = appendBytes(b, c.ID)
	b = appendBytes(b, c.Transaction.ID)
	b = appendBool(b, c.Snapshot)
	if c.FilledAt.IsZero() {
		b = append(b, null)
	} else {
		b = appendInt(b, c.FilledAt.UnixMicro())
	}
	if c.Partial {
		b = appendLength(b, len(written))
		for _, name := range written {
			b = appendBytes(b, name)
		}
	} else {
		b = append(b, null)
	}
	if nanos == nil {
		return append(b, null), nil
	}
	text, err := json.Marshal(nanos)
	return appendBytes(b, text), err
}

func (e *encoder) appendValue(b []byte, c *cell, value json.RawMessage) (_ []byte, err error) {
	if len(value) == 0 || value[0] == 'n' {
		return append(b, null), nil
	}
	if !c.isList {
		return e.appendScalar(b, c.source, value)
	}
	var elements []json.RawMessage
	if err := json.Unmarshal(value, &elements); err != nil {
		return b, err
	}
	b = appendLength(b, len(elements))
	for _, element := range elements {
		if element[0] == 'n' {
			b, e.nanos = append(b, null), append(e.nanos, 0)
		} else if b, err = e.appendScalar(b, c.source, element); err != nil {
			return b, err
		}
	}
	return b, nil
}

// appendScalar takes a value as JSON. One that is not a string stands for its JSON text.
func (e *encoder) appendScalar(b []byte, t tideline.Type, value []byte) (_ []byte, err error) {
	text := value
	if value[0] == '"' {
		if e.text, err = jsontext.AppendUnquote(e.text[:0], value); err != nil {
			return b, err
		}
		text = e.text
	}
	switch t {
	case tideline.TypeBool:
		truth, err := strconv.ParseBool(string(text))
		return appendBool(b, truth), err
	case tideline.TypeInt64, tideline.TypeEnum:
		n, err := strconv.ParseInt(string(text), 10, 64)
		return appendInt(b, n), err
	case tideline.TypeFloat32:
		f, err := strconv.ParseFloat(string(text), 32)
		return binary.LittleEndian.AppendUint32(appendLength(b, 4), math.Float32bits(float32(f))), err
	case tideline.TypeFloat64:
		f, err := strconv.ParseFloat(string(text), 64)
		return binary.LittleEndian.AppendUint64(appendLength(b, 8), math.Float64bits(f)), err
	case tideline.TypeNumeric:
		return appendNumeric(b, text)
	case tideline.TypeDate:
		day, err := time.Parse(time.DateOnly, string(text))
		return binary.LittleEndian.AppendUint32(appendLength(b, 4), uint32(day.Unix()/secondsADay)), err
	case tideline.TypeTimestamp:
		var at time.Time
		err := at.UnmarshalText(text)
		e.nanos = append(e.nanos, at.Nanosecond()%int(time.Microsecond))
		return appendInt(b, at.UnixMicro()), err
	case tideline.TypeBytes, tideline.TypeProto:
		e.plain, err = base64.StdEncoding.AppendDecode(e.plain[:0], text)
		return appendBytes(b, e.plain), err
	default:
		return appendBytes(b, text), nil
	}
}

var (
	numericLimit   = new(big.Int).Exp(big.NewInt(10), big.NewInt(numericDigits), nil)
	numericModulus = new(big.Int).Lsh(big.NewInt(1), 8*numericBytes)
)

// appendNumeric appends the number of billionths, in big-endian two's complement.
func appendNumeric(b, text []byte) ([]byte, error) {
	whole, fraction, _ := bytes.Cut(text, []byte("."))
	if len(whole) == 0 || len(fraction) > numericScale {
		return b, errWrongType
	}
	n, ok := new(big.Int).SetString(string(whole)+string(fraction)+"000000000"[len(fraction):], 10)
	if !ok || n.CmpAbs(numericLimit) >= 0 {
		return b, errWrongType
	}
	if n.Sign() < 0 {
		n.Add(n, numericModulus)
	}
	var bytes [numericBytes]byte
	return appendBytes(b, n.FillBytes(bytes[:])), nil
}

func appendLength(b []byte, n int) []byte { return binary.AppendUvarint(b, uint64(n)+1) }

func appendBytes[T ~string | ~[]byte](b []byte, value T) []byte {
	return append(appendLength(b, len(value)), value...)
}

func appendInt(b []byte, n int64) []byte {
	return binary.LittleEndian.AppendUint64(appendLength(b, 8), uint64(n))
}

func appendBool(b []byte, truth bool) []byte {
	if truth {
		return append(appendLength(b, 1), 1)
	}
	return append(appendLength(b, 1), 0)
}
