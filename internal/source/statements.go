package source

import (
	"context"
	"errors"
	"sync"
	"time"

	"cloud.google.com/go/longrunning/autogen/longrunningpb"
	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"google.golang.org/api/iterator"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline/internal/spannerdb"
)

// A Statement is a schema change that has committed.
type Statement struct {
	Text string
	At   time.Time
}

type schemaLog struct {
	mu    sync.Mutex
	admin *database.DatabaseAdminClient
	// refusal is kept so that a missing permission does not fill the audit log.
	refusal error
}

func (l *schemaLog) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.admin != nil {
		_ = l.admin.Close() // it has written nothing
	}
}

// Statements returns the schema changes that Spanner still lists, which are a
// week's, in no order. It needs the permission spanner.databaseOperations.list.
func (d *Database) Statements(ctx context.Context) (statements []Statement, err error) {
	l := &d.log
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.refusal != nil {
		return nil, l.refusal
	}
	if l.admin == nil {
		if l.admin, err = spannerdb.Admin(context.WithoutCancel(ctx)); err != nil {
			return nil, err
		}
	}
	operations := l.admin.ListOperations(ctx, &longrunningpb.ListOperationsRequest{Name: d.config.Database + "/operations"})
	for {
		operation, err := operations.Next()
		switch {
		case errors.Is(err, iterator.Done):
			return statements, nil
		case status.Code(err) == codes.PermissionDenied:
			l.refusal = err
			return nil, err
		case err != nil:
			return nil, err
		}
		var update databasepb.UpdateDatabaseDdlMetadata
		if operation.GetMetadata().UnmarshalTo(&update) != nil { // another kind of operation
			continue
		}
		// There is a time for each statement that has succeeded so far.
		for i, at := range update.GetCommitTimestamps()[:min(len(update.GetCommitTimestamps()), len(update.GetStatements()))] {
			statements = append(statements, Statement{update.GetStatements()[i], at.AsTime()})
		}
	}
}
