package source

import (
	"context"
	"time"

	"golang.org/x/sync/semaphore"
)

// A snapshot asks for its tables one at a time, and all as of one time. This file has
// them share one read of the information schema, which as of a time never changes.

// sharedLife is how long that read is kept in memory.
const sharedLife = 5 * time.Minute

type sharedCatalog struct {
	// lock guards the rest, and is held during the read, which others would only repeat.
	lock *semaphore.Weighted
	// asked is the time of the last question that catalog did not answer.
	asked time.Time
	// catalog is nil, or has all tables as of at.
	catalog *catalog
	at      time.Time
}

// catalogFor returns a catalog that has the one table, or all if only is empty. The
// caller must not modify it. The second question in a row about one time reads all tables.
func (d *Database) catalogFor(ctx context.Context, at time.Time, only string) (catalog, error) {
	if at.IsZero() || only == "" {
		return d.readWithReferences(ctx, at, only)
	}
	s := &d.shared
	if err := s.lock.Acquire(ctx, 1); err != nil {
		return catalog{}, err
	}
	isShared := s.catalog != nil && s.at.Equal(at)
	if !isShared && !s.asked.Equal(at) {
		s.asked = at
		s.lock.Release(1)
		return d.readWithReferences(ctx, at, only)
	}
	defer s.lock.Release(1)
	if !isShared {
		all, err := d.readWithReferences(ctx, at, "")
		if err != nil {
			return catalog{}, err
		}
		s.catalog = &all
		s.at = at
		time.AfterFunc(sharedLife, s.forget)
	}
	return *s.catalog, nil
}

func (s *sharedCatalog) forget() {
	_ = s.lock.Acquire(context.Background(), 1) // only its context can fail it
	defer s.lock.Release(1)
	s.catalog = nil
}

func (d *Database) readWithReferences(ctx context.Context, at time.Time, only string) (catalog, error) {
	c, err := d.readCatalog(ctx, at, only)
	if err == nil {
		c.references, err = c.readReferences(ctx)
	}
	return c, err
}
