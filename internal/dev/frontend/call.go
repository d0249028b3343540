package frontend

import (
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	// Requests are decoded by their registered types.
	_ "cloud.google.com/go/spanner/admin/instance/apiv1/instancepb"
)

var databasePattern = regexp.MustCompile(`^projects/[^/]+/instances/[^/]+/databases/[^/]+`)

// A call is one that is being served. Each of Spanner's methods takes one request.
type call struct {
	grpc.ServerStream
	// path is like /google.spanner.v1.Spanner/Commit, and method its last part.
	path, method string
	header       metadata.MD
	request      proto.Message
	// resource is what the request is about, and database the one that it is in, if any.
	resource, database string
	principal          string
}

func receive(stream grpc.ServerStream) (*call, error) {
	c := &call{ServerStream: stream}
	c.path, _ = grpc.MethodFromServerStream(stream)
	c.header, _ = metadata.FromIncomingContext(stream.Context())
	name := protoreflect.FullName(strings.ReplaceAll(strings.TrimPrefix(c.path, "/"), "/", "."))
	found, _ := protoregistry.GlobalFiles.FindDescriptorByName(name)
	method, ok := found.(protoreflect.MethodDescriptor)
	if !ok {
		return nil, status.Errorf(codes.Unimplemented, "unknown method %s", c.path)
	}
	input, err := protoregistry.GlobalTypes.FindMessageByName(method.Input().FullName())
	if err != nil {
		return nil, err
	}
	c.method, c.request = string(method.Name()), input.New().Interface()
	if err := stream.RecvMsg(c.request); err != nil {
		return nil, err
	}
	c.resource = resourceOf(c.request.ProtoReflect())
	c.database = databasePattern.FindString(c.resource)
	return c, nil
}

func resourceOf(request protoreflect.Message) string {
	for _, name := range []protoreflect.Name{"session", "database", "name", "parent", "resource"} {
		field := request.Descriptor().Fields().ByName(name)
		if field != nil && field.Kind() == protoreflect.StringKind {
			return request.Get(field).String()
		}
	}
	return ""
}

func (c *call) get(header string) string { return strings.Join(c.header.Get(header), ",") }

// isData is true for the calls of sessions, and false for those of the admin APIs.
func (c *call) isData() bool { return strings.HasPrefix(c.path, "/google.spanner.v1.") }

// checkRouting refuses a call that a front end, which does not read requests, could not route.
func (c *call) checkRouting() error {
	params, _ := url.ParseQuery(c.get("x-goog-request-params"))
	named := false
	for _, values := range params {
		named = named || slices.Contains(values, c.resource)
	}
	if !named {
		return status.Errorf(codes.InvalidArgument, "x-goog-request-params does not name %s", c.resource)
	}
	if c.isData() && c.get("google-cloud-resource-prefix") != c.database {
		return status.Errorf(codes.InvalidArgument, "google-cloud-resource-prefix does not name %s", c.database)
	}
	return nil
}

func (c *call) selector() *spannerpb.TransactionSelector {
	request, ok := c.request.(interface {
		GetTransaction() *spannerpb.TransactionSelector
	})
	if ok {
		return request.GetTransaction()
	}
	return nil
}

// begins returns the options of the transaction that the call begins. It is nil for a single read.
func (c *call) begins() *spannerpb.TransactionOptions {
	switch request := c.request.(type) {
	case *spannerpb.BeginTransactionRequest:
		return request.GetOptions()
	case *spannerpb.CommitRequest:
		return request.GetSingleUseTransaction()
	default:
		return c.selector().GetBegin()
	}
}

// transactionID returns the ID of the transaction that the call goes on with, if any.
func (c *call) transactionID() string {
	if request, ok := c.request.(interface{ GetTransactionId() []byte }); ok {
		return string(request.GetTransactionId())
	}
	return string(c.selector().GetId())
}

// An encoded message is passed on as it is.
type encoded []byte

// passCodec is the usual codec, but for encoded messages.
type passCodec struct{}

func (passCodec) Name() string { return "" }

func (passCodec) Marshal(v any) (mem.BufferSlice, error) {
	switch v := v.(type) {
	case encoded:
		return mem.BufferSlice{mem.SliceBuffer(v)}, nil
	case proto.Message:
		data, err := proto.Marshal(v)
		return mem.BufferSlice{mem.SliceBuffer(data)}, err
	default:
		return nil, fmt.Errorf("cannot send a %T", v)
	}
}

func (passCodec) Unmarshal(data mem.BufferSlice, into any) error {
	switch into := into.(type) {
	case *encoded:
		*into = data.Materialize()
		return nil
	case proto.Message:
		return proto.Unmarshal(data.Materialize(), into)
	default:
		return fmt.Errorf("cannot receive a %T", into)
	}
}
