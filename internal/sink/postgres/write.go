package postgres

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
)

const (
	// maxTransactionBytes of JSON go in a commit, when a write may take several.
	maxTransactionBytes = 64 << 20
	// maxAtomicBytes of JSON stay under PostgreSQL's 1 GB for a message even if
	// escaping doubles them. Spanner commits at most 100 MiB, or 134 MiB in base64.
	maxAtomicBytes = 384 << 20

	// A collision wastes a transaction and puts an error in the server's log,
	// and more tend to follow it, as when a stream is read again.
	collisionPause = time.Minute
	// rereadPause keeps a flood of bad changes from becoming one of catalog queries.
	rereadPause = time.Second
)

// A lastTime is when something last happened.
type lastTime struct{ last atomic.Pointer[time.Time] }

func (m *lastTime) mark() { m.last.Store(new(time.Now())) }

func (m *lastTime) within(d time.Duration) bool {
	last := m.last.Load()
	return last != nil && time.Since(*last) < d
}

// Write implements [tideline.Sink].
func (s *Sink) Write(ctx context.Context, changes []tideline.Change) error {
	whole := s.env.Atomic(changes)
	if whole && sizeOf(changes) > maxAtomicBytes {
		return sink.TooLarge(nil, "a PostgreSQL sink commits at most %d MiB of changes at once", maxAtomicBytes>>20)
	}
	// Waiting for a connection before parsing keeps only the changes in memory.
	if err := s.writers.Acquire(ctx, 1); err != nil {
		return classify(err)
	}
	defer s.writers.Release(1)
	err := s.rules.Apply(ctx, changes, func(ctx context.Context, rows []*replica.Row) (left []*replica.Row, err error) {
		runs := [][]*replica.Row{rows}
		if !whole {
			runs = replica.Split(rows, maxTransactionBytes, (*replica.Row).Size)
		}
		for _, run := range runs {
			done, err := s.commit(ctx, run, whole)
			if err != nil {
				return nil, err
			}
			if !done {
				left = append(left, run...)
			}
		}
		return left, nil
	})
	if err == nil && len(changes) > 0 {
		s.sweeper.Start(s.env.Pipeline, s.sweep)
	}
	return err
}

func sizeOf(changes []tideline.Change) (size int) {
	for i := range changes {
		size += len(changes[i].New)
		for _, part := range changes[i].Key {
			size += len(part.Value)
		}
	}
	return size
}

// commit writes all the rows, or none if it marks some as missing. It tries the
// cheapest way first, and each failure that a dearer way can cure rules that way out.
func (s *Sink) commit(ctx context.Context, rows []*replica.Row, whole bool) (done bool, err error) {
	plan := plan{newVersions: !s.versionExisted.within(collisionPause), newRows: !s.rowExisted.within(collisionPause)}
	for reconnected := false; ; {
		t, err := s.newTransaction(ctx, rows, plan)
		if err != nil {
			return false, err
		}
		done, err := t.run(ctx)
		failure, _ := errors.AsType[*pgconn.PgError](err)
		switch {
		case err == nil:
			return done, nil
		case t.newVersions && hasCode(err, duplicateKey) && failure.TableName == schema.VersionsTable:
			s.versionExisted.mark()
			s.rowExisted.mark()
			plan.newVersions, plan.newRows = false, false
		case t.newRows && hasCode(err, duplicateKey):
			s.rowExisted.mark()
			plan.newRows = false
		case t.joined && plan.tangle == nil && len(rows) > 1 &&
			hasCode(err, duplicateKey, brokenExclusion, brokenForeignKey):
			plan.newVersions = false
			plan.newRows = false
			plan.tangle = err
		case !reconnected && hasCode(err, readOnly):
			reconnected = true
		case !plan.reread && s.mayBeOutdated(err):
			s.catalog.Forget()
			plan.reread = true
		default:
			return false, s.blame(ctx, t, classify(err), whole)
		}
	}
}

// mayBeOutdated reports whether err could come from a description of a table that has changed since.
func (s *Sink) mayBeOutdated(err error) bool {
	if is[*pgconn.PgError](err) || !is[*tideline.SinkError](err) {
		return hasCode(err, schemaClass, unreadyObject)
	}
	if sink.IsBadChange(err) {
		if s.reread.within(rereadPause) {
			return false
		}
		s.reread.mark()
	}
	return true
}
