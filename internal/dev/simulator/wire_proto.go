package simulator

import (
	"encoding/base64"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/timestamppb"
)

// protoForm is the ChangeStreamRecord of MUTABLE_KEY_RANGE streams. The dialects
// differ only in the function and in the column's type.
type protoForm struct{ Config }

// unassigned is a number that no field of a record, and no type code, has.
const unassigned = 999

func (f protoForm) function() string {
	if f.Dialect == PostgreSQL {
		return "spanner.read_proto_bytes_"
	}
	return "READ_"
}

func (f protoForm) column() *spannerpb.StructType_Field {
	if f.Dialect == PostgreSQL {
		return field("read_proto_bytes_"+f.Stream, spannerpb.TypeCode_BYTES)
	}
	column := field("ChangeRecord", spannerpb.TypeCode_PROTO)
	column.Type.ProtoTypeFqn = string(proto.MessageName(&spannerpb.ChangeStreamRecord{}))
	return column
}

// value encodes a record; inner is the message in it.
func (f protoForm) value(record *spannerpb.ChangeStreamRecord, inner proto.Message) *structpb.Value {
	if f.UnknownFields {
		extra := protowire.AppendString(protowire.AppendTag(nil, unassigned, protowire.BytesType), unknownField)
		record.ProtoReflect().SetUnknown(extra)
		inner.ProtoReflect().SetUnknown(extra)
	}
	return text(base64.StdEncoding.EncodeToString(marshal(record)))
}

func typeProto(t *typeJSON) *spannerpb.Type {
	if t == nil {
		return nil
	}
	code, known := spannerpb.TypeCode_value[t.Code]
	if !known {
		code = unassigned
	}
	return &spannerpb.Type{
		Code:             spannerpb.TypeCode(code),
		ArrayElementType: typeProto(t.Element),
		TypeAnnotation:   spannerpb.TypeAnnotationCode(spannerpb.TypeAnnotationCode_value[t.Annotation]),
		ProtoTypeFqn:     t.ProtoName,
	}
}

func (f protoForm) data(d *dataRecord) *structpb.Value {
	op := spannerpb.ChangeStreamRecord_DataChangeRecord_ModType_value[string(d.Op)]
	capture := spannerpb.ChangeStreamRecord_DataChangeRecord_ValueCaptureType_value[string(d.Capture)]
	r := &spannerpb.ChangeStreamRecord_DataChangeRecord{
		CommitTimestamp:                      timestamppb.New(d.at.time()),
		RecordSequence:                       f.sequenceText(d.sequence),
		ServerTransactionId:                  d.tx.ID,
		IsLastRecordInTransactionInPartition: d.last,
		Table:                                d.Table.Name,
		ModType:                              spannerpb.ChangeStreamRecord_DataChangeRecord_ModType(op),
		ValueCaptureType:                     spannerpb.ChangeStreamRecord_DataChangeRecord_ValueCaptureType(capture),
		NumberOfRecordsInTransaction:         int32(len(d.tx.Records)),
		NumberOfPartitionsInTransaction:      int32(d.partitions),
		TransactionTag:                       d.tx.Tag,
		IsSystemTransaction:                  d.tx.System,
	}
	for ordinal, c := range d.columns {
		r.ColumnMetadata = append(r.ColumnMetadata, &spannerpb.ChangeStreamRecord_DataChangeRecord_ColumnMetadata{
			Name:            c.Name,
			Type:            typeProto(f.Dialect.describe(c.Type)),
			IsPrimaryKey:    c.Key,
			OrdinalPosition: int64(ordinal),
		})
	}
	values := func(row Row) (out []*spannerpb.ChangeStreamRecord_DataChangeRecord_ModValue) {
		for i, c := range r.ColumnMetadata {
			if value, ok := row[c.Name]; ok {
				out = append(out, &spannerpb.ChangeStreamRecord_DataChangeRecord_ModValue{
					ColumnMetadataIndex: int32(i), Value: must(structpb.NewValue(value)),
				})
			}
		}
		return out
	}
	for _, m := range d.Mods {
		r.Mods = append(r.Mods, &spannerpb.ChangeStreamRecord_DataChangeRecord_Mod{
			Keys: values(m.Keys), NewValues: values(m.New), OldValues: values(m.Old),
		})
	}
	return f.value(
		&spannerpb.ChangeStreamRecord{Record: &spannerpb.ChangeStreamRecord_DataChangeRecord_{DataChangeRecord: r}},
		r,
	)
}

func (f protoForm) heartbeat(at instant) *structpb.Value {
	r := &spannerpb.ChangeStreamRecord_HeartbeatRecord{Timestamp: timestamppb.New(at.time())}
	return f.value(
		&spannerpb.ChangeStreamRecord{Record: &spannerpb.ChangeStreamRecord_HeartbeatRecord_{HeartbeatRecord: r}},
		r,
	)
}

func (f protoForm) children(at instant, sequence int32, tokens, _ []string) *structpb.Value {
	r := &spannerpb.ChangeStreamRecord_PartitionStartRecord{
		StartTimestamp: timestamppb.New(at.time()), RecordSequence: f.sequenceText(sequence), PartitionTokens: tokens,
	}
	return f.value(
		&spannerpb.ChangeStreamRecord{
			Record: &spannerpb.ChangeStreamRecord_PartitionStartRecord_{PartitionStartRecord: r},
		},
		r,
	)
}

func (f protoForm) end(at instant, sequence int32, token string) *structpb.Value {
	r := &spannerpb.ChangeStreamRecord_PartitionEndRecord{
		EndTimestamp: timestamppb.New(at.time()), RecordSequence: f.sequenceText(sequence), PartitionToken: token,
	}
	return f.value(
		&spannerpb.ChangeStreamRecord{Record: &spannerpb.ChangeStreamRecord_PartitionEndRecord_{PartitionEndRecord: r}},
		r,
	)
}

func (f protoForm) event(at instant, sequence int32, token string, sources, destinations []string) *structpb.Value {
	r := &spannerpb.ChangeStreamRecord_PartitionEventRecord{
		CommitTimestamp: timestamppb.New(at.time()), RecordSequence: f.sequenceText(sequence), PartitionToken: token,
	}
	for _, source := range sources {
		r.MoveInEvents = append(r.MoveInEvents,
			&spannerpb.ChangeStreamRecord_PartitionEventRecord_MoveInEvent{SourcePartitionToken: source})
	}
	for _, destination := range destinations {
		r.MoveOutEvents = append(r.MoveOutEvents,
			&spannerpb.ChangeStreamRecord_PartitionEventRecord_MoveOutEvent{DestinationPartitionToken: destination})
	}
	return f.value(
		&spannerpb.ChangeStreamRecord{
			Record: &spannerpb.ChangeStreamRecord_PartitionEventRecord_{PartitionEventRecord: r},
		},
		r,
	)
}

func (protoForm) malformed() *structpb.Value {
	whole := marshal(&spannerpb.ChangeStreamRecord{Record: &spannerpb.ChangeStreamRecord_DataChangeRecord_{
		DataChangeRecord: &spannerpb.ChangeStreamRecord_DataChangeRecord{Table: "cut short"},
	}})
	return text(base64.StdEncoding.EncodeToString(whole[:len(whole)/2]))
}
