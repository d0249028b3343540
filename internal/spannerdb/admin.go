package spannerdb

import (
	"context"
	"strings"
	"time"

	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"

	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// Admin returns a client of the database admin API. The caller must close it.
func Admin(ctx context.Context) (*database.DatabaseAdminClient, error) {
	options, err := ClientOptions()
	if err != nil {
		return nil, err
	}
	return database.NewDatabaseAdminClient(ctx, options...)
}

// Create makes a GoogleSQL database with the given schema.
func Create(ctx context.Context, name string, ddl []string) error {
	admin, err := Admin(ctx)
	if err != nil {
		return err
	}
	defer admin.Close()
	instance, id, _ := strings.Cut(name, "/databases/")
	op, err := admin.CreateDatabase(ctx, &databasepb.CreateDatabaseRequest{
		Parent:          instance,
		CreateStatement: "CREATE DATABASE " + schema.GoogleSQL.Quote(id),
		ExtraStatements: ddl,
	})
	if err != nil {
		return err
	}
	_, err = op.Wait(ctx)
	return err
}

// AwaitCreation returns once the database is not being created, or if it cannot tell.
func AwaitCreation(ctx context.Context, name string) {
	admin, err := Admin(ctx)
	if err != nil {
		return
	}
	defer admin.Close()
	for looks := 1; ; looks++ {
		db, err := admin.GetDatabase(ctx, &databasepb.GetDatabaseRequest{Name: name})
		if err != nil || db.GetState() != databasepb.Database_CREATING ||
			wait.Sleep(ctx, wait.Backoff(looks, 100*time.Millisecond, 5*time.Second)) != nil {
			return
		}
	}
}
