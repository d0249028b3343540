package simulator

import (
	"net"
	"path"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// ServeAlone serves a timeline with no emulator behind it, so it answers only for
// sessions and change stream queries. On a listener in memory it can run on a fake clock.
func ServeAlone(listener net.Listener, database string, timeline *Timeline) (stream *Stream, stop func()) {
	stream = newStream(database, timeline, new(batchPool))
	server := grpc.NewServer(grpc.MaxConcurrentStreams(maxStreamsAConnection), grpc.WaitForHandlers(true),
		grpc.UnknownServiceHandler(stream.handleAlone), grpc.ForceServerCodecV2(rawCodec{}), tolerantKeepalive())
	go func() { _ = server.Serve(listener) }() // a failed listener shows in every client
	return stream, server.Stop
}

func (s *Stream) handleAlone(_ any, call grpc.ServerStream) error {
	var request []byte
	if err := call.RecvMsg(&request); err != nil {
		return err
	}
	method, _ := grpc.MethodFromServerStream(call)
	if path.Base(method) == "CreateSession" {
		return call.SendMsg(&spannerpb.Session{Name: s.Database + "/sessions/alone"})
	}
	query := new(spannerpb.ExecuteSqlRequest)
	if err := proto.Unmarshal(request, query); err != nil {
		return status.Error(codes.InvalidArgument, err.Error())
	}
	function, found := s.findCall(query.GetSql())
	if !found {
		return status.Error(codes.Unimplemented, "only the change stream is served")
	}
	return s.serve(call, streamRequest{ExecuteSqlRequest: query, call: function, streaming: true})
}
