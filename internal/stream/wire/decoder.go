package wire

import (
	"errors"
	"fmt"
	"iter"
	"sync"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/go-json-experiment/json"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/order/position"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// Field numbers of PartialResultSet.
const (
	fieldMetadata    = 1
	fieldValues      = 2
	fieldChunked     = 3
	fieldResumeToken = 4
)

// A workspace that has seen a larger message is dropped, with its buffers.
const maxPooledMessage = 2 << 20

// A decoder turns the messages of one query into records. It holds only what
// must last from one message to the next, since most queries are idle.
type decoder struct {
	workspaces *sync.Pool
	// workspace is set only while a message is being decoded.
	*workspace

	// decodeRow is chosen by the type of the query's one column.
	decodeRow   func(*decoder, value) error
	shape       structShape
	chunks      chunks
	resumeToken string
}

// A workspace is the buffers for decoding one message. A client has
// about as many as there are processors.
type workspace struct {
	// layouts is shared by all of them.
	layouts *layouts
	encoder rowcodec.Encoder
	// fields are the last data record's, whose strings the next one mostly repeats.
	fields  dataFields
	mods    []rowcodec.Mod
	rows    []value
	records []stream.Record

	json  jsonWorkspace
	proto protoWorkspace
}

func newWorkspaces(selection schema.Selection) *sync.Pool {
	shared := newLayouts(selection)
	return &sync.Pool{New: func() any { return &workspace{layouts: shared} }}
}

// decodeAll appends the records that PartialResultSets complete. With an error it
// returns those before the malformed one. They share no memory with the messages.
func (d *decoder) decodeAll(records []stream.Record, messages iter.Seq[[]byte]) (_ []stream.Record, err error) {
	d.workspace = d.workspaces.Get().(*workspace)
	d.records = records
	size := d.chunks.size
	for message := range messages {
		size += len(message)
		err = d.decodeMessage(message)
		if err != nil {
			err = fmt.Errorf("%w: %w", ErrMalformed, err)
			break
		}
	}
	records, d.records = d.records, nil
	if size <= maxPooledMessage {
		d.workspaces.Put(d.workspace)
	}
	d.workspace = nil
	return records, err
}

func (d *decoder) decodeMessage(message []byte) error {
	chunked, err := d.readEnvelope(message)
	if err != nil {
		return err
	}
	if len(d.rows) > 0 && d.decodeRow == nil {
		return errors.New("rows came before their metadata")
	}
	for i, row := range d.rows {
		continues := chunked && i == len(d.rows)-1
		if continues || d.chunks.pending() {
			if err := d.chunks.add(row); err != nil || continues {
				return err
			}
			row = d.chunks.take()
		}
		before := len(d.records)
		if err := d.decodeRow(d, row); err != nil {
			return err
		}
		if len(d.records) == before {
			return errUnknownKind
		}
	}
	return nil
}

func (d *decoder) readEnvelope(message []byte) (chunked bool, err error) {
	d.rows = d.rows[:0]
	for len(message) > 0 {
		var f wireField
		f, message, err = nextField(message)
		if err != nil {
			return false, err
		}
		switch {
		case f.number == fieldChunked && f.kind == protowire.VarintType:
			chunked = f.varint != 0
		case f.kind != protowire.BytesType:
		case f.number == fieldValues:
			d.rows = append(d.rows, f.bytes)
		case f.number == fieldResumeToken && d.resumeToken == "":
			d.resumeToken = string(f.bytes)
		case f.number == fieldMetadata:
			if err := d.readMetadata(f.bytes); err != nil {
				return false, err
			}
		}
	}
	return chunked, nil
}

func (d *decoder) readMetadata(encoded []byte) error {
	var metadata spannerpb.ResultSetMetadata
	if err := proto.Unmarshal(encoded, &metadata); err != nil {
		return errWire
	}
	columns := metadata.GetRowType().GetFields()
	if len(columns) != 1 {
		return fmt.Errorf("the query has %d columns, not one", len(columns))
	}
	switch t := columns[0].GetType(); t.GetCode() {
	case spannerpb.TypeCode_ARRAY:
		d.shape, d.decodeRow = shapeOf(t), (*decoder).decodeStructRow
	case spannerpb.TypeCode_JSON:
		d.decodeRow = (*decoder).decodeJSONRow
	case spannerpb.TypeCode_PROTO, spannerpb.TypeCode_BYTES:
		d.decodeRow = (*decoder).decodeProtoRow
	default:
		return fmt.Errorf("the query's column has type %s", t.GetCode())
	}
	return nil
}

func (d *decoder) emit(r stream.Record) error {
	if err := validate(&r); err != nil {
		return err
	}
	d.records = append(d.records, r)
	return nil
}

// emitData emits the data record in d.fields and d.mods. columns parses the
// record's column list; it is called only if encodedColumns is not cached.
func (d *decoder) emitData(encodedColumns []byte, columns func() ([]rowcodec.Column, error)) error {
	f := &d.fields
	changes, err := d.changes(encodedColumns, columns)
	if err != nil {
		return fmt.Errorf("table %q at %s: %w", f.table, f.commitTime.Format(time.RFC3339Nano), err)
	}
	return d.emit(stream.Record{
		Kind: stream.Data, Time: f.commitTime, Transaction: f.transaction, Changes: changes,
		ID: position.Identify(f.transaction.ID, f.transaction.Sequence),
	})
}

func (d *decoder) changes(encodedColumns []byte, columns func() ([]rowcodec.Column, error)) ([]rowcodec.Change, error) {
	header, err := d.fields.header()
	if err != nil {
		return nil, err
	}
	if len(d.mods) == 0 {
		return nil, errors.New("it has no mods")
	}
	layout, err := d.layouts.get(d.fields.table, encodedColumns, columns)
	if err != nil || layout == nil {
		return nil, err
	}
	changes := make([]rowcodec.Change, 0, len(d.mods))
	for _, mod := range d.mods {
		changes, err = d.encoder.Append(changes, layout, &header, mod)
		if err != nil {
			return nil, err
		}
	}
	return changes, nil
}

// jsonType is a column's type as the struct and JSON forms spell it.
type jsonType struct {
	Code       string    `json:"code"`
	Annotation string    `json:"type_annotation"`
	Element    *jsonType `json:"array_element_type"`
}

func (t *jsonType) name() tideline.Type {
	if t == nil {
		return ""
	}
	return rowcodec.TypeName(t.Code, t.Annotation, t.Element.name())
}

func parseType(text []byte) (tideline.Type, error) {
	var t jsonType
	if err := json.Unmarshal(text, &t); err != nil {
		return "", errors.New("a type is not a JSON object with a code")
	}
	return t.name(), nil
}

// TypeOf names a type given as a message. A code that this build does not
// know is named by its number.
func TypeOf(t *spannerpb.Type) tideline.Type {
	if t == nil {
		return ""
	}
	element := TypeOf(t.GetArrayElementType())
	return rowcodec.TypeName(t.GetCode().String(), t.GetTypeAnnotation().String(), element)
}
