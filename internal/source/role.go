package source

import (
	"context"
	"fmt"
	"strings"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"

	"github.com/tideline-cdc/tideline/internal/schema"
)

// infoReader is the system role whose members see the whole information schema.
const infoReader = "spanner_info_reader"

// A HiddenSchemaError reports that Spanner shows the pipeline's role only the
// tables and columns that it may read. Whatever went by that schema would miss
// the others in silence.
type HiddenSchemaError struct {
	role    string
	dialect schema.Dialect
}

func (e *HiddenSchemaError) Error() string {
	grant := fmt.Sprintf("GRANT ROLE %s TO ROLE %s", infoReader, e.role)
	if e.dialect == schema.PostgreSQL {
		grant = fmt.Sprintf("GRANT %s TO %s", infoReader, e.dialect.Quote(e.role))
	}
	return fmt.Sprintf("role %s cannot see the whole schema, so tables and columns would be missed; run: %s",
		e.role, grant)
}

// CheckRole returns a [HiddenSchemaError] unless the pipeline has no role, or one
// that is a member of spanner_info_reader, directly or through others.
func (d *Database) CheckRole(ctx context.Context) error {
	if d.config.Role == "" {
		return nil
	}
	dialect, err := d.getDialect(ctx)
	if err != nil {
		return err
	}
	view := "role_grantees"
	if dialect == schema.PostgreSQL {
		view = "applicable_roles"
	}
	query := spanner.NewStatement("SELECT role_name, grantee FROM information_schema." + view)
	grants, err := texts(d.db.Single().Query(ctx, query))
	if lacksView(err, view) { // Google's emulator, which has no roles and so hides nothing
		return nil
	} else if err != nil {
		return err
	}
	roles := []string{d.config.Role}
	for i := 0; i < len(roles); i++ {
		for _, grant := range grants {
			if strings.EqualFold(grant[1], roles[i]) && !schema.Among(roles, grant[0]) {
				roles = append(roles, grant[0])
			}
		}
	}
	if !schema.Among(roles, infoReader) {
		return &HiddenSchemaError{d.config.Role, dialect}
	}
	return nil
}

func lacksView(err error, view string) bool {
	code := spanner.ErrCode(err)
	return (code == codes.InvalidArgument || code == codes.NotFound) &&
		strings.Contains(strings.ToLower(err.Error()), view)
}
