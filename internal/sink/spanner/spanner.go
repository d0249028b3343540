// Package spanner keeps a replica in a Spanner database of either dialect.
package spanner

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"

	"cloud.google.com/go/iam/apiv1/iampb"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
	"github.com/tideline-cdc/tideline/internal/sink/replica/cloud"
	"github.com/tideline-cdc/tideline/internal/spannerdb"
)

// A Sink writes to one database.
type Sink struct {
	env        sink.Env
	rename     replica.Rename
	rules      replica.Rules
	softDelete bool
	database   *database
	catalog    *catalog.Catalog
}

// Open returns a sink that connects when it is first used.
func Open(_ context.Context, env sink.Env, config tideline.SinkConfig) (*Sink, error) {
	if _, err := cloud.ParseName("database", config.Database, "projects/P/instances/I/databases/D"); err != nil {
		return nil, err
	}
	d := &database{
		Resource: cloud.Resource{Kind: "Spanner database", Name: config.Database, Role: "roles/spanner.databaseUser"},
		fixed:    config.FixedSchema,
		turn:     make(chan struct{}, 1),

		judgesCascades: env.Transactional && !config.AllowConstraints,
	}
	return &Sink{
		env: env, rename: config.Rename, rules: replica.NewRules(env, config), softDelete: config.SoftDelete,
		database: d, catalog: catalog.New(d, env, config),
	}, nil
}

// Prepare implements [sink.Preparer].
func (s *Sink) Prepare(ctx context.Context) error { return s.catalog.Prepare(ctx) }

// Close implements [io.Closer].
func (s *Sink) Close() error {
	s.catalog.Close()
	s.database.close()
	return nil
}

// Check implements [sink.Checker].
func (s *Sink) Check(ctx context.Context) error {
	changesSchema := false
	err := s.catalog.Check(ctx, func(_ context.Context, name string, table *catalog.Table, alter bool) error {
		changesSchema = changesSchema || alter || table == nil
		return checkTableName(name)
	})
	if err != nil {
		return err
	}
	return s.database.checkAccess(ctx, changesSchema)
}

// database implements [catalog.Database].
type database struct {
	cloud.Resource
	fixed bool
	// judgesCascades refuses the foreign keys that even whole transactions do not make safe.
	judgesCascades bool

	lastDialect atomic.Pointer[schema.Dialect]

	turn    chan struct{} // guards what follows
	current *connection
	// retired are clients of a dropped database, which writes may still hold.
	retired []*connection
}

type connection struct {
	*spannerdb.DB
	dialect schema.Dialect
}

// connect keeps a client only once it has worked, since one that was opened
// before its database existed has no session.
func (d *database) connect(ctx context.Context) (*connection, error) {
	select {
	case d.turn <- struct{}{}:
		defer func() { <-d.turn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if d.current != nil {
		return d.current, nil
	}
	db, err := spannerdb.Open(ctx, d.Name, "", cloud.WatchQuota()...)
	if err != nil {
		return nil, d.NoClient(err)
	}
	dialect, err := db.Dialect(ctx)
	if err != nil {
		db.Close()
		return nil, err
	}
	d.current = &connection{db, dialect}
	d.lastDialect.Store(&dialect)
	return d.current, nil
}

func (d *database) retire(c *connection) {
	d.turn <- struct{}{}
	defer func() { <-d.turn }()
	if c != nil && d.current == c {
		d.current, d.retired = nil, append(d.retired, c)
	}
}

func (d *database) close() {
	d.turn <- struct{}{}
	defer func() { <-d.turn }()
	if d.current != nil {
		d.current.Close()
	}
	for _, c := range d.retired {
		c.Close()
	}
	d.current, d.retired = nil, nil
}

func (d *database) checkAccess(ctx context.Context, changesSchema bool) error {
	client, err := spannerdb.Admin(ctx)
	if err != nil {
		return d.NoClient(err)
	}
	defer client.Close()
	if _, err := d.connect(ctx); status.Code(err) == codes.NotFound {
		instance, _, _ := strings.Cut(d.Name, "/databases/")
		_, err := client.ListDatabases(ctx, &databasepb.ListDatabasesRequest{Parent: instance, PageSize: 1}).Next()
		if code := status.Code(err); code == codes.NotFound || code == codes.PermissionDenied {
			return sink.NeedsOperator(err, "Spanner database %q does not exist, "+
				"and its instance is missing or closed to the worker; create the database", d.Name)
		}
		return nil
	}
	needed := []string{
		"spanner.databases.read", "spanner.databases.write", "spanner.databases.beginOrRollbackReadWriteTransaction",
	}
	if changesSchema {
		needed = append(needed, "spanner.databases.updateDdl")
	}
	granted, err := client.TestIamPermissions(ctx,
		&iampb.TestIamPermissionsRequest{Resource: d.Name, Permissions: needed})
	if status.Code(err) == codes.Unimplemented { // the emulator has no IAM
		return nil
	}
	if err != nil {
		return d.ClassifyCheck(err)
	}
	lacked := slices.DeleteFunc(needed, func(p string) bool {
		return slices.Contains(granted.Permissions, p)
	})
	if len(lacked) > 0 {
		return sink.NeedsOperator(nil, "the worker lacks %s on Spanner database %q; grant it %s",
			strings.Join(lacked, ", "), d.Name, d.Role)
	}
	return nil
}
