package metadata

import (
	"context"
	"hash/crc32"
	"maps"
	"slices"

	"github.com/tideline-cdc/tideline/internal/store/rowstore"
)

// Under `sequencing: workflow` a key's row comes and goes with each change, and
// a scan passes over deleted rows until Spanner compacts them, up to a week
// later. So the keys that have a queue are listed in a few rows that stay, and
// are then read by key. This many keep commits from waiting for each other.
const keyLists = 64

type keyList struct {
	List      int64
	KeyHashes []string
}

func listOf(hash string) int64 { return int64(crc32.ChecksumIEEE([]byte(hash)) % keyLists) }

func listedHashes(ctx context.Context, txn rowstore.Reader, pipeline string) (hashes []string, err error) {
	err = each(ctx, txn, keyListsTable, rowsOf(pipeline), 0, func(list keyList) error {
		hashes = append(hashes, list.KeyHashes...)
		return nil
	})
	return hashes, err
}

func listedKeys[Row any](ctx context.Context, txn rowstore.Reader, pipeline string) ([]Row, error) {
	hashes, err := listedHashes(ctx, txn, pipeline)
	if err != nil {
		return nil, err
	}
	return some[Row](ctx, txn, keysTable, pipeline, hashes)
}

// relist must be called at most once in a transaction, which does not see its own writes.
func relist(ctx context.Context, txn rowstore.Txn, pipeline string, added, removed []string) error {
	lists := make(map[int64]map[string]bool)
	var keys []rowstore.Key
	for _, hash := range slices.Concat(added, removed) {
		if n := listOf(hash); lists[n] == nil {
			lists[n], keys = make(map[string]bool), append(keys, rowstore.Key{pipeline, n})
		}
	}
	if len(keys) == 0 {
		return nil
	}
	err := each(ctx, forUpdate{txn}, keyListsTable, rowstore.Keys(keys), 0, func(list keyList) error {
		for _, hash := range list.KeyHashes {
			lists[list.List][hash] = true
		}
		return nil
	})
	if err != nil {
		return err
	}
	for _, hash := range removed {
		delete(lists[listOf(hash)], hash)
	}
	for _, hash := range added {
		lists[listOf(hash)][hash] = true
	}
	var mutations []rowstore.Mutation
	for n, hashes := range lists {
		mutations = append(mutations, rowstore.Upsert(keyListsTable, cells{
			"Pipeline":  pipeline,
			"List":      n,
			"KeyHashes": slices.Sorted(maps.Keys(hashes)),
		}))
	}
	return txn.Write(mutations...)
}

// listStrayKeys lists the queues that version 1 began, which kept no lists.
func (s *Store) listStrayKeys(ctx context.Context, pipeline string) error {
	type row struct{ KeyHash string }
	snapshot := s.db.Snapshot()
	listed, err := listedHashes(ctx, snapshot, pipeline)
	if err != nil {
		return err
	}
	slices.Sort(listed)
	var strays []string
	err = each(ctx, snapshot, keysTable, rowsOf(pipeline), 0, func(r row) error {
		if _, found := slices.BinarySearch(listed, r.KeyHash); !found {
			strays = append(strays, r.KeyHash)
		}
		return nil
	})
	if err != nil || len(strays) == 0 {
		return err
	}
	// Listing one that has gone since does no harm.
	return s.db.Transact(ctx, func(ctx context.Context, txn rowstore.Txn) error {
		return relist(ctx, txn, pipeline, strays, nil)
	})
}
