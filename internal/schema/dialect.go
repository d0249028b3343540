package schema

import "strings"

// Dialect is a database's SQL dialect, named as in its information schema.
type Dialect string

// The dialects.
const (
	GoogleSQL  Dialect = "GOOGLE_STANDARD_SQL"
	PostgreSQL Dialect = "POSTGRESQL"
)

// Quote returns a table or column name, which may have a schema in front, as
// an identifier of the dialect.
func (d Dialect) Quote(name string) string {
	parts := strings.Split(name, ".")
	for i, part := range parts {
		if d == PostgreSQL {
			parts[i] = `"` + strings.ReplaceAll(part, `"`, `""`) + `"`
		} else {
			parts[i] = "`" + strings.NewReplacer(`\`, `\\`, "`", "\\`").Replace(part) + "`"
		}
	}
	return strings.Join(parts, ".")
}
