package postgres

import (
	"fmt"
	"slices"
	"strings"

	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
)

// A command joins statements into one query, as the parts of a WITH. PostgreSQL
// checks foreign keys, and runs their cascades, only when a whole query has
// ended. So they meet the rows' final state, whatever the order of the changes,
// and need not be deferrable.
//
// In its SQL a target table is t, and a statement's rows are u, with the
// columns c0, c1… and the position n.
type command struct {
	parts  []string
	params [][]byte
	// The main query reads the deletes and then the updates, which runs them.
	// Inserts run after it, and so find the unique values that those gave up.
	deletes, updates []string
	statements       []*statement
}

func list[T any](items []T, sql func(T) string) string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = sql(item)
	}
	return strings.Join(texts, ", ")
}

func (c *command) param(value []byte) int {
	c.params = append(c.params, value)
	return len(c.params)
}

func (c *command) part(format string, args ...any) (name string) {
	name = fmt.Sprint("s", len(c.parts))
	c.parts = append(c.parts, name+" AS ("+fmt.Sprintf(format, args...)+")")
	return name
}

// input returns a statement's rows as u. In a select list, unnest yields them
// one by one; in FROM it would first copy each array to a store.
func (c *command) input(s *statement) string {
	var columns strings.Builder
	for i, f := range s.fields {
		f.padTo(s.rows)
		fmt.Fprintf(&columns, ", unnest($%d::text[]) c%d", c.param(f.values.bytes()), i)
	}
	return fmt.Sprintf("(SELECT generate_series(1, %d) n%s) u", s.rows, columns.String())
}

// value casts to a type without a length: a cast to varchar(n) would cut a
// value, where the assignment that follows refuses it.
func (s *statement) value(i int) string { return fmt.Sprintf("u.c%d::%s", i, s.fields[i].column.Type) }

// ifGiven returns value for the rows that set the field, and the stored value for the others.
func (c *command) ifGiven(f *field, value string) string {
	if !slices.Contains(f.given, 0) {
		return value
	}
	return fmt.Sprintf("CASE get_byte($%d::bytea, u.n - 1) WHEN 1 THEN %s ELSE t.%s END",
		c.param(f.given), value, quote(f.column.Name))
}

// match joins u to t.
func (s *statement) match() string {
	terms := []string{alive(s.table, s.live)}
	for i := range s.keys {
		terms = append(terms, operand(s.fields[i].column)+" = "+s.value(i))
	}
	return strings.Join(terms, " AND ")
}

// operand returns a column of t for a comparison. A domain over an enum has no operators.
func operand(column *catalog.Column) string {
	if column.Labels != nil {
		return "t." + quote(column.Name) + "::" + column.Type
	}
	return "t." + quote(column.Name)
}

// alive is the condition that a row of t is not soft-deleted.
func alive(table *catalog.Table, softDelete bool) string {
	if column := table.Column(replica.DeletedAt.Name); softDelete && column != nil {
		return "t." + quote(column.Name) + " IS NULL"
	}
	return "true"
}

// read returns SQL that runs a part, and gives the positions of a patch's rows.
func (c *command) read(s *statement, part string) string {
	c.statements = append(c.statements, s)
	sql := fmt.Sprintf("SELECT %d, n FROM %s", len(c.statements)-1, part)
	if s.action != replica.Patch {
		sql += " WHERE n = 0"
	}
	return sql
}

func (c *command) add(s *statement) {
	switch input := c.input(s); {
	case s.action == replica.Delete:
		c.delete(s, input, "")
	case s.action == replica.Patch && s.reinserts:
		c.reinsert(s, input)
	case s.action != replica.Replace:
		c.update(s, input)
	case s.reinserts:
		c.insert(s, input, notIn(c.reinsert(s, input)))
	// A table without a key has nothing to conflict on.
	case s.keys == 0:
		c.insert(s, input, notIn(c.update(s, input)))
	case s.fresh:
		c.insert(s, input, "")
	default:
		c.insert(s, input, s.onConflict())
	}
}

// notIn leaves out the rows of u that a part has found.
func notIn(part string) string { return " WHERE u.n NOT IN (SELECT n FROM " + part + ")" }

func (c *command) delete(s *statement, input, returning string) (part string) {
	part = c.part("DELETE FROM %s t USING %s WHERE %s RETURNING u.n%s", s.table.Stored, input, s.match(), returning)
	c.deletes = append(c.deletes, c.read(s, part))
	return part
}

// find reads which of the rows exist.
func (c *command) find(s *statement, input string) (part string) {
	part = c.part("SELECT u.n FROM %s t, %s WHERE %s", s.table.Stored, input, s.match())
	c.updates = append(c.updates, c.read(s, part))
	return part
}

func (c *command) update(s *statement, input string) (part string) {
	var sets []string
	for i := s.keys; i < len(s.fields); i++ {
		if f := s.fields[i]; !f.column.Generated {
			sets = append(sets, quote(f.column.Name)+" = "+c.ifGiven(f, s.value(i)))
		}
	}
	for i, column := range s.table.Columns {
		if s.defaults(&s.table.Columns[i]) {
			sets = append(sets, quote(column.Name)+" = DEFAULT")
		}
	}
	if len(sets) == 0 {
		return c.find(s, input)
	}
	part = c.part("UPDATE %s t SET %s FROM %s WHERE %s RETURNING u.n",
		s.table.Stored, strings.Join(sets, ", "), input, s.match())
	c.updates = append(c.updates, c.read(s, part))
	return part
}

// reinsert updates rows by deleting them and inserting them again. It returns the part that deletes.
func (c *command) reinsert(s *statement, input string) (part string) {
	var names, values []string
	var returning strings.Builder
	for n, column := range s.table.Columns {
		computed := column.Generated && !column.Key && !strings.HasSuffix(column.Type, identitySuffix)
		if computed || s.defaults(&s.table.Columns[n]) {
			continue
		}
		value := "t." + quote(column.Name)
		if i := s.fieldOf(column.Name); i >= s.keys {
			value = c.ifGiven(s.fields[i], s.value(i))
		}
		fmt.Fprintf(&returning, ", %s c%d", value, len(names))
		names, values = append(names, column.Name), append(values, fmt.Sprint("c", len(names)))
	}
	part = c.delete(s, input, returning.String())
	c.insertFrom(s.table, names, values, part)
	return part
}

func (c *command) insert(s *statement, input, clause string) {
	var names, values []string
	for i, f := range s.fields {
		if f.column.Key || !f.column.Generated {
			names, values = append(names, f.column.Name), append(values, s.value(i))
		}
	}
	c.insertFrom(s.table, names, values, input+clause)
}

func (c *command) insertFrom(table *catalog.Table, names, values []string, from string) {
	var columns string
	if len(names) > 0 {
		columns = "(" + list(names, quote) + ")"
	}
	c.part("INSERT INTO %s AS t %s OVERRIDING SYSTEM VALUE SELECT %s FROM %s",
		table.Stored, columns, strings.Join(values, ", "), from)
}

// onConflict makes an insert an upsert. The row that was not inserted has the defaults too.
func (s *statement) onConflict() string {
	var key, sets []string
	for i, column := range s.table.Columns {
		name := quote(column.Name)
		if column.Key {
			key = append(key, name)
		} else if !column.Generated && s.fieldOf(column.Name) >= 0 || s.defaults(&s.table.Columns[i]) {
			sets = append(sets, name+" = excluded."+name)
		}
	}
	action := "NOTHING"
	if len(sets) > 0 {
		action = "UPDATE SET " + strings.Join(sets, ", ")
	}
	return fmt.Sprintf(" ON CONFLICT (%s) DO %s", strings.Join(key, ", "), action)
}

// query returns the command, which clears Missing in the rows that its patches find.
func (c *command) query() query {
	q := query{sql: "SELECT", params: c.params}
	if reads := slices.Concat(c.deletes, c.updates); len(reads) > 0 {
		q.sql = strings.Join(reads, " UNION ALL ")
		q.row = func(values [][]byte) { c.statements[integer(values[0])].entries[integer(values[1])-1].Missing = false }
	}
	if len(c.parts) > 0 {
		q.sql = "WITH " + strings.Join(c.parts, ",\n") + "\n" + q.sql
	}
	return q
}
