package wire

import (
	"slices"

	"cloud.google.com/go/spanner/apiv1/spannerpb"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// This file reads the form of GoogleSQL streams: nested arrays of structs.

// The slots of a data record's fields.
const (
	slotCommitTime = iota
	slotSequence
	slotTransaction
	slotTable
	slotColumns
	slotMods
	slotModType
	slotCaptureType
	slotTag
	slotSystem
	slotRecords
	slotPartitions
	slotLast
	dataSlots
)

var dataFieldNames = [dataSlots]string{
	slotCommitTime: "commit_timestamp", slotSequence: "record_sequence",
	slotTransaction: "server_transaction_id", slotTable: "table_name",
	slotColumns: "column_types", slotMods: "mods", slotModType: "mod_type",
	slotCaptureType: "value_capture_type", slotTag: "transaction_tag",
	slotSystem: "is_system_transaction", slotRecords: "number_of_records_in_transaction",
	slotPartitions: "number_of_partitions_in_transaction", slotLast: "is_last_record_in_transaction_in_partition",
}

// A structShape maps the position of each struct's fields to their slots.
// Going by name lets Spanner add and reorder fields.
type structShape struct {
	row, data, column, mod, heartbeat, children, child []int
}

func shapeOf(row *spannerpb.Type) structShape {
	data := fieldType(row, "data_change_record")
	children := fieldType(row, "child_partitions_record")
	return structShape{
		row:       slotsOf(row, "data_change_record", "heartbeat_record", "child_partitions_record"),
		data:      slotsOf(data, dataFieldNames[:]...),
		column:    slotsOf(fieldType(data, "column_types"), "name", "type", "is_primary_key", "ordinal_position"),
		mod:       slotsOf(fieldType(data, "mods"), "keys", "new_values", "old_values"),
		heartbeat: slotsOf(fieldType(row, "heartbeat_record"), "timestamp"),
		children:  slotsOf(children, "start_timestamp", "child_partitions"),
		child:     slotsOf(fieldType(children, "child_partitions"), "token", "parent_partition_tokens"),
	}
}

func fieldType(array *spannerpb.Type, name string) *spannerpb.Type {
	for _, field := range array.GetArrayElementType().GetStructType().GetFields() {
		if field.GetName() == name {
			return field.GetType()
		}
	}
	return nil
}

func slotsOf(array *spannerpb.Type, names ...string) []int {
	var slots []int
	for _, field := range array.GetArrayElementType().GetStructType().GetFields() {
		slots = append(slots, slices.Index(names, field.GetName()))
	}
	return slots
}

func (d *decoder) decodeStructRow(row value) error {
	var w walker
	for record := range w.items(row) {
		var kinds [3]value
		w.unpack(record, d.shape.row, kinds[:])
		for data := range w.items(kinds[0]) {
			w.fail(d.decodeStructData(data))
		}
		for heartbeat := range w.items(kinds[1]) {
			w.fail(d.decodeStructHeartbeat(heartbeat))
		}
		for children := range w.items(kinds[2]) {
			w.fail(d.decodeStructChildren(children))
		}
	}
	return w.err
}

func (d *decoder) decodeStructData(data value) error {
	var w walker
	var f [dataSlots]value
	w.unpack(data, d.shape.data, f[:])
	last := &d.fields
	*last = dataFields{
		commitTime: w.time(f[slotCommitTime]),
		transaction: tideline.Transaction{
			ID:       w.repeated(f[slotTransaction], last.transaction.ID),
			Sequence: w.repeated(f[slotSequence], last.transaction.Sequence),
			Tag:      w.repeated(f[slotTag], last.transaction.Tag), System: w.bool(f[slotSystem]),
			Records: w.int(f[slotRecords]), Partitions: w.int(f[slotPartitions]), LastInPartition: w.bool(f[slotLast]),
		},
		table:       w.repeated(f[slotTable], last.table),
		modType:     w.repeated(f[slotModType], last.modType),
		captureType: w.repeated(f[slotCaptureType], last.captureType),
	}
	d.mods = d.mods[:0]
	for mod := range w.items(f[slotMods]) {
		var m [3]value
		w.unpack(mod, d.shape.mod, m[:])
		d.mods = append(d.mods, rowcodec.Mod{Keys: w.bytes(m[0]), New: w.bytes(m[1]), Old: w.bytes(m[2])})
	}
	if w.err != nil {
		return w.err
	}
	return d.emitData(f[slotColumns], func() ([]rowcodec.Column, error) { return d.structColumns(f[slotColumns]) })
}

func (d *decoder) structColumns(list value) ([]rowcodec.Column, error) {
	var w walker
	var columns []rowcodec.Column
	types := make(map[string]tideline.Type) // a wide table has few, and parsing one is dear
	for column := range w.items(list) {
		var f [4]value
		w.unpack(column, d.shape.column, f[:])
		c := rowcodec.Column{
			Column:  tideline.Column{Name: w.string(f[0])},
			Key:     w.bool(f[2]),
			Ordinal: int64(w.int(f[3])),
		}
		text := w.bytes(f[1])
		c.Type = types[string(text)]
		if c.Type == "" {
			var err error
			c.Type, err = parseType(text)
			w.fail(err)
			types[string(text)] = c.Type
		}
		columns = append(columns, c)
	}
	return columns, w.err
}

func (d *decoder) decodeStructHeartbeat(heartbeat value) error {
	var w walker
	var f [1]value
	w.unpack(heartbeat, d.shape.heartbeat, f[:])
	record := stream.Record{Kind: stream.Heartbeat, Time: w.time(f[0])}
	if w.err != nil {
		return w.err
	}
	return d.emit(record)
}

func (d *decoder) decodeStructChildren(children value) error {
	var w walker
	var f [2]value
	w.unpack(children, d.shape.children, f[:])
	record := stream.Record{Kind: stream.Children, Time: w.time(f[0])}
	for child := range w.items(f[1]) {
		var c [2]value
		w.unpack(child, d.shape.child, c[:])
		partition := stream.Partition{Token: w.string(c[0])}
		for parent := range w.items(c[1]) {
			partition.Parents = append(partition.Parents, w.string(parent))
		}
		record.Partitions = append(record.Partitions, partition)
	}
	if w.err != nil {
		return w.err
	}
	return d.emit(record)
}
