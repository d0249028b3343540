package metadata

import (
	"context"
	"errors"
	"fmt"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"

	"github.com/tideline-cdc/tideline/internal/rowstore"
	"github.com/tideline-cdc/tideline/internal/spannerdb"
)

// ErrNoSchema reports that the database or its tables do not exist yet.
var ErrNoSchema = errors.New("the metadata database or its tables do not exist")

// ErrIncompatible reports a database that this build must not use.
var ErrIncompatible = errors.New("cannot be used for metadata")

// ErrUpgrading reports tables that are being brought up to this version.
var ErrUpgrading = errors.New("the metadata tables are being upgraded, which can take hours; this worker goes on by itself afterwards")

// CheckSchema reports whether the tables exist in a version that this build
// knows. It changes nothing.
func (s *Store) CheckSchema(ctx context.Context) error {
	_, err := s.isOld(ctx)
	if spanner.ErrCode(err) == codes.NotFound {
		return ErrNoSchema
	}
	return err
}

// isOld reports whether the tables have yet to be brought up to this version.
// Reading leaves them so, or a mere `tideline status` would lock out the
// workers that have not been upgraded.
func (s *Store) isOld(ctx context.Context) (bool, error) {
	if s.current.Load() {
		return false, nil
	}
	var version int64 // 0 for tables that were never used
	err := each(ctx, s.db.Snapshot(), schemaTable, rowstore.Prefix{}, 0, func(row struct{ Version int64 }) error {
		version = row.Version // the last is the greatest
		return nil
	})
	if version > schemaVersion {
		return false, fmt.Errorf("%s %w by this build: its schema has version %d, and this build knows %d; upgrade Tideline",
			s.database, ErrIncompatible, version, schemaVersion)
	}
	if version == schemaVersion {
		s.current.Store(true)
	}
	return version < schemaVersion, err
}

// upgrade brings the tables up to this version. It is safe to run twice at
// once, and after a crash at any point. It calls slow before it waits for Spanner.
func (s *Store) upgrade(ctx context.Context, slow func()) error {
	if old, err := s.isOld(ctx); !old || err != nil {
		return err
	}
	extended := func() bool {
		_, err := all[fact](ctx, s.db.Snapshot(), factsTable, rowsOf(""))
		return err == nil
	}
	if !extended() {
		slow()
		// Another process may win a race to do it.
		if err := spannerdb.UpdateDDL(ctx, s.database, version2); err != nil && !extended() {
			return fmt.Errorf("upgrade the metadata tables; if this account may not, apply what `tideline check --ddl` prints: %w", err)
		}
	}
	pipelines, err := all[Term](ctx, s.db.Snapshot(), pipelinesTable, rowstore.Prefix{})
	if err != nil {
		return err
	}
	for _, p := range pipelines {
		if err := s.listStrayKeys(ctx, p.Pipeline); err != nil {
			return err
		}
		err := s.db.Transact(ctx, func(ctx context.Context, txn rowstore.Txn) error {
			return updateNotes(ctx, txn, p.Pipeline, func(n *Notes) { n.UpgradedAt = time.Now() })
		})
		if err != nil && !errors.Is(err, ErrNotFound) {
			return err
		}
	}
	err = s.db.Transact(ctx, func(_ context.Context, txn rowstore.Txn) error {
		return txn.Write(rowstore.Upsert(schemaTable, cells{"Version": schemaVersion}))
	})
	s.current.Store(err == nil)
	return err
}

// OpenOrCreate is [Open] for a database that may not exist, or have its tables
// in this version, yet. It is safe to run twice at once, and after a crash at any point.
func OpenOrCreate(ctx context.Context, database string) (*Store, error) {
	return Prepare(ctx, database, func() {})
}

// Prepare is [OpenOrCreate], and calls upgrading before it waits for an upgrade.
func Prepare(ctx context.Context, database string, upgrading func()) (*Store, error) {
	s, err := openOrCreate(ctx, database, upgrading)
	// On the service, another process's creation takes a while, and shows as these.
	if code := spanner.ErrCode(err); code == codes.FailedPrecondition || code == codes.AlreadyExists {
		spannerdb.AwaitCreation(ctx, database)
		return openOrCreate(ctx, database, upgrading)
	}
	return s, err
}

func openOrCreate(ctx context.Context, database string, upgrading func()) (*Store, error) {
	s, err := openExisting(ctx, database, upgrading)
	if !errors.Is(err, ErrNoSchema) {
		return s, err
	}
	created := create(ctx, database)
	// Another process may have won a race to create them.
	if s, err = openExisting(ctx, database, upgrading); errors.Is(err, ErrNoSchema) && created != nil {
		return nil, created
	}
	return s, err
}

func openExisting(ctx context.Context, database string, upgrading func()) (*Store, error) {
	s, err := Open(ctx, database)
	if err != nil {
		return nil, err
	}
	if err = s.CheckSchema(ctx); err == nil {
		err = s.upgrade(ctx, upgrading)
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func create(ctx context.Context, database string) error {
	db, err := spannerdb.Open(ctx, database, "")
	if err != nil {
		return err
	}
	defer db.Close()
	dialect, err := db.Dialect(ctx)
	switch {
	case spanner.ErrCode(err) == codes.NotFound:
		return spannerdb.Create(ctx, database, DDL())
	case err != nil:
		return err
	case dialect != spannerdb.GoogleSQL:
		return fmt.Errorf("%s %w: it must be a GoogleSQL database", database, ErrIncompatible)
	default:
		return spannerdb.UpdateDDL(ctx, database, DDL())
	}
}
