package simulator

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// columnDDL names each type in GoogleSQL and in PostgreSQL. The emulator lacks
// UUID, and PROTO and ENUM need descriptors, so those have stand-ins; so has a
// type that is not listed, which is created as a string.
var columnDDL = map[string][2]string{
	"BOOL":      {"BOOL", "boolean"},
	"INT64":     {"INT64", "bigint"},
	"ENUM":      {"INT64", "bigint"},
	"FLOAT32":   {"FLOAT32", "real"},
	"FLOAT64":   {"FLOAT64", "double precision"},
	"NUMERIC":   {"NUMERIC", "numeric"},
	"STRING":    {"STRING(MAX)", "text"},
	"BYTES":     {"BYTES(MAX)", "bytea"},
	"PROTO":     {"BYTES(MAX)", "bytea"},
	"JSON":      {"JSON", "jsonb"},
	"DATE":      {"DATE", "date"},
	"TIMESTAMP": {"TIMESTAMP", "timestamptz"},
}

// DDL returns the statements that create the stream, and every table in the
// Config or committed to so far, as last altered. They leave out the partition
// mode, which the emulator does not know.
func (t *Timeline) DDL() []string {
	t.mu.Lock()
	defer t.mu.Unlock()
	d := t.config.Dialect
	var ddl []string
	for _, table := range t.tables {
		if schema, _, ok := strings.Cut(table.Name, "."); ok {
			if create := "CREATE SCHEMA " + d.quote(schema); !slices.Contains(ddl, create) {
				ddl = append(ddl, create)
			}
		}
		ddl = append(ddl, d.createTable(table))
	}
	options := "OPTIONS"
	if d == PostgreSQL {
		options = "WITH"
	}
	var retention string
	if t.config.Retention > 0 {
		retention = fmt.Sprintf(", retention_period = '%ds'", t.config.Retention/time.Second)
	}
	return append(ddl, fmt.Sprintf("CREATE CHANGE STREAM %s FOR ALL %s (value_capture_type = '%s'%s)",
		d.quote(t.config.Stream), options, t.config.Capture, retention))
}

func (d Dialect) createTable(table *Table) string {
	var columns, keys []string
	for _, c := range table.Columns {
		columns = append(columns, d.quote(c.Name)+" "+d.typeDDL(c.Type))
		if c.Key {
			keys = append(keys, d.quote(c.Name))
		}
	}
	for _, c := range table.Columns {
		if parent := c.References; parent != nil {
			columns = append(
				columns,
				fmt.Sprintf(
					"FOREIGN KEY (%s) REFERENCES %s (%s)",
					d.quote(c.Name),
					d.quote(parent.Name),
					d.quote(parent.Columns[0].Name),
				),
			)
		}
	}
	format := "CREATE TABLE %s (%s) PRIMARY KEY (%s)"
	if d == PostgreSQL {
		format = "CREATE TABLE %s (%s, PRIMARY KEY (%s))"
	}
	return fmt.Sprintf(format, d.quote(table.Name), strings.Join(columns, ", "), strings.Join(keys, ", "))
}

func (d Dialect) typeDDL(t Type) string {
	if t.Element != nil && d == PostgreSQL {
		return d.typeDDL(*t.Element) + "[]"
	}
	if t.Element != nil {
		return "ARRAY<" + d.typeDDL(*t.Element) + ">"
	}
	names, ok := columnDDL[t.Code]
	if !ok {
		names = columnDDL[String.Code]
	}
	return names[d]
}

func (d Dialect) quote(name string) string {
	if d == PostgreSQL {
		return `"` + strings.NewReplacer(`"`, `""`, ".", `"."`).Replace(name) + `"`
	}
	return "`" + strings.NewReplacer(`\`, `\\`, "`", "\\`", ".", "`.`").Replace(name) + "`"
}
