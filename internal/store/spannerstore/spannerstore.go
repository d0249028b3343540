// Package spannerstore opens the metadata store on Spanner, and creates or upgrades its tables.
package spannerstore

import (
	"context"
	"errors"
	"fmt"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"

	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/spannerdb"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

var (
	// ErrNoSchema reports that the database or its tables do not exist yet.
	ErrNoSchema = errors.New("the metadata database or its tables do not exist")
	// ErrOutdated reports tables of an earlier version.
	ErrOutdated = errors.New("the metadata tables are of an earlier version")
)

// Open returns a store, without waiting to learn whether its database exists.
func Open(ctx context.Context, database string) (*metadata.Store, error) {
	db, err := spannerdb.Open(ctx, database, "")
	if err != nil {
		return nil, err
	}
	return metadata.New(db.Rows()), nil
}

// Check reports whether the tables exist in the version that this build reads. It changes nothing.
func Check(ctx context.Context, s *metadata.Store, database string) error {
	version, err := versionOf(ctx, s, database)
	switch {
	case err != nil || version == 0 || version == metadata.SchemaVersion:
		return err
	case spannerdb.IsUpdating(ctx, database, metadata.UpgradeDDL()):
		return fmt.Errorf("%w, and are being upgraded, which can take hours", ErrOutdated)
	default:
		return fmt.Errorf("%w; start a tideline-worker of this release, which upgrades them", ErrOutdated)
	}
}

func versionOf(ctx context.Context, s *metadata.Store, database string) (int64, error) {
	version, err := s.Version(ctx)
	switch {
	case spanner.ErrCode(err) == codes.NotFound:
		return 0, ErrNoSchema
	case version > metadata.SchemaVersion:
		return 0, fmt.Errorf(
			"%s %w by this build: its schema has version %d, and this build knows %d; upgrade Tideline",
			database, metadata.ErrIncompatible, version, metadata.SchemaVersion)
	default:
		return version, err
	}
}

// upgrade brings the tables up to this version. It calls slow before it waits for Spanner.
func upgrade(ctx context.Context, s *metadata.Store, database string, slow func()) error {
	version, err := versionOf(ctx, s, database)
	if err != nil || version == metadata.SchemaVersion {
		return err
	}
	if !s.HasUpgradeDDL(ctx) {
		slow()
		// Another process may win a race to do it.
		err := spannerdb.UpdateDDL(ctx, database, metadata.UpgradeDDL())
		if err != nil && !s.HasUpgradeDDL(ctx) {
			return fmt.Errorf("upgrade the metadata tables; if this account may not, "+
				"apply what `tideline check --ddl` prints: %w", err)
		}
	}
	return s.Migrate(ctx)
}

// OpenOrCreate is [Open] for a database that may not exist, or have its tables
// in this version, yet. It is safe to run twice at once, and after a crash at any point.
func OpenOrCreate(ctx context.Context, database string) (*metadata.Store, error) {
	return Prepare(ctx, database, func() {})
}

// Prepare is [OpenOrCreate], and calls upgrading before it waits for an upgrade.
func Prepare(ctx context.Context, database string, upgrading func()) (*metadata.Store, error) {
	s, err := openOrCreate(ctx, database, upgrading)
	// On the service, another process's creation takes a while, and shows as these.
	if code := spanner.ErrCode(err); code == codes.FailedPrecondition || code == codes.AlreadyExists {
		spannerdb.AwaitCreation(ctx, database)
		return openOrCreate(ctx, database, upgrading)
	}
	return s, err
}

func openOrCreate(ctx context.Context, database string, upgrading func()) (*metadata.Store, error) {
	s, err := openExisting(ctx, database, upgrading)
	if !errors.Is(err, ErrNoSchema) {
		return s, err
	}
	created := create(ctx, database)
	// Another process may have won a race to create them.
	s, err = openExisting(ctx, database, upgrading)
	if errors.Is(err, ErrNoSchema) && created != nil {
		return nil, created
	}
	return s, err
}

func openExisting(ctx context.Context, database string, upgrading func()) (*metadata.Store, error) {
	s, err := Open(ctx, database)
	if err != nil {
		return nil, err
	}
	if err := upgrade(ctx, s, database, upgrading); err != nil {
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
		return spannerdb.Create(ctx, database, metadata.DDL())
	case err != nil:
		return err
	case dialect != schema.GoogleSQL:
		return fmt.Errorf("%s %w: it must be a GoogleSQL database", database, metadata.ErrIncompatible)
	default:
		return spannerdb.UpdateDDL(ctx, database, metadata.DDL())
	}
}
