package simulator

import (
	"fmt"
	"hash/fnv"
	"slices"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"
)

// mirror passes a commit on, and adds its mutations to a timeline that is
// [Config.Mirrored]. It does for any client what a [Writer] does for a workload.
func (s *Server) mirror(call grpc.ServerStream, method string, request []byte, t *Timeline) error {
	var commit spannerpb.CommitRequest
	if err := proto.Unmarshal(request, &commit); err != nil {
		return status.Error(codes.InvalidArgument, err.Error())
	}
	// The lock is held from before the timestamp is chosen, so that no query passes it meanwhile.
	t.mu.Lock()
	defer t.mu.Unlock()
	var records []Record
	for _, mutation := range commit.GetMutations() {
		more, err := t.recordsOf(mutation)
		if err != nil {
			return status.Error(codes.Unimplemented, err.Error())
		}
		records = append(records, more...)
	}
	return s.forward(call, method, request, func(reply []byte) error {
		var response spannerpb.CommitResponse
		if err := proto.Unmarshal(reply, &response); err != nil {
			return err
		}
		// A multiplexed session may be told to commit again, and then has no timestamp yet.
		if response.GetCommitTimestamp() != nil {
			at := instantOf(response.GetCommitTimestamp().AsTime())
			if at <= t.closed {
				return fmt.Errorf("the database's clock says %s, but the stream has passed %s", at, t.closed)
			}
			t.transact(at, &Transaction{Records: records})
			t.closed, t.last = at, at
		}
		return call.SendMsg(reply)
	})
}

// recordsOf returns a record for each row of a mutation.
func (t *Timeline) recordsOf(mutation *spannerpb.Mutation) (records []Record, err error) {
	op, write := Insert, mutation.GetInsert()
	if update := mutation.GetUpdate(); update != nil {
		op, write = Update, update
	}
	if deletion := mutation.GetDelete(); len(deletion.GetKeySet().GetKeys()) > 0 {
		op = Delete
		write = &spannerpb.Mutation_Write{
			Table: deletion.GetTable(), Columns: []string{"id"}, Values: deletion.GetKeySet().GetKeys(),
		}
	}
	i := slices.IndexFunc(t.tables, func(table *Table) bool { return table.Name == write.GetTable() })
	if i < 0 {
		return nil, fmt.Errorf(
			"only inserts, updates and deletes by key of the timeline's tables are mirrored: %v",
			mutation,
		)
	}
	for _, values := range write.GetValues() {
		row := namedValues(write.GetColumns(), values)
		records = append(records, Record{Partition: t.ownerOf(row["id"]), Table: t.tables[i], Op: op, Rows: []Row{row}})
	}
	return records, nil
}

func namedValues(columns []string, values *structpb.ListValue) Row {
	row := Row{}
	for i, value := range values.GetValues() {
		row[columns[i]] = value.AsInterface()
	}
	return row
}

func (t *Timeline) ownerOf(id any) string {
	hash := fnv.New32a()
	fmt.Fprint(hash, id)
	return t.created[hash.Sum32()%uint32(len(t.created))].token
}
