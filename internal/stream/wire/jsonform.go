package wire

import (
	"bytes"
	"errors"
	"strconv"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/jsonscan"
	"github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// This file reads the form of PostgreSQL-dialect streams: one JSONB value a row.

type jsonWorkspace struct {
	scanner jsonscan.Scanner
	// columns is the last record's column list, which is half of a small record.
	columns []byte
}

type jsonChildren struct {
	Start      time.Time `json:"start_timestamp"`
	Partitions []struct {
		Token   string   `json:"token"`
		Parents []string `json:"parent_partition_tokens"`
	} `json:"child_partitions"`
}

// The JSON library's own errors quote the text, which is row data.
var errJSON = errors.New("it is not JSON of the documented shape")

func (d *decoder) decodeJSONRow(row value) error {
	var w walker
	var isData bool
	var heartbeat, children jsontext.Value
	s := &d.json.scanner
	s.Reset(w.bytes(row))
	for more := s.Open('{', '}'); more; more = s.Next('}') {
		switch string(s.Name()) {
		case "data_change_record":
			isData = d.scanJSONData(s)
		case "heartbeat_record":
			heartbeat = s.Value()
		case "child_partitions_record":
			children = s.Value()
		default:
			s.Value()
		}
	}
	switch {
	case w.err != nil || !s.Done():
		return errJSON
	case isData:
		return d.emitData(d.json.columns, func() ([]rowcodec.Column, error) { return jsonColumns(d.json.columns) })
	case heartbeat.Kind() == '{':
		return d.decodeJSONHeartbeat(heartbeat)
	case children.Kind() == '{':
		return d.decodeJSONChildren(children)
	default:
		return errUnknownKind
	}
}

func (d *decoder) decodeJSONHeartbeat(text []byte) error {
	var heartbeat struct {
		Timestamp time.Time `json:"timestamp"`
	}
	if json.Unmarshal(text, &heartbeat) != nil {
		return errJSON
	}
	return d.emit(stream.Record{Kind: stream.Heartbeat, Time: heartbeat.Timestamp.UTC()})
}

func (d *decoder) decodeJSONChildren(text []byte) error {
	var children jsonChildren
	if json.Unmarshal(text, &children) != nil {
		return errJSON
	}
	record := stream.Record{Kind: stream.Children, Time: children.Start.UTC()}
	for _, child := range children.Partitions {
		record.Partitions = append(record.Partitions, stream.Partition(child))
	}
	return d.emit(record)
}

// scanJSONData fills in d.fields, d.mods and d.json.columns, and reports whether there was a record.
func (d *decoder) scanJSONData(s *jsonscan.Scanner) (present bool) {
	last, f, hasColumns := d.fields, &d.fields, false
	*f, d.mods = dataFields{}, d.mods[:0]
	for more := s.Open('{', '}'); more; more = s.Next('}') {
		present = true
		switch string(s.Name()) {
		case "commit_timestamp":
			if f.commitTime.UnmarshalText(s.Text()) != nil {
				s.Fail()
			}
			f.commitTime = f.commitTime.UTC()
		case "record_sequence":
			f.transaction.Sequence = repeated(s.Text(), last.transaction.Sequence)
		case "server_transaction_id":
			f.transaction.ID = repeated(s.Text(), last.transaction.ID)
		case "transaction_tag":
			f.transaction.Tag = repeated(s.Text(), last.transaction.Tag)
		case "is_system_transaction":
			f.transaction.System = scanBool(s)
		case "is_last_record_in_transaction_in_partition":
			f.transaction.LastInPartition = scanBool(s)
		case "number_of_records_in_transaction":
			f.transaction.Records = scanCount(s)
		case "number_of_partitions_in_transaction":
			f.transaction.Partitions = scanCount(s)
		case "table_name":
			f.table = repeated(s.Text(), last.table)
		case "mod_type":
			f.modType = repeated(s.Text(), last.modType)
		case "value_capture_type":
			f.captureType = repeated(s.Text(), last.captureType)
		case "column_types":
			if !s.SkipKnown(d.json.columns) {
				d.json.columns = append(d.json.columns[:0], s.Value()...)
			}
			hasColumns = jsontext.Value(d.json.columns).Kind() == '['
		case "mods":
			for more := s.Open('[', ']'); more; more = s.Next(']') {
				d.mods = append(d.mods, scanMod(s))
			}
		default:
			s.Value()
		}
	}
	if !hasColumns {
		d.json.columns = nil
	}
	return present
}

func scanMod(s *jsonscan.Scanner) (mod rowcodec.Mod) {
	for more := s.Open('{', '}'); more; more = s.Next('}') {
		switch name, value := s.Name(), s.Value(); string(name) {
		case "keys":
			mod.Keys = value
		case "new_values":
			mod.New = value
		case "old_values":
			mod.Old = value
		}
	}
	return mod
}

func scanBool(s *jsonscan.Scanner) bool {
	kind := s.Value().Kind()
	if kind != 't' && kind != 'f' && kind != 'n' {
		s.Fail()
	}
	return kind == 't'
}

// scanCount takes a string too, which is how Spanner spells an INT64 elsewhere.
func scanCount(s *jsonscan.Scanner) int {
	value := s.Value()
	n, err := strconv.Atoi(string(bytes.Trim(value, `"`)))
	if err != nil && value.Kind() != 'n' {
		s.Fail()
	}
	return n
}

func jsonColumns(text []byte) ([]rowcodec.Column, error) {
	var list []struct {
		Name    string   `json:"name"`
		Type    jsonType `json:"type"`
		Key     bool     `json:"is_primary_key"`
		Ordinal int64    `json:"ordinal_position"`
	}
	if err := json.Unmarshal(text, &list); err != nil {
		return nil, errJSON
	}
	columns := make([]rowcodec.Column, len(list))
	for i, c := range list {
		columns[i] = rowcodec.Column{
			Column:  tideline.Column{Name: c.Name, Type: c.Type.name()},
			Key:     c.Key,
			Ordinal: c.Ordinal,
		}
	}
	return columns, nil
}
