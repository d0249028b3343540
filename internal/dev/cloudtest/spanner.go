package main

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"

	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"github.com/googleapis/gax-go/v2"
	"google.golang.org/api/iterator"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/spannerdb"
)

// refusals are the answers after which a database was surely not created by the request.
var refusals = []codes.Code{
	codes.AlreadyExists, codes.PermissionDenied, codes.Unauthenticated, codes.NotFound,
	codes.InvalidArgument, codes.FailedPrecondition, codes.ResourceExhausted,
}

// An instance is the Spanner instance that the user named.
type instance struct {
	name  string
	admin *database.DatabaseAdminClient
}

func reachInstance(ctx context.Context, name string) (*instance, error) {
	admin, err := spannerdb.Admin(context.WithoutCancel(ctx)) // it must outlive a Ctrl-C
	if err != nil {
		return nil, fmt.Errorf("cannot make a client; `gcloud auth application-default login` gives it credentials: %w",
			err)
	}
	in := &instance{name, admin}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	// Retries would hide the cause behind a timeout.
	noRetries := gax.WithRetry(func() gax.Retryer { return nil })
	_, err = admin.ListDatabases(ctx, &databasepb.ListDatabasesRequest{Parent: name, PageSize: 1}, noRetries).Next()
	if err != nil && !errors.Is(err, iterator.Done) {
		in.close()
		return nil, in.explain(err)
	}
	return in, nil
}

func (in *instance) close() { _ = in.admin.Close() }

func (in *instance) explain(err error) error {
	switch status.Code(err) {
	case codes.NotFound:
		return fmt.Errorf("%s does not exist; `gcloud spanner instances list` shows those that do: %w", in.name, err)
	case codes.PermissionDenied:
		return fmt.Errorf("check the name %s, and that you have roles/spanner.databaseAdmin on it: %w", in.name, err)
	case codes.Unauthenticated:
		return fmt.Errorf("your credentials were refused; `gcloud auth application-default login` renews them: %w", err)
	case codes.Unavailable, codes.DeadlineExceeded:
		return fmt.Errorf("cannot reach Spanner; check your network and any endpoint: %w", err)
	default:
		return err
	}
}

// create asks for a database, and returns a function that waits until it is ready.
func (in *instance) create(ctx context.Context, made *inventory, name string, ddl []string) (func() error, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	asking, cancel := uninterrupted(ctx)
	defer cancel()
	operation, err := in.admin.CreateDatabase(asking, &databasepb.CreateDatabaseRequest{
		Parent:          in.name,
		CreateStatement: "CREATE DATABASE " + schema.GoogleSQL.Quote(path.Base(name)),
		ExtraStatements: ddl,
	})
	if !slices.Contains(refusals, status.Code(err)) {
		in.expect(made, name)
	}
	if err != nil {
		return nil, fmt.Errorf("create %s: %w", name, in.explain(err))
	}
	return func() error {
		if _, err := operation.Wait(ctx); err != nil {
			return fmt.Errorf("create %s: %w", name, err)
		}
		return nil
	}, nil
}

// expect adds a database to the inventory.
func (in *instance) expect(made *inventory, name string) {
	made.add("database "+name, func(ctx context.Context) error {
		spannerdb.AwaitCreation(ctx, name)
		err := in.admin.DropDatabase(ctx, &databasepb.DropDatabaseRequest{Database: name})
		if status.Code(err) == codes.NotFound {
			return nil
		}
		return err
	})
}
