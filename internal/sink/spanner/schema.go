package spanner

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
	"github.com/tideline-cdc/tideline/internal/sink/replica/cloud"
	"github.com/tideline-cdc/tideline/internal/spannerdb"
)

// Spanner's documented rule for the name of a schema, table or column.
var validName = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9_]{0,127}$`)

const nameRule = "a letter and then up to 127 letters, digits and underscores"

func checkTableName(name string) error {
	if slices.ContainsFunc(strings.SplitN(name, ".", 2),
		func(part string) bool { return !validName.MatchString(part) }) {
		return sink.NeedsOperator(nil, "Spanner cannot have a table named %q; use sink.rename to give it %s",
			name, nameRule)
	}
	return nil
}

func (*database) Accepts(column *catalog.Column, t tideline.Type) bool {
	stored := tideline.Type(column.Type)
	_, isArray := t.Element()
	_, storesArray := stored.Element()
	return isArray == storesArray && slices.Contains(acceptingTypes(replica.Scalar(t)), replica.Scalar(stored))
}

func versionsDDL(dialect schema.Dialect) string {
	format := "CREATE TABLE %s (digest BYTES(20) NOT NULL, version STRING(MAX) NOT NULL, deleted_at TIMESTAMP) " +
		"PRIMARY KEY (digest), ROW DELETION POLICY (OLDER_THAN(deleted_at, INTERVAL %d DAY))"
	if dialect == schema.PostgreSQL {
		format = "CREATE TABLE %s (digest bytea PRIMARY KEY, version varchar NOT NULL, deleted_at timestamptz) " +
			"TTL INTERVAL '%d days' ON deleted_at"
	}
	return fmt.Sprintf(format, schema.VersionsTable, replica.TombstoneDays)
}

func (d *database) CreateVersions(ctx context.Context) error {
	c, err := d.connect(ctx)
	if status.Code(err) == codes.NotFound {
		err = spannerdb.Create(ctx, d.Name, []string{versionsDDL(schema.GoogleSQL)})
		if status.Code(err) == codes.PermissionDenied {
			return sink.NeedsOperator(err, "the worker may not create Spanner database %q; create it", d.Name)
		}
		return d.classifyChange(err)
	}
	if err != nil {
		return d.ClassifyCheck(err)
	}
	return d.change(ctx, versionsDDL(c.dialect))
}

func (d *database) Create(ctx context.Context, table schema.Table) error {
	return d.CreateAll(ctx, []schema.Table{table})
}

// CheckCreate implements [catalog.Batcher].
func (d *database) CheckCreate(ctx context.Context, table schema.Table) error {
	c, err := d.connect(ctx)
	if status.Code(err) == codes.NotFound { // CreateVersions makes it, in this dialect
		_, err := (&connection{dialect: schema.GoogleSQL}).createTable(table)
		return err
	} else if err != nil {
		return d.ClassifyCheck(err)
	}
	_, err = c.createTable(table)
	return err
}

// CreateAll implements [catalog.Batcher]. Each schema change takes Spanner
// seconds at least, whether it has one statement or hundreds.
func (d *database) CreateAll(ctx context.Context, tables []schema.Table) error {
	c, err := d.connect(ctx)
	if err != nil {
		return d.ClassifyCheck(err)
	}
	var statements []string
	for _, table := range tables {
		statement, err := c.createTable(table)
		if err != nil {
			return err
		}
		before, err := c.createSchema(ctx, table.Name)
		if err != nil {
			return d.ClassifyCheck(err)
		}
		if len(before) > 0 && !slices.Contains(statements, before[0]) {
			statements = append(statements, before...)
		}
		statements = append(statements, statement)
	}
	err = d.change(ctx, statements...)
	if errors.Is(err, catalog.ErrRace) && len(tables) == 1 {
		return cmp.Or(d.ClassifyCheck(c.checkNameIsFree(ctx, tables[0].Name)), err)
	}
	return err
}

// describeNamesakes finds what else shares the namespace of tables.
const describeNamesakes = `
SELECT 'an index' FROM information_schema.indexes WHERE LOWER(table_schema) = $1 AND LOWER(index_name) = $2
  AND index_type = 'INDEX'
UNION ALL SELECT 'a constraint' FROM information_schema.table_constraints WHERE LOWER(constraint_schema) = $1
  AND LOWER(constraint_name) = $2
UNION ALL SELECT 'a change stream' FROM information_schema.change_streams WHERE LOWER(change_stream_schema) = $1
  AND LOWER(change_stream_name) = $2`

func (c *connection) checkNameIsFree(ctx context.Context, table string) error {
	found, err := c.list(ctx, describeNamesakes, table)
	if len(found) > 0 {
		return sink.NeedsOperator(nil,
			"table %q cannot be created, since %s in the target has that name; use sink.rename", table, found[0][0])
	}
	return err
}

func (c *connection) createTable(table schema.Table) (string, error) {
	if err := checkTableName(table.Name); err != nil {
		return "", err
	}
	columns, err := c.define(table)
	if err != nil {
		return "", err
	}
	key := make([]string, len(table.PrimaryKey))
	for i, name := range table.PrimaryKey {
		// The PostgreSQL dialect has only ascending keys.
		key[i] = c.quote(name)
		if c.dialect == schema.GoogleSQL && slices.Contains(table.Descending, name) {
			key[i] += " DESC"
		}
	}
	format := "CREATE TABLE %s (%s) PRIMARY KEY (%s)"
	if c.dialect == schema.PostgreSQL {
		format = "CREATE TABLE %s (%s, PRIMARY KEY (%s))"
		if len(key) == 0 {
			return "", sink.NeedsOperator(nil,
				"table %q has no key columns, which the PostgreSQL dialect needs; exclude the table", table.Name)
		}
	}
	return fmt.Sprintf(format, c.quote(table.Name), strings.Join(columns, ", "), strings.Join(key, ", ")), nil
}

func (c *connection) quote(name string) string { return c.dialect.Quote(c.spell(name)) }

// createSchema returns the statement that makes the table's schema, if it is missing.
func (c *connection) createSchema(ctx context.Context, table string) ([]string, error) {
	namespace, _, qualified := strings.Cut(table, ".")
	if !qualified {
		return nil, nil
	}
	found, err := c.list(ctx,
		"SELECT schema_name FROM information_schema.schemata WHERE LOWER(schema_name) = $1", table)
	if err != nil || len(found) > 0 {
		return nil, err
	}
	return []string{"CREATE SCHEMA " + c.quote(namespace)}, nil
}

func (d *database) AddColumns(ctx context.Context, table *catalog.Table, columns []tideline.Column) error {
	c, err := d.connect(ctx)
	if err != nil {
		return d.ClassifyCheck(err)
	}
	statements, err := c.define(schema.Table{Name: table.Name, Columns: columns})
	if err != nil {
		return err
	}
	for i, definition := range statements {
		statements[i] = "ALTER TABLE " + c.quote(table.Stored) + " ADD COLUMN " + definition
	}
	return d.change(ctx, statements...)
}

// speller has the dialect of the last connection, through which any table has been described.
func (d *database) speller() *connection { return &connection{dialect: *d.lastDialect.Load()} }

func (d *database) AddColumnSQL(table *catalog.Table, column tideline.Column) string {
	c := d.speller()
	return fmt.Sprintf("ALTER TABLE %s ADD COLUMN %s %s",
		c.quote(table.Stored), c.dialect.Quote(c.column(column.Name)), declare(c.dialect, column.Type, false))
}

// RetypeSQL says NOT NULL again in GoogleSQL, where a change of type would otherwise drop that.
func (d *database) RetypeSQL(table *catalog.Table, column *catalog.Column, to tideline.Type) string {
	c := d.speller()
	definition := declare(c.dialect, to, false)
	if c.dialect == schema.PostgreSQL {
		definition = "TYPE " + definition
	} else if !column.Nullable {
		definition += " NOT NULL"
	}
	return fmt.Sprintf("ALTER TABLE %s ALTER COLUMN %s %s",
		c.quote(table.Stored), c.dialect.Quote(column.Name), definition)
}

func (d *database) RenameSQL(table *catalog.Table, name string) string {
	c := d.speller()
	if c.dialect == schema.PostgreSQL {
		name = name[strings.IndexByte(name, '.')+1:]
	}
	return "ALTER TABLE " + c.quote(table.Stored) + " RENAME TO " + c.quote(name)
}

func (d *database) Alter(ctx context.Context, statement string) error {
	return d.change(ctx, statement)
}

func (c *connection) define(table schema.Table) ([]string, error) {
	definitions := make([]string, len(table.Columns))
	for i, column := range table.Columns {
		name := c.column(column.Name)
		if !validName.MatchString(name) {
			return nil, sink.NeedsOperator(nil, "Spanner cannot give table %q a column named %q; a name is %s",
				table.Name, column.Name, nameRule)
		}
		definitions[i] = c.dialect.Quote(name) + " " + declare(c.dialect, column.Type, table.IsKey(column.Name))
	}
	return definitions, nil
}

func (d *database) change(ctx context.Context, statements ...string) error {
	return d.classifyChange(spannerdb.UpdateDDL(ctx, d.Name, statements))
}

func (d *database) classifyChange(err error) error {
	switch code := status.Code(err); {
	case code == codes.AlreadyExists, code == codes.Aborted,
		code == codes.FailedPrecondition && cloud.Mentions(err, "duplicate", "concurrent"):
		return errors.Join(catalog.ErrRace, err)
	case code == codes.FailedPrecondition, code == codes.InvalidArgument:
		return sink.NeedsOperator(err, "Spanner database %q refuses to create a table or column; create it yourself",
			d.Name)
	default:
		return d.Classify(err)
	}
}
