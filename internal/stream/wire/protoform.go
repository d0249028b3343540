package wire

import (
	"bytes"
	"encoding/base64"
	"errors"
	"slices"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/go-json-experiment/json/jsontext"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// This file reads the form of MUTABLE_KEY_RANGE streams in either dialect: one
// base64 ChangeStreamRecord a row.

// Field numbers in change_stream.proto.
const (
	fieldDataRecord = 1 // of ChangeStreamRecord

	// Of DataChangeRecord.
	fieldCommitTime  = 1
	fieldSequence    = 2
	fieldTransaction = 3
	fieldLast        = 4
	fieldTable       = 5
	fieldColumn      = 6
	fieldMod         = 7
	fieldModType     = 8
	fieldCaptureType = 9
	fieldRecords     = 10
	fieldPartitions  = 11
	fieldTag         = 12
	fieldSystem      = 13

	fieldKeys, fieldOldValues, fieldNewValues = 1, 2, 3 // of Mod
	fieldIndex, fieldValue                    = 1, 2    // of ModValue
	fieldColumnName                           = 1       // of ColumnMetadata
	fieldSeconds, fieldNanos                  = 1, 2    // of Timestamp
)

type protoWorkspace struct {
	record []byte
	// columns is a DataChangeRecord that has only the record's column list.
	columns []byte
	names   [][]byte
	mods    [][]byte
	cells   []protoCell
	// objects holds the mods' JSON.
	objects []byte
}

type protoCell struct{ name, value []byte }

func (d *decoder) decodeProtoRow(row value) (err error) {
	var w walker
	d.proto.record, err = base64.StdEncoding.AppendDecode(d.proto.record[:0], w.bytes(row))
	if err != nil {
		return errWire
	}
	for f := range w.fields(d.proto.record) {
		if f.number == fieldDataRecord {
			return d.decodeProtoData(f.bytes)
		}
	}
	// The other kinds are few enough for the generated code.
	var record spannerpb.ChangeStreamRecord
	if w.err != nil || proto.Unmarshal(d.proto.record, &record) != nil {
		return errWire
	}
	switch r := record.GetRecord().(type) {
	case *spannerpb.ChangeStreamRecord_HeartbeatRecord_:
		return d.emit(stream.Record{Kind: stream.Heartbeat, Time: r.HeartbeatRecord.GetTimestamp().AsTime()})
	case *spannerpb.ChangeStreamRecord_PartitionEndRecord_:
		return d.emit(stream.Record{Kind: stream.PartitionEnd, Time: r.PartitionEndRecord.GetEndTimestamp().AsTime()})
	case *spannerpb.ChangeStreamRecord_PartitionStartRecord_:
		start := stream.Record{Kind: stream.PartitionStart, Time: r.PartitionStartRecord.GetStartTimestamp().AsTime()}
		for _, token := range r.PartitionStartRecord.GetPartitionTokens() {
			start.Partitions = append(start.Partitions, stream.Partition{Token: token})
		}
		return d.emit(start)
	case *spannerpb.ChangeStreamRecord_PartitionEventRecord_:
		move := stream.Record{Kind: stream.Move, Time: r.PartitionEventRecord.GetCommitTimestamp().AsTime()}
		for _, in := range r.PartitionEventRecord.GetMoveInEvents() {
			move.MoveIn = append(move.MoveIn, in.GetSourcePartitionToken())
		}
		for _, out := range r.PartitionEventRecord.GetMoveOutEvents() {
			move.MoveOut = append(move.MoveOut, out.GetDestinationPartitionToken())
		}
		return d.emit(move)
	default:
		return errUnknownKind
	}
}

func (d *decoder) decodeProtoData(data []byte) error {
	var w walker
	last, to, p := d.fields, &d.fields, &d.proto
	*to = dataFields{commitTime: time.Unix(0, 0).UTC()}
	p.columns = p.columns[:0]
	p.names = p.names[:0]
	p.mods = p.mods[:0]
	for f := range w.fields(data) {
		switch f.number {
		case fieldCommitTime:
			seconds, nanos := w.pair(f.bytes, fieldSeconds, fieldNanos)
			to.commitTime = time.Unix(int64(seconds.varint), int64(int32(nanos.varint))).UTC()
		case fieldSequence:
			to.transaction.Sequence = repeated(f.bytes, last.transaction.Sequence)
		case fieldTransaction:
			to.transaction.ID = repeated(f.bytes, last.transaction.ID)
		case fieldTag:
			to.transaction.Tag = repeated(f.bytes, last.transaction.Tag)
		case fieldSystem:
			to.transaction.System = f.varint != 0
		case fieldLast:
			to.transaction.LastInPartition = f.varint != 0
		case fieldRecords:
			to.transaction.Records = int(int32(f.varint))
		case fieldPartitions:
			to.transaction.Partitions = int(int32(f.varint))
		case fieldTable:
			to.table = repeated(f.bytes, last.table)
		case fieldModType:
			to.modType = spannerpb.ChangeStreamRecord_DataChangeRecord_ModType_name[int32(f.varint)]
		case fieldCaptureType:
			to.captureType = spannerpb.ChangeStreamRecord_DataChangeRecord_ValueCaptureType_name[int32(f.varint)]
		case fieldColumn:
			name, _ := w.pair(f.bytes, fieldColumnName, 0)
			p.names = append(p.names, name.bytes)
			p.columns = append(appendHeader(p.columns, fieldColumn, len(f.bytes)), f.bytes...)
		case fieldMod:
			p.mods = append(p.mods, f.bytes)
		}
	}
	d.mods, p.objects = d.mods[:0], p.objects[:0]
	for _, mod := range p.mods {
		d.mods = append(d.mods, rowcodec.Mod{
			Keys: p.object(&w, mod, fieldKeys),
			New:  p.object(&w, mod, fieldNewValues),
			Old:  p.object(&w, mod, fieldOldValues),
		})
	}
	if w.err != nil {
		return w.err
	}
	return d.emitData(p.columns, func() ([]rowcodec.Column, error) { return protoColumns(p.columns) })
}

// object spells one part of a mod as the other forms do: a JSON object, sorted by name.
func (p *protoWorkspace) object(w *walker, mod []byte, part protowire.Number) []byte {
	p.cells = p.cells[:0]
	for f := range w.fields(mod) {
		if f.number != part {
			continue
		}
		index, value := w.pair(f.bytes, fieldIndex, fieldValue)
		if index.varint >= uint64(len(p.names)) {
			w.fail(errors.New("a value refers to a column that is not in the column list"))
			return nil
		}
		p.cells = append(p.cells, protoCell{p.names[index.varint], value.bytes})
	}
	if len(p.cells) == 0 {
		return nil
	}
	slices.SortFunc(p.cells, func(a, b protoCell) int { return bytes.Compare(a.name, b.name) })
	b, start := p.objects, len(p.objects)
	for _, cell := range p.cells {
		b, _ = jsontext.AppendQuote(append(b, ','), cell.name) // a name that is not UTF-8 fails in the column list
		var ok bool
		b, ok = rowcodec.AppendValue(append(b, ':'), cell.value)
		if !ok {
			w.fail(errWire)
		}
	}
	b[start] = '{'
	p.objects = append(b, '}')
	return p.objects[start:]
}

// pair returns two fields of a message. One that is absent is zero.
func (w *walker) pair(message []byte, first, second protowire.Number) (a, b wireField) {
	for f := range w.fields(message) {
		switch f.number {
		case first:
			a = f
		case second:
			b = f
		}
	}
	return a, b
}

func protoColumns(encoded []byte) (columns []rowcodec.Column, err error) {
	var data spannerpb.ChangeStreamRecord_DataChangeRecord
	if proto.Unmarshal(encoded, &data) != nil {
		return nil, errWire
	}
	for _, c := range data.GetColumnMetadata() {
		columns = append(columns, rowcodec.Column{
			Column: tideline.Column{Name: c.GetName(), Type: TypeOf(c.GetType())},
			Key:    c.GetIsPrimaryKey(), Ordinal: c.GetOrdinalPosition(),
		})
	}
	return columns, nil
}
