package simulator

import (
	"time"

	"cloud.google.com/go/longrunning/autogen/longrunningpb"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/timestamppb"
)

// ListStatement adds a schema change to a database's operations, as committed at a
// time, or as under way if that is zero. It replaces an earlier one of the same text.
//
// It stages what the emulator cannot do, such as a swap of two tables' names. The
// schema upstream stays as it is, as it would if the two had the same columns.
func (s *Server) ListStatement(database, statement string, at time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.statements[database] == nil {
		s.statements[database] = map[string]time.Time{}
	}
	s.statements[database][statement] = at
}

// withStatements adds those to a reply of ListOperations. Protocol buffers merge when joined.
func (s *Server) withStatements(database string, reply []byte) []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	var list longrunningpb.ListOperationsResponse
	for statement, at := range s.statements[database] {
		update := &databasepb.UpdateDatabaseDdlMetadata{Database: database, Statements: []string{statement}}
		if !at.IsZero() {
			update.CommitTimestamps = []*timestamppb.Timestamp{timestamppb.New(at)}
		}
		list.Operations = append(list.Operations, &longrunningpb.Operation{
			Name: database + "/operations/simulated", Done: !at.IsZero(), Metadata: must(anypb.New(update)),
		})
	}
	return append(reply, must(proto.Marshal(&list))...)
}
