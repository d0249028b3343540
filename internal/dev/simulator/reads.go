package simulator

import (
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
)

// A RowReader answers a read of a simulated stream's database.
type RowReader func(*spannerpb.ReadRequest) *spannerpb.PartialResultSet

// AnswerReads keeps such reads from the emulator, which serves only some hundreds a second.
func (s *Server) AnswerReads(reader RowReader) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reader = reader
}

func answerRead(call grpc.ServerStream, request []byte, reader RowReader) error {
	read := new(spannerpb.ReadRequest)
	if err := proto.Unmarshal(request, read); err != nil {
		return err
	}
	return call.SendMsg(reader(read))
}
