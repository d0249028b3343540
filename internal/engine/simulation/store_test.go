package simulation

import (
	"context"
	"errors"
	"time"

	"github.com/tideline-cdc/tideline/internal/engine/read/checkpoint"
	"github.com/tideline-cdc/tideline/internal/store/memory"
	"github.com/tideline-cdc/tideline/internal/store/rowstore"
)

var errCommit = errors.New("the commit's fate is unknown")

// A distantStore is the metadata database as one worker reaches it.
type distantStore struct{ *worker }

func (distantStore) Close() {}

func (s distantStore) Snapshot() rowstore.Snapshot {
	snapshot := s.world.db.Snapshot()
	return distantSnapshot{distantReader{snapshot, s.link}, snapshot}
}

func (s distantStore) Transact(ctx context.Context, fn func(context.Context, rowstore.Txn) error) error {
	for {
		txn := s.world.db.Begin()
		if err := fn(ctx, distantTxn{distantReader{txn, s.link}, txn}); err != nil {
			return err
		}
		if err := s.link.pass(ctx, toStore); err != nil {
			return err
		}
		err := s.commit(ctx, txn)
		if !errors.Is(err, memory.ErrAborted) {
			return err
		}
		s.world.trace.count(commitAborted)
	}
}

func (s distantStore) commit(ctx context.Context, txn *memory.Txn) error {
	w := s.world
	if w.badCommits.Load() == 0 || !w.dice.oneIn(4) {
		return errors.Join(txn.Commit(), s.link.pass(ctx, toStore))
	}
	switch w.dice.below(4) {
	case 0:
		return errCommit
	case 1:
		return memory.ErrAborted
	case 2:
		err := txn.Commit()
		if err == nil {
			w.trace.note(s.name, replyLost)
		}
		return errCommit
	}
	// Once a commit is sent, nothing recalls it.
	landed := make(chan error, 1)
	w.background.Go(func() {
		time.Sleep(w.dice.upTo(3 * checkpoint.CommitTimeout))
		err := txn.Commit()
		if err == nil && ctx.Err() != nil {
			w.trace.note(s.name, commitLate)
		}
		landed <- err
	})
	select {
	case err := <-landed:
		return errors.Join(err, s.link.pass(ctx, toStore))
	case <-ctx.Done():
		return ctx.Err()
	}
}

type distantReader struct {
	reader rowstore.Reader
	link   *link
}

// Read lets its rows grow old on their way back.
func (r distantReader) Read(ctx context.Context, read rowstore.Read, visit func(rowstore.Row) error) error {
	if err := r.link.pass(ctx, toStore); err != nil {
		return err
	}
	if err := r.reader.Read(ctx, read, visit); err != nil {
		return err
	}
	return r.link.pass(ctx, toStore)
}

type distantSnapshot struct {
	distantReader
	snapshot rowstore.Snapshot
}

func (s distantSnapshot) Timestamp() (time.Time, error) { return s.snapshot.Timestamp() }

type distantTxn struct {
	distantReader
	txn *memory.Txn
}

func (t distantTxn) Write(mutations ...rowstore.Mutation) error { return t.txn.Write(mutations...) }
