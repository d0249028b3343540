package bigtable

import (
	"encoding/base64"
	"encoding/json"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
)

func isBinary(t tideline.Type) bool { return t == tideline.TypeBytes || t == tideline.TypeProto }

// encode gives binary values as they are, arrays as JSON, and the rest as text.
func encode(table string, cell replica.Cell) (value []byte, err error) {
	if err := replica.CheckType(table, cell.Column); err != nil || replica.IsNull(cell.Value) {
		return nil, err
	}
	if _, isArray := cell.Type.Element(); isArray {
		value = cell.Value
	} else {
		var text string
		text, err = replica.Text(cell.Value)
		if err == nil && isBinary(cell.Type) {
			value, err = base64.StdEncoding.DecodeString(text)
		} else {
			value = []byte(text)
		}
	}
	if len(value) > maxCellBytes || len(cell.Name) > maxQualifierBytes {
		err = replica.Refusal("Bigtable allows 100 MiB for a cell, and 16 KiB for its name")
	}
	if err != nil {
		return nil, replica.Refuse(table, cell.Column, err)
	}
	return value, nil
}

func decode(t tideline.Type, value []byte) json.RawMessage {
	if _, isArray := t.Element(); isArray && json.Valid(value) {
		return value
	}
	if isBinary(t) {
		return replica.FromText(t, base64.StdEncoding.EncodeToString(value))
	}
	return replica.FromText(t, string(value))
}
