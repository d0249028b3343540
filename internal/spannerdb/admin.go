package spannerdb

import (
	"context"
	"strings"

	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
)

// Create makes a GoogleSQL database with the given schema.
func Create(ctx context.Context, name string, ddl []string) error {
	admin, err := database.NewDatabaseAdminClient(ctx)
	if err != nil {
		return err
	}
	defer admin.Close()
	instance, id, _ := strings.Cut(name, "/databases/")
	op, err := admin.CreateDatabase(ctx, &databasepb.CreateDatabaseRequest{
		Parent:          instance,
		CreateStatement: "CREATE DATABASE " + GoogleSQL.Quote(id),
		ExtraStatements: ddl,
	})
	if err != nil {
		return err
	}
	_, err = op.Wait(ctx)
	return err
}

// UpdateDDL changes a database's schema, and waits until that is done.
func UpdateDDL(ctx context.Context, name string, ddl []string) error {
	admin, err := database.NewDatabaseAdminClient(ctx)
	if err != nil {
		return err
	}
	defer admin.Close()
	op, err := admin.UpdateDatabaseDdl(ctx, &databasepb.UpdateDatabaseDdlRequest{Database: name, Statements: ddl})
	if err != nil {
		return err
	}
	return op.Wait(ctx)
}
