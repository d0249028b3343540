package postgres

import (
	"context"
	"fmt"
	"slices"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
)

// EraseDeleted implements [sink.Replica].
func (s *Sink) EraseDeleted(ctx context.Context, table schema.Table, columns []string) error {
	leftOut, err := s.rules.LeftOut(ctx, table)
	if err != nil {
		return err
	}
	target, err := s.catalog.Describe(ctx, s.rename.Target(table.Name))
	if target == nil {
		return err
	}
	mark, erased := target.Erasable(slices.Concat(columns, leftOut))
	if len(erased) == 0 {
		return nil
	}
	if len(target.Refusals) > 0 {
		return refuse(target.Name, target.Refusals[0])
	}
	values := list(erased, func(c *catalog.Column) string { return "t." + quote(c.Name) })
	unerased := fmt.Sprintf("t.%s IS NOT NULL AND num_nonnulls(%s) > 0", quote(mark.Name), values)
	for last := tideline.Key(nil); ; {
		keys, err := s.keysAfter(ctx, table, target, unerased, last)
		if err != nil || len(keys) == 0 {
			return err
		}
		if err := s.erase(ctx, target, erased, unerased, keys); err != nil || len(keys) < keysPerPage {
			return classify(err)
		}
		last = keys[len(keys)-1]
	}
}

// erase tests the condition again, under each row's lock, since the row may have been inserted anew.
func (s *Sink) erase(ctx context.Context, target *catalog.Table, columns []*catalog.Column,
	condition string, keys []tideline.Key,
) error {
	rows, err := newStatement(target, replica.Skip, keys[0], len(keys))
	for i := 0; err == nil && i < len(keys); i++ {
		err = rows.addKey(keys[i])
	}
	if err != nil {
		return err
	}
	var c command
	sets := list(columns, func(c *catalog.Column) string { return quote(c.Name) + " = NULL" })
	c.part("UPDATE %s t SET %s FROM %s WHERE %s AND %s", target.Stored, sets, c.input(rows), rows.match(), condition)
	conn, err := s.pool.Acquire(ctx)
	if err != nil {
		return err
	}
	err = send(ctx, conn,
		append(beginWrite(s.database.policed.Load()), c.query(), guard(target), query{sql: "COMMIT"})...)
	s.database.finish(ctx, conn, err)
	return err
}
