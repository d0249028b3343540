package metadata

import (
	"context"
	"crypto/rand"
	"errors"
	"slices"

	"github.com/tideline-cdc/tideline/internal/store/rowstore"
)

// This file deletes and inserts more partition rows than one commit may. The table
// has an index, so even a range delete costs mutations for each row.
//
// While such work is half done, the pipeline has the fact [strayRowsFact]. It says
// that no partition row but the root's counts. No term begins while it is there:
// whoever finds it first sweeps those rows away.

const (
	strayRowsFact = "stray partitions"
	// sweeping is the fact's value, unless a new pipeline's tasks are being inserted.
	sweeping = "sweeping"
)

// sweepPage rows, with their index entries, are an eighth of Spanner's 80,000
// mutations. Tests lower it.
var sweepPage = 5000

var errStrayRows = errors.New("another start, rewind or delete of the pipeline is under way")

// dropPartitions deletes a page of the rows other than the root's, and reports
// whether there may be more.
func dropPartitions(ctx context.Context, txn rowstore.Txn, name string) (ids []string, more bool, err error) {
	read := 0
	err = each(ctx, txn, partitionsTable, rowsOf(name), sweepPage, func(row indexEntry) error {
		read++
		if row.ID != RootID {
			ids = append(ids, row.ID)
		}
		return nil
	})
	if err != nil || len(ids) == 0 {
		return nil, false, err
	}
	return ids, read == sweepPage, txn.Write(rowstore.Delete(partitionsTable, keysOf(name, ids)))
}

// sweepOnce deletes a page of the rows other than the root's, and leaves the fact
// exactly if there may be more. The caller must go on with [Store.sweep].
func sweepOnce(ctx context.Context, txn rowstore.Txn, name string) error {
	_, more, err := dropPartitions(ctx, txn, name)
	if err != nil {
		return err
	}
	if more {
		return writeFact(txn, name, strayRowsFact, sweeping)
	}
	return txn.Write(rowstore.Delete(factsTable, rowstore.Key{name, strayRowsFact}))
}

// sweep returns once the pipeline has no stray rows.
func (s *Store) sweep(ctx context.Context, name string) error {
	for found := true; found; {
		err := s.db.Transact(ctx, func(ctx context.Context, txn rowstore.Txn) (err error) {
			_, found, err = readFact(ctx, forUpdate{txn}, name, strayRowsFact)
			if err != nil || !found {
				return err
			}
			return sweepOnce(ctx, txn, name)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// checkStrayRows returns an error unless the fact has the value, which is "" for none.
func checkStrayRows(ctx context.Context, txn rowstore.Txn, name, want string) error {
	value, _, err := readFact(ctx, forUpdate{txn}, name, strayRowsFact)
	if err == nil && value != want {
		return errStrayRows
	}
	return err
}

// stageTasks inserts the tasks of a pipeline that does not exist yet. They are stray
// until the commit that creates the pipeline removes the fact, whose value is
// returned. That is "" if the pipeline exists after all.
func (s *Store) stageTasks(ctx context.Context, p *Pipeline, tasks []Announcement) (mark string, err error) {
	own := rand.Text()
	for page := range slices.Chunk(tasks, PageSize) {
		exists := false
		err := s.db.Transact(ctx, func(ctx context.Context, txn rowstore.Txn) error {
			_, err := readPipeline(ctx, txn, p.Pipeline)
			exists = err == nil
			if !errors.Is(err, ErrNotFound) {
				return err
			}
			if err := checkStrayRows(ctx, txn, p.Pipeline, mark); err != nil {
				return err
			}
			if err := writeFact(txn, p.Pipeline, strayRowsFact, own); err != nil {
				return err
			}
			return insertTasks(txn, p, page)
		})
		if err != nil || exists {
			return "", err
		}
		mark = own
	}
	return mark, nil
}

func insertTasks(txn rowstore.Txn, p *Pipeline, tasks []Announcement) error {
	mutations := make([]rowstore.Mutation, len(tasks))
	for i, task := range tasks {
		mutations[i] = task.insert(p)
	}
	return txn.Write(mutations...)
}
