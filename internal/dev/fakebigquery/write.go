package fakebigquery

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/url"
	"regexp"
	"slices"
	"time"
	"unicode/utf8"

	"cloud.google.com/go/bigquery/storage/apiv1/storagepb"
	rest "google.golang.org/api/bigquery/v2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"
)

var (
	defaultStream = regexp.MustCompile(`^(projects/[^/]+/datasets/[^/]+)/tables/([^/]+)/streams/_default$`)
	// The groups are the digits that are kept.
	decimals = map[string]*regexp.Regexp{
		"NUMERIC":    regexp.MustCompile(`^(-?\d{1,29})(?:(\.\d{1,9})\d*)?$`),
		"BIGNUMERIC": regexp.MustCompile(`^(-?\d{1,38})(?:(\.\d{1,38})\d*)?$`),
	}
)

// protoKinds lists, for a column's type, the fields that this fake can read into it.
var protoKinds = map[string][]protoreflect.Kind{
	"BOOLEAN": {protoreflect.BoolKind}, "INTEGER": {protoreflect.Int64Kind}, "FLOAT": {protoreflect.DoubleKind},
	"STRING": {protoreflect.StringKind}, "NUMERIC": {protoreflect.StringKind}, "JSON": {protoreflect.StringKind},
	"BIGNUMERIC": {protoreflect.StringKind},
	"BYTES":      {protoreflect.BytesKind}, "DATE": {protoreflect.Int32Kind}, "TIMESTAMP": {protoreflect.Int64Kind},
}

var errNoTable = status.Error(codes.NotFound, "Requested entity was not found")

type writeService struct {
	storagepb.UnimplementedBigQueryWriteServer
	server *Server
}

// A connection is what one call of AppendRows remembers.
type connection struct {
	server  *Server
	stream  string
	headers metadata.MD
	// writers has the first writer's schema of each stream. Google's guide says to reconnect for another.
	writers map[string]*descriptorpb.DescriptorProto
	writer  *descriptorpb.DescriptorProto
	// schemas has each table's schema as the connection first saw it.
	schemas map[*table][]*rest.TableFieldSchema
	// hasChanges is whether its first rows had a change type.
	hasChanges *bool
}

// GetWriteStream serves Google's own client, which asks where a stream is.
func (w *writeService) GetWriteStream(
	_ context.Context, request *storagepb.GetWriteStreamRequest,
) (*storagepb.WriteStream, error) {
	return &storagepb.WriteStream{Name: request.GetName(), Type: storagepb.WriteStream_COMMITTED, Location: "us"}, nil
}

func (w *writeService) AppendRows(call storagepb.BigQueryWrite_AppendRowsServer) error {
	c := connection{
		server: w.server, schemas: make(map[*table][]*rest.TableFieldSchema),
		writers: make(map[string]*descriptorpb.DescriptorProto),
	}
	c.headers, _ = metadata.FromIncomingContext(call.Context())
	for {
		request, err := call.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		routing := c.headers.Get("x-goog-request-params") // which Google's client for Go leaves out
		if c.stream == "" && len(routing) > 0 &&
			!slices.Contains(routing, "write_stream="+url.QueryEscape(request.GetWriteStream())) {
			return status.Error(codes.InvalidArgument, "Cannot route on empty project id")
		}
		answer, err := c.append(request)
		if err == nil {
			err = call.Send(answer)
		}
		if err != nil {
			return err
		}
	}
}

func (c *connection) append(request *storagepb.AppendRowsRequest) (*storagepb.AppendRowsResponse, error) {
	if stream := request.GetWriteStream(); stream != "" && stream != c.stream {
		c.stream, c.writer = stream, nil
	}
	if given := request.GetProtoRows().GetWriterSchema().GetProtoDescriptor(); given != nil {
		c.writers[c.stream] = cmp.Or(c.writers[c.stream], given)
		c.writer = c.writers[c.stream]
	}
	names := defaultStream.FindStringSubmatch(c.stream)
	encoded := request.GetProtoRows().GetRows().GetSerializedRows()
	if names == nil || c.writer == nil || len(encoded) == 0 ||
		request.Offset != nil || proto.Size(request) >= maxRequestBytes {
		return nil, status.Error(codes.InvalidArgument,
			"A request needs a default stream, a schema, rows, no offset and less than 20 MB")
	}
	t, fields, faults, err := c.resolve(names[1], names[2])
	if faults.Observe != nil {
		faults.Observe(c.headers, request)
	}
	if err == nil && faults.Append != nil {
		err = faults.Append(names[2])
	}
	if err != nil {
		return nil, err
	}
	hasChanges := slices.ContainsFunc(c.writer.GetField(), func(field *descriptorpb.FieldDescriptorProto) bool {
		return field.GetName() == changeType
	})
	if err := c.admitChanges(t, hasChanges); err != nil {
		return nil, err
	}
	check := func(row Row) error {
		if faults.Row != nil && faults.Row(row) != "" {
			return errors.New(faults.Row(row))
		} else if hasChanges {
			return t.checkChange(row)
		}
		return nil
	}
	var rows []Row
	if faults.Divert != nil {
		faults.Divert(request)
	} else {
		var refused []*storagepb.RowError
		rows, refused, err = decode(c.writer, fields, encoded, check)
		if err != nil {
			return nil, err
		} else if refused != nil {
			failure := status.New(codes.InvalidArgument, "Errors found while processing rows").Proto()
			return &storagepb.AppendRowsResponse{
				Response:  &storagepb.AppendRowsResponse_Error{Error: failure},
				RowErrors: refused,
			}, nil
		}
	}
	if faults.Forget {
		rows = nil
	}
	c.server.mu.Lock()
	if hasChanges {
		t.apply(rows, time.Now())
	} else {
		t.rows = append(t.rows, rows...)
	}
	t.count += len(encoded)
	c.server.mu.Unlock()
	if faults.LoseAnswer != nil && faults.LoseAnswer(names[2]) {
		return nil, status.Error(codes.Aborted, "Closing the stream because server is restarted")
	}
	return &storagepb.AppendRowsResponse{
		WriteStream: c.stream,
		Response: &storagepb.AppendRowsResponse_AppendResult_{
			AppendResult: &storagepb.AppendRowsResponse_AppendResult{},
		},
	}, nil
}

// resolve returns a table with the schema by which this connection judges its rows.
func (c *connection) resolve(dataset, name string) (*table, []*rest.TableFieldSchema, Faults, error) {
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	d := c.server.datasets[dataset]
	if d == nil {
		return nil, nil, Faults{}, errNoTable
	}
	t := d.tables[name]
	if t == nil || t.Schema == nil || t.unknown > 0 {
		if t != nil {
			t.unknown--
		}
		if d.faults.Vague {
			return nil, nil, Faults{}, status.Error(codes.PermissionDenied,
				"Permission 'TABLES_UPDATE_DATA' denied (or it may not exist)")
		}
		return nil, nil, Faults{}, errNoTable
	}
	if d.faults.ReadOnly {
		return nil, nil, Faults{}, status.Error(codes.PermissionDenied, "Permission 'TABLES_UPDATE_DATA' denied")
	}
	if t.lag == 0 {
		t.visible = t.Schema.Fields
	}
	if c.schemas[t] == nil {
		c.schemas[t] = slices.Concat(t.visible, pseudoColumns)
	}
	for _, field := range c.writer.GetField() {
		if findField(c.schemas[t], field.GetName()) == nil {
			t.lag = max(t.lag-1, 0)
			if d.faults.Vague {
				return nil, nil, Faults{}, status.Error(codes.InvalidArgument, "Request contains an invalid argument")
			}
			failure, err := status.New(codes.InvalidArgument, "Input schema has more fields than BigQuery schema").
				WithDetails(&storagepb.StorageError{Code: storagepb.StorageError_SCHEMA_MISMATCH_EXTRA_FIELDS})
			return nil, nil, Faults{}, cmp.Or(err, failure.Err())
		}
	}
	return t, c.schemas[t], d.faults, nil
}

func decode(
	writer *descriptorpb.DescriptorProto, fields []*rest.TableFieldSchema, encoded [][]byte, check func(Row) error,
) (rows []Row, refused []*storagepb.RowError, err error) {
	file, err := protodesc.NewFile(&descriptorpb.FileDescriptorProto{
		Name:        new("writer.proto"),
		MessageType: []*descriptorpb.DescriptorProto{writer},
	}, nil)
	if err != nil {
		return nil, nil, status.Errorf(codes.InvalidArgument, "Invalid proto schema: %v", err)
	}
	message := file.Messages().Get(0)
	for i := range message.Fields().Len() {
		given := message.Fields().Get(i)
		column := findField(fields, string(given.Name()))
		if !slices.Contains(protoKinds[column.Type], given.Kind()) || given.IsList() != (column.Mode == "REPEATED") {
			return nil, nil, status.Errorf(codes.InvalidArgument,
				"The proto field mismatched with BigQuery field at %s", given.Name())
		}
	}
	for i, bytes := range encoded {
		row, err := decodeRow(message, fields, bytes)
		if err == nil {
			err = check(row)
		}
		if err != nil {
			refused = append(refused,
				&storagepb.RowError{Index: int64(i), Code: storagepb.RowError_FIELDS_ERROR, Message: err.Error()})
		}
		rows = append(rows, row)
	}
	return rows, refused, nil
}

func decodeRow(
	descriptor protoreflect.MessageDescriptor, fields []*rest.TableFieldSchema, encoded []byte,
) (Row, error) {
	message := dynamicpb.NewMessage(descriptor)
	if err := proto.Unmarshal(encoded, message); err != nil || len(message.GetUnknown()) > 0 {
		return nil, errors.New("the row does not match its schema")
	}
	row := make(Row)
	for field, value := range message.Range {
		column := findField(fields, string(field.Name()))
		values := []protoreflect.Value{value}
		if field.IsList() {
			values = nil
			for i := range value.List().Len() {
				values = append(values, value.List().Get(i))
			}
		}
		var converted []any
		for _, value := range values {
			cell, valid := convert(column.Type, value)
			if !valid {
				return nil, fmt.Errorf("invalid %s value %v in field %s", column.Type, value, column.Name)
			}
			converted = append(converted, cell)
		}
		row[column.Name] = converted
		if !field.IsList() {
			row[column.Name] = converted[0]
		}
	}
	for _, column := range fields {
		if column.Mode == "REQUIRED" && row[column.Name] == nil {
			return nil, fmt.Errorf("required field %s is missing", column.Name)
		}
	}
	return row, nil
}

func convert(columnType string, value protoreflect.Value) (cell any, valid bool) {
	inRange := func(t time.Time) (any, bool) { return t.UTC(), t.UTC().Year() >= 1 && t.UTC().Year() <= 9999 }
	switch columnType {
	case "DATE":
		return inRange(time.Unix(value.Int()*24*60*60, 0))
	case "TIMESTAMP":
		return inRange(time.UnixMicro(value.Int()))
	case "NUMERIC", "BIGNUMERIC":
		form := decimals[columnType]
		return form.ReplaceAllString(value.String(), "$1$2"), form.MatchString(value.String())
	case "JSON":
		return value.String(), json.Valid([]byte(value.String()))
	case "STRING":
		return value.String(), utf8.ValidString(value.String())
	default:
		return value.Interface(), true
	}
}
