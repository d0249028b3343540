package postgres

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
)

// describeUniques gives the columns that an immediate unique index or exclusion
// constraint uses: whether each refers to a row, or is referred to, and whether
// a delete from the table sets off a foreign key's action or a trigger.
const describeUniques = `
SELECT a.attname::text,
  EXISTS (SELECT FROM pg_constraint k WHERE k.contype = 'f' AND k.conrelid = a.attrelid AND a.attnum = ANY (k.conkey)),
  EXISTS (SELECT FROM pg_constraint k WHERE k.confrelid = a.attrelid AND a.attnum = ANY (k.confkey)),
  EXISTS (SELECT FROM pg_constraint k WHERE k.confrelid = a.attrelid AND k.confdeltype <> 'a')
    OR EXISTS (SELECT FROM pg_class c, ` + firingTriggers +
	` g WHERE c.oid = a.attrelid AND g.own AND g.tgtype & 8 <> 0)
FROM pg_attribute a WHERE a.attrelid = to_regclass($1::text) AND a.attnum > 0 AND EXISTS (
  SELECT FROM pg_index i WHERE i.indrelid = a.attrelid AND (i.indisunique OR i.indisexclusion) AND i.indimmediate
    AND NOT i.indisprimary
    AND (a.attnum = ANY (i.indkey) OR EXISTS (SELECT FROM pg_depend d
      WHERE d.classid = 'pg_class'::regclass AND d.objid = i.indexrelid AND d.refobjid = a.attrelid
        AND d.refobjsubid = a.attnum)))`

type uniqueColumn struct {
	*catalog.Column
	refers, referred bool
}

// uniques is what stands in the way of a table's rows swapping values.
type uniques struct {
	columns []uniqueColumn
	// anchored rows cannot be deleted, even for an instant.
	anchored bool
}

// untangle prepares a write that broke a constraint, in case only the way to
// its final state did.
//
// A parent may be missing that a repair would bring, so it looks for the
// patches' rows first. And PostgreSQL checks a unique index row by row, so rows
// that hand values to each other must all let go of the old ones first. They are
// deleted and inserted again. Where that would set off a cascade or a
// trigger, they are instead given stand-in values.
func (t *transaction) untangle(ctx context.Context, statements []*statement) error {
	var finds, parking []query
	tables := make(map[*catalog.Table]*uniques)
	parked := 0
	for _, s := range statements {
		if s.action == replica.Patch {
			var c command
			c.find(s, c.input(s))
			finds = append(finds, c.query())
		} else if s.action != replica.Replace {
			continue
		}
		if tables[s.table] == nil {
			tables[s.table] = new(uniques)
			if err := send(ctx, t.conn, tables[s.table].describe(s.table)); err != nil {
				return err
			}
		}
		set := slices.DeleteFunc(slices.Clone(tables[s.table].columns), func(c uniqueColumn) bool {
			return s.action == replica.Patch && s.fieldOf(c.Name) < 0
		})
		if tables[s.table].anchored {
			parking, parked = append(parking, standInQueries(s, set, parked)...), parked+s.rows
		} else {
			s.reinserts = len(set) > 0
		}
	}
	err := send(ctx, t.conn, slices.Concat(finds, parking)...)
	if sink.IsBadChange(classify(err)) {
		return t.tangle // a stand-in was refused, which is no fault of the changes
	}
	return err
}

func (u *uniques) describe(table *catalog.Table) query {
	return query{sql: describeUniques, params: [][]byte{[]byte(table.Stored)}, row: func(values [][]byte) {
		if column := table.Column(string(values[0])); column != nil && !column.Key && !column.Generated {
			u.columns = append(u.columns, uniqueColumn{column, values[1][0] == 1, values[2][0] == 1})
		}
		u.anchored = values[3][0] == 1
	}}
}

// standInQueries returns the query, if any, that gives a statement's rows stand-ins, numbered from after first.
func standInQueries(s *statement, columns []uniqueColumn, first int) []query {
	var c command
	input := c.input(s)
	var sets []string
	for _, column := range columns {
		value := column.standIn(fmt.Sprintf("(u.n + %d)", first))
		if value == "" {
			continue
		}
		if s.action == replica.Patch {
			value = c.ifGiven(s.fields[s.fieldOf(column.Name)], value)
		}
		sets = append(sets, quote(column.Name)+" = "+value)
	}
	if len(sets) == 0 {
		return nil
	}
	c.part("UPDATE %s t SET %s FROM %s WHERE %s", s.table.Stored, strings.Join(sets, ", "), input, s.match())
	return []query{c.query()}
}

// privateUse is the first of the 131,072 last code points, which Unicode assigns to nobody.
const privateUse = 0xF0000

// standIn returns SQL for the nth value that no row is likely to have, or "" if it knows none.
func (c uniqueColumn) standIn(n string) string {
	switch bits := integerBits[c.Type]; {
	case c.referred:
		return ""
	case c.Nullable:
		return "NULL"
	case c.refers:
		return ""
	case bits > 0:
		return fmt.Sprintf("%d - %s", uint64(1)<<(bits-1)-1, n)
	case c.Type == uuidType:
		return "gen_random_uuid()"
	case c.Type == "text" || c.Type == "character varying" || c.Caseless && !strings.HasSuffix(c.Type, "[]"):
		// The old value stays in front, for the sake of a CHECK on its form.
		old := "t." + quote(c.Name)
		if c.Length > 0 {
			old = fmt.Sprintf("left(%s, %d)", old, c.Length-1)
		}
		return fmt.Sprintf("%s || chr(%d + %s)", old, privateUse, n)
	default:
		return ""
	}
}
