package frontend

import (
	"context"
	"errors"
	"io"

	"cloud.google.com/go/iam/apiv1/iampb"
	"cloud.google.com/go/longrunning/autogen/longrunningpb"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// handle serves every call.
func (s *Server) handle(_ any, stream grpc.ServerStream) error {
	c, err := receive(stream)
	if err != nil {
		return err
	}
	c.principal, err = s.tokens.authenticate(c.get("authorization"))
	end := s.record.begin(c)
	if err == nil {
		err = s.serve(c)
	}
	end(err)
	return err
}

func (s *Server) serve(c *call) error {
	if err := c.checkRouting(); err != nil {
		return err
	}
	if err := s.policy.authorize(c); err != nil {
		return err
	}
	if !c.isData() {
		return s.serveAdmin(c)
	}
	if s.operations.isCreating(c.database) {
		return status.Errorf(codes.FailedPrecondition, "Database %s is still being created.", c.database)
	}
	if create, ok := c.request.(*spannerpb.CreateSessionRequest); ok {
		return s.forward(c, func(reply encoded) {
			s.policy.noteSession(create, decode(reply, &spannerpb.Session{}).GetName())
		})
	}
	return s.transactions.run(c, s.forward)
}

func (s *Server) serveAdmin(c *call) error {
	var reply proto.Message
	var err error
	switch request := c.request.(type) {
	case *iampb.TestIamPermissionsRequest:
		reply = s.policy.test(c.principal, request)
	case *databasepb.CreateDatabaseRequest:
		reply, err = s.operations.createDatabase(c.Context(), request)
	case *databasepb.GetDatabaseRequest:
		reply, err = s.operations.getDatabase(c.Context(), request)
	case *databasepb.UpdateDatabaseDdlRequest:
		reply, err = s.operations.updateDDL(c.Context(), request)
	case *longrunningpb.GetOperationRequest:
		reply, err = s.operations.get(c.Context(), request)
	case *longrunningpb.ListOperationsRequest:
		reply, err = s.operations.list(c.Context(), request)
	default:
		return s.forward(c, nil)
	}
	if err != nil {
		return err
	}
	return c.SendMsg(reply)
}

// forward passes a call upstream. If inspect is not nil, it sees the first reply before the client does.
func (s *Server) forward(c *call, inspect func(encoded)) error {
	ctx, cancel := context.WithCancel(c.Context())
	defer cancel()
	conn, release, err := s.lines.take()
	if err != nil {
		return err
	}
	defer release()
	upstream, err := conn.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, c.path,
		grpc.ForceCodecV2(passCodec{}))
	if err != nil {
		return err
	}
	// After io.EOF the status comes from RecvMsg.
	if err := upstream.SendMsg(c.request); err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	for {
		var reply encoded
		err := upstream.RecvMsg(&reply)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			trailer := upstream.Trailer()
			trailer.Delete("grpc-status-details-bin") // err has them
			c.SetTrailer(trailer)
			return err
		}
		if inspect != nil {
			inspect(reply)
			inspect = nil
		}
		if err := c.SendMsg(reply); err != nil {
			return err
		}
	}
}
