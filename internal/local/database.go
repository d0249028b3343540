package local

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/tideline-cdc/tideline/internal/schema"
)

// hint is what may come before a statement's first word.
const hint = `(?:@\{[^}]*\}\s*)?`

var (
	dml         = regexp.MustCompile(`(?i)^` + hint + `(INSERT|UPDATE|DELETE)\b`)
	query       = regexp.MustCompile(`(?i)^` + hint + `[\s(]*(SELECT|WITH|FROM|VALUES)\b`)
	protoBundle = regexp.MustCompile(`(?i)^(CREATE|ALTER)\s+PROTO\s+BUNDLE\b`)
)

// ErrNoDescriptors is the error of a proto bundle whose types are not known.
var ErrNoDescriptors = errors.New("a proto bundle needs the descriptors of its types")

// A Database is one of the emulator's, for a person to write to.
type Database struct {
	// Descriptors is the encoded FileDescriptorSet of the types that a proto bundle may name.
	Descriptors []byte

	emulator *Spanner
	client   *spanner.Client
	dialect  schema.Dialect
}

// NewDatabase makes an empty database with the given full name, in any instance.
// The caller closes it.
func (s *Spanner) NewDatabase(ctx context.Context, name string, dialect schema.Dialect) (*Database, error) {
	if err := s.CreateInstance(ctx, name); err != nil {
		return nil, fmt.Errorf("create the instance of %s: %w", name, err)
	}
	if err := s.create(ctx, name, dialect); err != nil {
		return nil, fmt.Errorf("create %s: %w", name, err)
	}
	client, err := s.Client(ctx, name)
	return &Database{emulator: s, client: client, dialect: dialect}, err
}

// Close leaves the database in the emulator.
func (d *Database) Close() { d.client.Close() }

// A Result is what a script has done.
type Result struct {
	// Ran counts statements, and Changed the rows that they wrote.
	Ran     int
	Changed int64
	// Rows are those that the statements returned, each a JSON object.
	Rows []json.RawMessage
}

// Execute runs a script's DDL, DML and queries, each statement by itself, until one fails.
func (d *Database) Execute(ctx context.Context, script string) (Result, error) {
	var all Result
	for _, s := range statements(script, d.dialect) {
		one, err := d.run(ctx, s.sql)
		if err != nil {
			return all, fmt.Errorf("line %d: %w", s.line, err)
		}
		all.Ran++
		all.Changed += one.Changed
		all.Rows = append(all.Rows, one.Rows...)
	}
	return all, nil
}

// run runs one statement. The emulator's errors come in its own words.
func (d *Database) run(ctx context.Context, sql string) (result Result, err error) {
	switch {
	case dml.MatchString(sql):
		_, err = d.client.ReadWriteTransaction(ctx,
			func(ctx context.Context, txn *spanner.ReadWriteTransaction) (err error) {
				result, err = collect(txn.Query(ctx, spanner.NewStatement(sql)))
				return err
			})
	case query.MatchString(sql):
		result, err = collect(d.client.Single().Query(ctx, spanner.NewStatement(sql)))
	case protoBundle.MatchString(sql) && len(d.Descriptors) == 0:
		return result, ErrNoDescriptors
	default:
		err = d.emulator.updateDDL(ctx, &databasepb.UpdateDatabaseDdlRequest{
			Database: d.client.DatabaseName(), Statements: []string{sql}, ProtoDescriptors: d.Descriptors,
		})
	}
	if err != nil {
		// The line number tells the statement, which a syntax error quotes whole.
		return result, errors.New(
			strings.Replace(ownWords(err), "Error parsing Spanner DDL statement: "+sql+" : ", "", 1))
	}
	return result, nil
}

func collect(rows *spanner.RowIterator) (result Result, err error) {
	err = rows.Do(func(row *spanner.Row) error {
		object, err := encodeRow(row)
		result.Rows = append(result.Rows, object)
		return err
	})
	result.Changed = rows.RowCount
	return result, err
}

// encodeRow keeps the columns' order, and their values as Spanner sends them, as a change does.
func encodeRow(row *spanner.Row) (json.RawMessage, error) {
	members := make([]string, row.Size())
	for i, column := range row.ColumnNames() {
		name, err := json.Marshal(column)
		if err != nil {
			return nil, err
		}
		value, err := protojson.Marshal(row.ColumnValue(i))
		if err != nil {
			return nil, err
		}
		members[i] = string(name) + ":" + string(value)
	}
	return json.RawMessage("{" + strings.Join(members, ",") + "}"), nil
}

// ownWords returns the server's message, without its client's wrapping.
func ownWords(err error) string {
	s, ok := errors.AsType[interface {
		error
		GRPCStatus() *status.Status
	}](err)
	if ok {
		return s.GRPCStatus().Message()
	}
	return err.Error()
}

// HasStream reports whether the database has a change stream of that name.
func (d *Database) HasStream(ctx context.Context, name string) (found bool, err error) {
	const streams = "SELECT change_stream_name FROM information_schema.change_streams"
	rows := d.client.Single().Query(ctx, spanner.NewStatement(streams))
	err = rows.Do(func(row *spanner.Row) error {
		var other string
		err := row.Columns(&other)
		found = found || strings.EqualFold(other, name)
		return err
	})
	return found, err
}
