package simulator

import (
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/protobuf/types/known/structpb"
)

// jsonForm is the PostgreSQL dialect's one JSONB column.
type jsonForm struct{ Config }

// jsonTime has a numeric offset, like the emulator's, where GoogleSQL has Z.
const jsonTime = "2006-01-02T15:04:05.999999999-07:00"

// The fields of these structs are in alphabetical order, as on the wire.
type (
	unknownJSON struct {
		Unknown []map[string]string `json:"added_later,omitempty"`
	}
	recordJSON struct {
		unknownJSON
		Children  *childrenJSON  `json:"child_partitions_record,omitempty"`
		Data      *dataJSON      `json:"data_change_record,omitempty"`
		Heartbeat *heartbeatJSON `json:"heartbeat_record,omitempty"`
	}
	dataJSON struct {
		unknownJSON
		Columns     []columnJSON `json:"column_types"`
		Commit      string       `json:"commit_timestamp"`
		Last        bool         `json:"is_last_record_in_transaction_in_partition"`
		System      bool         `json:"is_system_transaction"`
		Op          Op           `json:"mod_type"`
		Mods        []modJSON    `json:"mods"`
		Partitions  int          `json:"number_of_partitions_in_transaction"`
		Records     int          `json:"number_of_records_in_transaction"`
		Sequence    string       `json:"record_sequence"`
		Transaction string       `json:"server_transaction_id"`
		Table       string       `json:"table_name"`
		Tag         string       `json:"transaction_tag"`
		Capture     Capture      `json:"value_capture_type"`
	}
	columnJSON struct {
		unknownJSON
		Key     bool      `json:"is_primary_key"`
		Name    string    `json:"name"`
		Ordinal int       `json:"ordinal_position"`
		Type    *typeJSON `json:"type"`
	}
	modJSON struct {
		unknownJSON
		Keys Row `json:"keys"`
		New  Row `json:"new_values"`
		Old  Row `json:"old_values"`
	}
	heartbeatJSON struct {
		unknownJSON
		Timestamp string `json:"timestamp"`
	}
	childrenJSON struct {
		unknownJSON
		Children []childJSON `json:"child_partitions"`
		Sequence string      `json:"record_sequence"`
		Start    string      `json:"start_timestamp"`
	}
	childJSON struct {
		unknownJSON
		Parents []*string `json:"parent_partition_tokens"`
		Token   string    `json:"token"`
	}
)

func (jsonForm) function() string { return "spanner.read_json_" }

func (f jsonForm) column() *spannerpb.StructType_Field {
	column := field("read_json_"+f.Stream, spannerpb.TypeCode_JSON)
	column.Type.TypeAnnotation = spannerpb.TypeAnnotationCode_PG_JSONB
	return column
}

func (f jsonForm) unknown() unknownJSON {
	if !f.UnknownFields {
		return unknownJSON{}
	}
	// A known name inside catches a reader that searches the text.
	return unknownJSON{[]map[string]string{{"commit_timestamp": `"}]`}}}
}

func (f jsonForm) value(record recordJSON) *structpb.Value {
	record.unknownJSON = f.unknown()
	return text(jsonText(record))
}

func (f jsonForm) data(d *dataRecord) *structpb.Value {
	record := &dataJSON{
		unknownJSON: f.unknown(),
		Commit:      d.at.time().Format(jsonTime),
		Last:        d.last,
		System:      d.tx.System,
		Op:          d.Op,
		Mods:        []modJSON{},
		Partitions:  d.partitions,
		Records:     len(d.tx.Records),
		Sequence:    f.sequenceText(d.sequence),
		Transaction: d.tx.ID,
		Table:       d.Table.Name,
		Tag:         d.tx.Tag,
		Capture:     d.Capture,
	}
	for ordinal, c := range d.columns {
		record.Columns = append(
			record.Columns,
			columnJSON{f.unknown(), c.Key, c.Name, ordinal, f.Dialect.describe(c.Type)},
		)
	}
	for _, m := range d.Mods {
		record.Mods = append(record.Mods, modJSON{f.unknown(), m.Keys, m.New, m.Old})
	}
	return f.value(recordJSON{Data: record})
}

func (f jsonForm) heartbeat(at instant) *structpb.Value {
	return f.value(recordJSON{Heartbeat: &heartbeatJSON{f.unknown(), at.time().Format(jsonTime)}})
}

func (f jsonForm) children(at instant, sequence int32, tokens, parents []string) *structpb.Value {
	nullable := make([]*string, len(parents))
	for i, parent := range parents {
		if parent != nullToken {
			nullable[i] = &parent
		}
	}
	record := &childrenJSON{
		unknownJSON: f.unknown(),
		Sequence:    f.sequenceText(sequence),
		Start:       at.time().Format(jsonTime),
	}
	for _, token := range tokens {
		record.Children = append(record.Children, childJSON{f.unknown(), nullable, token})
	}
	return f.value(recordJSON{Children: record})
}

func (jsonForm) malformed() *structpb.Value {
	return text(`{"data_change_record":{"commit_timestamp":"2026-`)
}
