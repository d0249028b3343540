package spannerdb

import (
	"context"
	"database/sql"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"

	"github.com/tideline-cdc/tideline/internal/store/rowstore"
)

// Rows returns the database as a row store, whose Close closes it.
func (db *DB) Rows() rowstore.DB { return rows{db} }

type rows struct{ db *DB }

func (r rows) Close() { r.db.Close() }

func (r rows) Snapshot() rowstore.Snapshot { return rowSnapshot{r.db.Snapshot(time.Time{})} }

func (r rows) Transact(ctx context.Context, fn func(context.Context, rowstore.Txn) error) error {
	return r.db.Transact(ctx, func(ctx context.Context, txn *spanner.ReadWriteTransaction) error {
		return fn(ctx, rowTxn{txn})
	})
}

type rowSnapshot struct{ *Snapshot }

func (s rowSnapshot) Read(ctx context.Context, read rowstore.Read, visit func(rowstore.Row) error) error {
	return visitAll(s.ReadWithOptions(ctx, read.Table, keySet(read.Keys), read.Columns, optionsOf(read)), visit)
}

type rowTxn struct{ txn *spanner.ReadWriteTransaction }

func (t rowTxn) Read(ctx context.Context, read rowstore.Read, visit func(rowstore.Row) error) error {
	return visitAll(t.txn.ReadWithOptions(ctx, read.Table, keySet(read.Keys), read.Columns, optionsOf(read)), visit)
}

func (t rowTxn) Write(mutations ...rowstore.Mutation) error {
	converted := make([]*spanner.Mutation, len(mutations))
	for i, m := range mutations {
		converted[i] = mutation(m)
	}
	return t.txn.BufferWrite(converted)
}

func optionsOf(read rowstore.Read) *spanner.ReadOptions {
	options := &spanner.ReadOptions{Index: read.Index, Limit: read.Limit}
	if read.ForUpdate {
		options.LockHint = spannerpb.ReadRequest_LOCK_HINT_EXCLUSIVE
	}
	return options
}

func visitAll(rows *spanner.RowIterator, visit func(rowstore.Row) error) error {
	return rows.Do(func(r *spanner.Row) error { return visit(row{r}) })
}

type row struct{ *spanner.Row }

func (r row) Column(i int, into any) error {
	switch into := into.(type) {
	case *sql.NullTime:
		return r.Row.Column(i, (*spanner.NullTime)(into))
	case *sql.NullInt64:
		return r.Row.Column(i, (*spanner.NullInt64)(into))
	default:
		return r.Row.Column(i, into)
	}
}

func mutation(m rowstore.Mutation) *spanner.Mutation {
	if m.Op == rowstore.OpDelete {
		return spanner.Delete(m.Table, keySet(m.Keys))
	}
	columns, values := make([]string, 0, len(m.Cells)), make([]any, 0, len(m.Cells))
	for column, cell := range m.Cells {
		columns = append(columns, column)
		values = append(values, value(cell))
	}
	switch m.Op {
	case rowstore.OpInsert:
		return spanner.Insert(m.Table, columns, values)
	case rowstore.OpUpdate:
		return spanner.Update(m.Table, columns, values)
	default:
		return spanner.InsertOrUpdate(m.Table, columns, values)
	}
}

func value(cell any) any {
	switch cell := cell.(type) {
	case sql.NullTime:
		return spanner.NullTime(cell)
	case sql.NullInt64:
		return spanner.NullInt64(cell)
	case sql.NullString:
		return spanner.NullString{StringVal: cell.String, Valid: cell.Valid}
	case time.Time:
		if cell.Location() == rowstore.CommitTimestamp.Location() {
			return spanner.CommitTimestamp
		}
	}
	return cell
}

func key(parts []any) spanner.Key {
	converted := make(spanner.Key, len(parts))
	for i, part := range parts {
		converted[i] = value(part)
	}
	return converted
}

func keySet(keys rowstore.KeySet) spanner.KeySet {
	var sets []spanner.KeySet
	switch keys := keys.(type) {
	case rowstore.Key:
		return key(keys)
	case rowstore.Prefix:
		if len(keys) == 0 {
			return spanner.AllKeys()
		}
		return key(keys).AsPrefix()
	case rowstore.Range:
		return spanner.KeyRange{Start: key(keys.Start), End: key(keys.End), Kind: spanner.ClosedOpen}
	case rowstore.Keys:
		for _, k := range keys {
			sets = append(sets, key(k))
		}
	case rowstore.Union:
		for _, set := range keys {
			sets = append(sets, keySet(set))
		}
	}
	return spanner.KeySets(sets...)
}
