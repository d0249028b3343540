// Package spannerdb opens Spanner databases, on the service or on an emulator.
package spannerdb

import (
	"context"
	"fmt"

	"cloud.google.com/go/spanner"
	api "cloud.google.com/go/spanner/apiv1"
	"github.com/googleapis/gax-go/v2"
	"google.golang.org/api/option"

	"github.com/tideline-cdc/tideline/internal/schema"
)

// A DB is a client of one database.
type DB struct {
	*spanner.Client
	// turn is nil except on the emulator, which fails concurrent read-write
	// transactions of one client with errors that cannot be retried.
	turn chan struct{}
}

// Open returns a client that acts as the database role, if one is given. It
// does not wait to learn whether the database exists.
func Open(ctx context.Context, database, role string, options ...option.ClientOption) (*DB, error) {
	common, err := ClientOptions()
	if err != nil {
		return nil, err
	}
	// The client outlives the call that happened to open it.
	client, err := spanner.NewClientWithConfig(context.WithoutCancel(ctx), database, spanner.ClientConfig{
		DatabaseRole: role,
		CallOptions:  &api.CallOptions{CreateSession: []gax.CallOption{SessionRetry()}},
		// The export to Cloud Monitoring would need roles/monitoring.metricWriter on the project.
		DisableNativeMetrics: true,
	}, append(common, options...)...)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", database, err)
	}
	db := &DB{Client: client}
	if OnEmulator() {
		db.turn = make(chan struct{}, 1)
	}
	return db, nil
}

// Transact runs fn in a read-write transaction; fn may run more than once.
func (db *DB) Transact(ctx context.Context, fn func(context.Context, *spanner.ReadWriteTransaction) error) error {
	if db.turn != nil {
		select {
		case db.turn <- struct{}{}:
			defer func() { <-db.turn }()
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	_, err := db.ReadWriteTransaction(ctx, fn)
	return err
}

// Dialect asks the database for its dialect.
func (db *DB) Dialect(ctx context.Context) (schema.Dialect, error) {
	const query = "SELECT option_value FROM information_schema.database_options WHERE option_name = 'database_dialect'"
	dialect := string(schema.GoogleSQL)
	err := db.Single().Query(ctx, spanner.NewStatement(query)).Do(func(row *spanner.Row) error {
		return row.Columns(&dialect)
	})
	return schema.Dialect(dialect), err
}
