package session

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/metadata"
)

// This file opens a worker's metadata databases. Creating one takes minutes, and
// upgrading its tables up to hours, so that outlasts the call that began it.

// upgradePatience is how long a call waits for an upgrade. Its task then goes back
// to Temporal, where a worker of the version before may still take it.
const upgradePatience = time.Second

// Store returns the shared client of a metadata database, which it creates if that
// is missing. It does not wait for its tables to be upgraded.
func (p *Pool) Store(ctx context.Context, database string) (*metadata.Store, error) {
	if store := p.openedStore(database); store != nil {
		return store, nil
	}
	opened := p.opening.DoChan(database, func() (any, error) { return nil, p.openStore(database) })
	impatient := time.NewTicker(upgradePatience)
	defer impatient.Stop()
	for {
		select {
		case result := <-opened:
			return p.openedStore(database), result.Err
		case <-impatient.C:
			if slices.Contains(p.outdatedStores(), database) {
				return nil, fmt.Errorf("%s: %w", database, metadata.ErrUpgrading)
			}
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// AwaitStore is [Pool.Store] for a caller that can wait for an upgrade.
func (p *Pool) AwaitStore(ctx context.Context, database string) (*metadata.Store, error) {
	for {
		store, err := p.Store(ctx, database)
		if !errors.Is(err, metadata.ErrUpgrading) {
			return store, err
		}
	}
}

// CheckStores returns an error while this worker has met a metadata database whose
// tables are not yet of its version. An upgrade that has failed is tried again.
func (p *Pool) CheckStores(ctx context.Context) error {
	for _, database := range p.outdatedStores() {
		if _, err := p.Store(ctx, database); err != nil {
			return err
		}
	}
	return nil
}

func (p *Pool) openedStore(database string) *metadata.Store {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stores[database]
}

func (p *Pool) outdatedStores() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Collect(maps.Keys(p.outdated))
}

func (p *Pool) openStore(database string) error {
	if p.openedStore(database) != nil {
		return nil
	}
	store, err := metadata.Prepare(p.ctx, database, func() {
		p.Logger.Info("upgrading the metadata tables, which can take hours", "database", database)
		p.mu.Lock()
		defer p.mu.Unlock()
		p.outdated[database] = true
	})
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stores[database] = store
	delete(p.outdated, database)
	return nil
}
