package metadata

import (
	"context"
	"errors"

	"github.com/tideline-cdc/tideline/internal/store/rowstore"
)

// ErrIncompatible reports a database that this build must not use.
var ErrIncompatible = errors.New("cannot be used for metadata")

// Version returns that of the tables, which is zero if they were never used.
func (s *Store) Version(ctx context.Context) (version int64, err error) {
	err = each(ctx, s.db.Snapshot(), schemaTable, rowstore.Prefix{}, 0, func(row struct{ Version int64 }) error {
		version = row.Version // the last is the greatest
		return nil
	})
	return version, err
}

// HasUpgradeDDL reports whether all the statements of [UpgradeDDL] have run.
func (s *Store) HasUpgradeDDL(ctx context.Context) bool {
	_, err := all[fact](ctx, s.db.Snapshot(), factsTable, rowsOf(""))
	return err == nil
}

// Migrate brings the rows up to [SchemaVersion], once the tables are. It is safe to run
// twice at once, and after a crash at any point.
func (s *Store) Migrate(ctx context.Context) error {
	pipelines, err := all[Term](ctx, s.db.Snapshot(), pipelinesTable, rowstore.Prefix{})
	if err != nil {
		return err
	}
	for _, p := range pipelines {
		if err := s.listStrayKeys(ctx, p.Pipeline); err != nil {
			return err
		}
	}
	return s.db.Transact(ctx, func(_ context.Context, txn rowstore.Txn) error {
		return txn.Write(rowstore.Upsert(schemaTable, cells{"Version": SchemaVersion}))
	})
}
