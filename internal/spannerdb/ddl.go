package spannerdb

import (
	"context"
	"crypto/sha256"
	"fmt"
	"strings"

	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// UpdateDDL changes a database's schema, and waits until that is done. That takes
// minutes to hours, and goes on when its caller gives up. So a caller that finds the
// same statements under way, its own or another's, waits for those.
func UpdateDDL(ctx context.Context, name string, ddl []string) error {
	admin, err := Admin(ctx)
	if err != nil {
		return err
	}
	defer admin.Close()
	for attempt := 1; ; attempt++ {
		id := operationID(ddl, attempt)
		request := &databasepb.UpdateDatabaseDdlRequest{Database: name, Statements: ddl, OperationId: id}
		op, refusal := admin.UpdateDatabaseDdl(ctx, request)
		if refusal == nil {
			return op.Wait(ctx)
		}
		if status.Code(refusal) != codes.AlreadyExists {
			return refusal
		}
		op, err := findOperation(ctx, admin, name, id)
		switch {
		case status.Code(err) == codes.NotFound: // it is a table or the like that exists
			return refusal
		case err != nil:
			return err
		case !op.Done():
			return op.Wait(ctx)
		}
	}
}

// IsUpdating reports whether [UpdateDDL] has submitted the statements, and Spanner
// has yet to finish them. It is false if that cannot be told.
func IsUpdating(ctx context.Context, name string, ddl []string) bool {
	admin, err := Admin(ctx)
	if err != nil {
		return false
	}
	defer admin.Close()
	for attempt := 1; ; attempt++ {
		op, err := findOperation(ctx, admin, name, operationID(ddl, attempt))
		if err != nil || !op.Done() {
			return err == nil
		}
	}
}

// operationID is the same in every process. Spanner takes an ID once, so statements
// that have failed, or whose effect was undone, come again as the next attempt.
func operationID(ddl []string, attempt int) string {
	sum := sha256.Sum256([]byte(strings.Join(ddl, ";")))
	return fmt.Sprintf("tideline_%x_%d", sum[:8], attempt)
}

// findOperation returns no error for an operation that has failed.
func findOperation(
	ctx context.Context, admin *database.DatabaseAdminClient, name, id string,
) (*database.UpdateDatabaseDdlOperation, error) {
	op := admin.UpdateDatabaseDdlOperation(name + "/operations/" + id)
	if err := op.Poll(ctx); err != nil && !op.Done() {
		return nil, err
	}
	return op, nil
}
