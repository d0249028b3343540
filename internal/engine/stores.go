package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// This file opens a worker's metadata databases. Creating one takes minutes, and
// upgrading its tables up to hours, so that outlasts the call that began it.

// upgradePatience is how long a call waits for an upgrade, before it says that there is one.
const upgradePatience = time.Second

var errUpgrading = errors.New("the metadata tables are being upgraded, which can take hours; " +
	"this worker goes on by itself afterwards")

// An OpenStore returns the store of a database, which it creates or upgrades if it
// must. It calls upgrading before it waits for an upgrade.
type OpenStore func(ctx context.Context, database string, upgrading func()) (*metadata.Store, error)

// Stores are a worker's metadata databases.
type Stores struct {
	ctx     context.Context
	open    OpenStore
	logger  *slog.Logger
	opening singleflight.Group

	mu     sync.Mutex
	opened map[string]*metadata.Store
	// outdated has the databases whose tables are not yet of this version.
	outdated map[string]bool
}

func newStores(ctx context.Context, open OpenStore, logger *slog.Logger) *Stores {
	return &Stores{
		ctx:      ctx,
		open:     open,
		logger:   logger,
		opened:   make(map[string]*metadata.Store),
		outdated: make(map[string]bool),
	}
}

func (s *Stores) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, store := range s.opened {
		store.Close()
	}
	clear(s.opened)
}

// Get returns the shared client of a metadata database, which it creates if that
// is missing. It does not wait for its tables to be upgraded.
func (s *Stores) Get(ctx context.Context, database string) (*metadata.Store, error) {
	if store := s.openedStore(database); store != nil {
		return store, nil
	}
	opened := s.opening.DoChan(database, func() (any, error) { return nil, s.openStore(database) })
	impatient := time.NewTicker(upgradePatience)
	defer impatient.Stop()
	for {
		select {
		case result := <-opened:
			return s.openedStore(database), result.Err
		case <-impatient.C:
			if slices.Contains(s.outdatedStores(), database) {
				return nil, fmt.Errorf("%s: %w", database, errUpgrading)
			}
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// Await is [Stores.Get] for a caller that can wait for an upgrade.
func (s *Stores) Await(ctx context.Context, database string) (*metadata.Store, error) {
	for {
		store, err := s.Get(ctx, database)
		if !errors.Is(err, errUpgrading) {
			return store, err
		}
	}
}

// Check returns an error while this worker has met a metadata database whose
// tables are not yet of its version. An upgrade that has failed is tried again.
func (s *Stores) Check(ctx context.Context) error {
	for _, database := range s.outdatedStores() {
		if _, err := s.Get(ctx, database); err != nil {
			return err
		}
	}
	return nil
}

func (s *Stores) openedStore(database string) *metadata.Store {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.opened[database]
}

func (s *Stores) outdatedStores() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.outdated))
}

func (s *Stores) openStore(database string) error {
	if s.openedStore(database) != nil {
		return nil
	}
	store, err := s.open(s.ctx, database, func() {
		s.logger.Info("upgrading the metadata tables, which can take hours", "database", database)
		s.mu.Lock()
		defer s.mu.Unlock()
		s.outdated[database] = true
	})
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.opened[database] = store
	delete(s.outdated, database)
	return nil
}
