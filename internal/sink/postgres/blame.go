package postgres

import (
	"context"
	"errors"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
)

// blame names the change for which the server refused a transaction, if it can
// tell. It searches only in a write that must stay whole: any other, the writer splits.
func (s *Sink) blame(ctx context.Context, t *transaction, err error, whole bool) error {
	failure, fromServer := errors.AsType[*pgconn.PgError](err)
	if !fromServer || !sink.IsBadChange(err) {
		return err
	}
	if s.env.Transactional && !whole && failure.Code == brokenForeignKey {
		return sink.Transient(failure,
			"a copied row of table %q waits for the row that it refers to by foreign key %q; "+
				"if the source has no such row, drop the foreign key", failure.TableName, failure.ConstraintName)
	}
	suspects := t.entries
	switch {
	case len(suspects) == 1:
	case hasCode(err, duplicateKey, brokenForeignKey):
		suspects = quotedIn(failure, suspects)
	case whole:
		suspects = s.search(ctx, failure, suspects)
	}
	if len(suspects) != 1 {
		return err
	}
	return suspects[0].Blame(err)
}

// search halves the entries, in transactions that it rolls back, for as long as a half fails in the same way.
func (s *Sink) search(ctx context.Context, failure *pgconn.PgError, entries []*entry) []*entry {
	fails := func(entries []*entry) bool {
		rows := make([]*replica.Row, len(entries))
		for i, e := range entries {
			rows[i] = e.Row
		}
		t, err := s.newTransaction(ctx, rows, plan{trial: true, reread: true})
		if err == nil {
			_, err = t.run(ctx)
		}
		again, ok := errors.AsType[*pgconn.PgError](err)
		return ok && again.Code == failure.Code && again.Message == failure.Message
	}
	for len(entries) > 1 {
		halves := [][]*entry{entries[:len(entries)/2], entries[len(entries)/2:]}
		i := slices.IndexFunc(halves, fails)
		if i < 0 {
			break
		}
		entries = halves[i]
	}
	return entries
}

// keyDetail is how the server quotes the values that break a key: (a, b)=(1, 2).
var keyDetail = regexp.MustCompile(`(?s)\(([^()]*)\)=\((.*)\)`)

// quotedIn returns the entries with the values that an error quotes. Trials
// cannot find these, since part of a transaction breaks keys of its own.
func quotedIn(failure *pgconn.PgError, entries []*entry) []*entry {
	detail := keyDetail.FindStringSubmatch(failure.Detail)
	if detail == nil {
		return nil
	}
	columns := strings.Split(strings.ReplaceAll(detail[1], `"`, ""), ", ")
	table := pgx.Identifier{failure.SchemaName, failure.TableName}.Sanitize()
	var found []*entry
	for _, e := range entries {
		writes := e.table.Stored == table && (e.write.Action == replica.Replace || e.write.Action == replica.Patch)
		if !writes && !e.deletesParent(failure, table, len(columns)) {
			continue
		}
		switch values := e.spell(columns); {
		case len(values) == len(columns) && strings.Join(values, ", ") == detail[2]:
			found = append(found, e)
		case len(values) > 0 && len(values) < len(columns) &&
			e.write.Action == replica.Patch && failure.Code == duplicateKey:
			return nil // with the values that it keeps, this row may be the one
		}
	}
	// Every child that lacks the parent is at fault, but of rows with one value only the later.
	if failure.Code == brokenForeignKey && len(found) > 1 {
		return found[:1]
	}
	return found
}

// deletesParent reports whether the entry deletes a row of the table that a
// broken foreign key refers to. Only the message names that, beside the child.
func (e *entry) deletesParent(failure *pgconn.PgError, child string, columns int) bool {
	_, name := splitName(e.Target)
	mentions := strings.Count(failure.Message, `"`+name+`"`)
	if e.table.Stored == child {
		mentions--
	}
	return failure.Code == brokenForeignKey && e.write.Action == replica.Delete && len(e.Key) == columns && mentions > 0
}

// spell returns the values that the entry has for the target's columns, as the server lists them.
func (e *entry) spell(columns []string) (texts []string) {
	cells := slices.Concat(e.Key, e.write.Cells)
	for _, name := range columns {
		column := e.table.Column(name)
		i := slices.IndexFunc(cells, func(cell replica.Cell) bool { return e.table.Column(cell.Name) == column })
		if column == nil || i < 0 {
			continue
		}
		if value, err := converter(column).Convert(e.Target, cells[i]); err == nil && value.Valid {
			texts = append(texts, value.String)
		}
	}
	return texts
}
