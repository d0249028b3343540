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

const (
	// Each page is a call of the admin API, of which a project may make five a second.
	// The list has a week's operations, so one page is nearly always all of it.
	pageSize  = 1000
	mostPages = 5
	// refusalLife is how long a listing that cannot succeed is not tried again, so
	// that a missing permission does not fill the audit log.
	refusalLife = 2 * time.Minute
)

// Listing statements fails with these until someone acts. Any other error may pass.
var (
	ErrMayNotList = errors.New("the permission spanner.databaseOperations.list is missing on the source")
	ErrLongList   = errors.New("the source has had too many schema changes in a week to list them")
)

// A Statement is a schema change.
type Statement struct {
	Text string
	// At is when it committed. It is zero for one that is under way, or waits its turn.
	At time.Time
}

type schemaLog struct {
	mu    sync.Mutex
	admin *database.DatabaseAdminClient
	// refusal is the error that the listing at the time refused had.
	refusal error
	refused time.Time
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
	if time.Since(l.refused) < refusalLife {
		return nil, l.refusal
	}
	if l.admin == nil {
		l.admin, err = spannerdb.Admin(context.WithoutCancel(ctx))
		if err != nil {
			return nil, err
		}
	}
	statements, err = l.list(ctx, d.config.Database)
	if errors.Is(err, ErrMayNotList) || errors.Is(err, ErrLongList) {
		l.refusal, l.refused = err, time.Now()
	}
	return statements, err
}

// list sends no filter. Spanner documents one only for an instance's operations,
// and nearly all of a database's are schema changes anyway.
func (l *schemaLog) list(ctx context.Context, database string) (statements []Statement, err error) {
	operations := l.admin.ListOperations(ctx, &longrunningpb.ListOperationsRequest{Name: database + "/operations"})
	operations.PageInfo().MaxSize = pageSize
	for pages := 0; ; {
		if page := operations.PageInfo(); page.Remaining() == 0 && page.Token != "" {
			pages++
		}
		if pages == mostPages {
			return nil, ErrLongList
		}
		operation, err := operations.Next()
		switch {
		case errors.Is(err, iterator.Done):
			return statements, nil
		case status.Code(err) == codes.PermissionDenied:
			return nil, ErrMayNotList
		case err != nil:
			return nil, err
		}
		statements = append(statements, statementsOf(operation)...)
	}
}

func statementsOf(operation *longrunningpb.Operation) (statements []Statement) {
	var update databasepb.UpdateDatabaseDdlMetadata
	if operation.GetMetadata().UnmarshalTo(&update) != nil { // another kind of operation
		return nil
	}
	// There is a time for each statement that has succeeded so far.
	times := update.GetCommitTimestamps()
	for i, text := range update.GetStatements() {
		if i < len(times) {
			statements = append(statements, Statement{text, times[i].AsTime()})
		} else if !operation.GetDone() {
			statements = append(statements, Statement{Text: text})
		}
	}
	return statements
}
