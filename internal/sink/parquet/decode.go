package parquet

import (
	"encoding/binary"
	"errors"

	"github.com/parquet-go/parquet-go"
)

var errDamaged = errors.New("a spool on the worker's disk is damaged")

// Parquet's definition levels, for an optional column and for an optional list of optional elements.
const (
	nullValue, scalarValue          = 0, 1
	emptyList, nullElement, element = 1, 2, 3
)

// widths has the kinds whose values have one length.
var widths = [...]int{
	parquet.Boolean: 1, parquet.Int32: 4, parquet.Int64: 8, parquet.Float: 4, parquet.Double: 8,
	parquet.FixedLenByteArray: numericBytes,
}

// A decoder reads what an [encoder] wrote. After an error nothing is left to read.
type decoder struct {
	rest []byte
	err  error
}

func (d *decoder) appendRow(row parquet.Row, f *form) parquet.Row {
	for column := range f.cells {
		c := &f.cells[column]
		if !c.isList {
			row = append(row, d.value(c.kind, 0, nullValue, scalarValue, column))
			continue
		}
		switch n := d.length(); n {
		case -1:
			row = append(row, parquet.NullValue().Level(0, nullValue, column))
		case 0:
			row = append(row, parquet.NullValue().Level(0, emptyList, column))
		default:
			for i := range n {
				row = append(row, d.value(c.kind, min(i, 1), nullElement, element, column))
			}
		}
	}
	return row
}

// length returns -1 for NULL.
func (d *decoder) length() int {
	n, size := binary.Uvarint(d.rest)
	if size <= 0 || n > uint64(len(d.rest)-size)+1 {
		d.rest, d.err = nil, errDamaged
		return -1
	}
	d.rest = d.rest[size:]
	return int(n) - 1
}

func (d *decoder) value(kind parquet.Kind, repetition, ifNull, ifPresent, column int) parquet.Value {
	n := d.length()
	if n >= 0 && widths[kind] != 0 && n != widths[kind] {
		d.rest, d.err, n = nil, errDamaged, -1
	}
	if n < 0 {
		return parquet.NullValue().Level(repetition, ifNull, column)
	}
	value := kind.Value(d.rest[:n])
	d.rest = d.rest[n:]
	return value.Level(repetition, ifPresent, column)
}
