// Package source reads the source database itself, as opposed to its change
// stream: its schema, its clock and its rows.
package source

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"cloud.google.com/go/spanner"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"
	"google.golang.org/api/option"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/spannerdb"
	"github.com/tideline-cdc/tideline/internal/stream"
)

// Spanner's documented retention for every stream that sets none.
const defaultRetention = 7 * 24 * time.Hour

// A Capture is a stream's value_capture_type.
type Capture string

// The capture types.
const (
	OldAndNewValues    Capture = "OLD_AND_NEW_VALUES" // the default
	NewValues          Capture = "NEW_VALUES"
	NewRow             Capture = "NEW_ROW"
	NewRowAndOldValues Capture = "NEW_ROW_AND_OLD_VALUES"
)

// HasNewRow reports whether an update carries its whole row.
func (c Capture) HasNewRow() bool { return c == NewRow || c == NewRowAndOldValues }

// HasOld reports whether a change carries the old values of what it writes.
func (c Capture) HasOld() bool { return c == OldAndNewValues || c == NewRowAndOldValues }

// omittingOptions make a stream leave out some of the changes that it watches.
var omittingOptions = []string{
	"exclude_insert", "exclude_update", "exclude_delete", "exclude_ttl_deletes", "allow_txn_exclusion",
}

// ErrNoStream reports that the database has no such change stream, or does
// not show it to this role.
var ErrNoStream = errors.New("no such change stream")

// A Database is a pipeline's source. It is safe for concurrent use.
type Database struct {
	db      *spannerdb.DB
	config  tideline.Source
	shape   *shape.Shape
	screens []Screen
	log     schemaLog
	shared  sharedCatalog
	// pastReads bounds the reads of [Database.History].
	pastReads *semaphore.Weighted

	mu      sync.Mutex
	dialect schema.Dialect
	tables  map[string]cachedTable
}

// Open returns a client of the source, without waiting to learn if it exists.
func Open(ctx context.Context, config tideline.Source, options ...option.ClientOption) (*Database, error) {
	db, err := connect(ctx, config, options)
	if err != nil {
		return nil, err
	}
	maskKey := func() (string, error) { return sink.Secret(config.MaskSecret) }
	return &Database{
		db:     db,
		config: config,
		shape:  shape.New(config, maskKey),
		shared: sharedCatalog{lock: semaphore.NewWeighted(1)},
		tables: make(map[string]cachedTable),

		pastReads: semaphore.NewWeighted(mostPastReads),
	}, nil
}

// Close releases the client.
func (d *Database) Close() {
	d.db.Close()
	d.log.close()
}

// Now returns the time on Spanner's clock, from a strong read.
func (d *Database) Now(ctx context.Context) (time.Time, error) {
	txn := d.db.Single()
	if err := txn.Query(ctx, spanner.NewStatement("SELECT 1")).Do(func(*spanner.Row) error { return nil }); err != nil {
		return time.Time{}, err
	}
	now, err := txn.Timestamp()
	return now.UTC(), err
}

// A Stream is what the database says of the pipeline's change stream.
type Stream struct {
	// Name is spelled as in the schema.
	Name      string
	Form      stream.Form
	Retention time.Duration
	Capture   Capture
	// PerPlacement is true if each placement has a read function of its own.
	PerPlacement bool
	// Omits names the options by which the stream leaves changes out.
	Omits []string
	// Others names the database's other streams.
	Others []string
}

// CaptureNewRow returns the DDL that makes the stream's updates carry their
// whole rows, and takes nothing away from its other readers.
func (s Stream) CaptureNewRow() string {
	if s.Capture == NewValues {
		return s.SetCapture(NewRow)
	}
	return s.SetCapture(NewRowAndOldValues)
}

// SetCapture returns the DDL that gives the stream a capture type.
func (s Stream) SetCapture(capture Capture) string {
	name, set := s.Name, "SET OPTIONS"
	if s.Form.Dialect == schema.PostgreSQL {
		name, set = s.Form.Dialect.Quote(name), "SET"
	}
	return fmt.Sprintf("ALTER CHANGE STREAM %s %s (value_capture_type = '%s')", name, set, capture)
}

// Stream describes the change stream. With [ErrNoStream], Others is still set.
func (d *Database) Stream(ctx context.Context) (Stream, error) {
	stream := Stream{Retention: defaultRetention, Capture: OldAndNewValues}
	var names [][]string
	var group errgroup.Group
	group.Go(func() (err error) {
		stream.Form.Dialect, err = d.getDialect(ctx)
		return err
	})
	group.Go(d.collect(ctx, &names,
		spanner.NewStatement("SELECT change_stream_name FROM information_schema.change_streams")))
	if err := group.Wait(); err != nil {
		return stream, err
	}
	for _, row := range names {
		if strings.EqualFold(row[0], d.config.Stream) {
			stream.Name = row[0]
		} else {
			stream.Others = append(stream.Others, row[0])
		}
	}
	if stream.Name == "" {
		return stream, ErrNoStream
	}
	err := d.describeOptions(ctx, &stream)
	return stream, err
}

// collect returns a task that reads a query's rows as text.
func (d *Database) collect(ctx context.Context, rows *[][]string, query spanner.Statement) func() error {
	return func() (err error) {
		*rows, err = texts(d.db.Single().Query(ctx, query))
		return err
	}
}

func (d *Database) describeOptions(ctx context.Context, stream *Stream) (err error) {
	query := func(column, condition string) spanner.Statement {
		return statement(stream.Form.Dialect,
			"SELECT "+column+" FROM information_schema.change_stream_options WHERE change_stream_name = @p1 AND "+
				condition, stream.Name)
	}
	var modes, options [][]string
	var group errgroup.Group
	group.Go(d.collect(ctx, &modes, query("option_value", "option_name = 'partition_mode'")))
	group.Go(d.collect(ctx, &options, query("option_name, option_value", "option_value != '' ORDER BY option_name")))
	if err := group.Wait(); err != nil {
		return err
	}
	for _, row := range modes {
		stream.Form.Mutable = strings.EqualFold(row[0], "MUTABLE_KEY_RANGE")
	}
	for _, row := range options {
		switch name, value := row[0], row[1]; {
		case name == "retention_period":
			stream.Retention, err = parseRetention(value)
		case name == "value_capture_type":
			stream.Capture = Capture(strings.ToUpper(value))
		case name == "per_placement_tvf":
			stream.PerPlacement = strings.EqualFold(value, "true")
		case slices.Contains(omittingOptions, name) && strings.EqualFold(value, "true"):
			stream.Omits = append(stream.Omits, name)
		}
	}
	return err
}

// parseRetention reads a number with one of the units s, m, h and d.
func parseRetention(text string) (time.Duration, error) {
	if days, ok := strings.CutSuffix(text, "d"); ok {
		n, err := strconv.Atoi(days)
		if err != nil {
			return 0, fmt.Errorf("the stream's retention period: %w", err)
		}
		return time.Duration(n) * 24 * time.Hour, nil
	}
	return time.ParseDuration(text)
}

func (d *Database) getDialect(ctx context.Context) (schema.Dialect, error) {
	d.mu.Lock()
	dialect := d.dialect
	d.mu.Unlock()
	if dialect != "" {
		return dialect, nil
	}
	dialect, err := d.db.Dialect(ctx)
	if err != nil {
		return "", err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.dialect = dialect
	return dialect, nil
}

// statement binds the parameters @p1, @p2 and so on, in either dialect.
func statement(dialect schema.Dialect, sql string, args ...string) spanner.Statement {
	if dialect == schema.PostgreSQL {
		sql = strings.ReplaceAll(sql, "@p", "$")
	}
	stmt := spanner.NewStatement(sql)
	for i, arg := range args {
		stmt.Params["p"+strconv.Itoa(i+1)] = arg
	}
	return stmt
}

// texts returns rows of the information schema as text. Where GoogleSQL has a
// BOOL the PostgreSQL dialect has YES or NO, so true is given as YES.
func texts(rows *spanner.RowIterator) ([][]string, error) {
	var all [][]string
	err := rows.Do(func(row *spanner.Row) error {
		cells := make([]string, row.Size())
		for i := range cells {
			cells[i] = row.ColumnValue(i).GetStringValue()
			if row.ColumnValue(i).GetBoolValue() {
				cells[i] = yes
			}
		}
		all = append(all, cells)
		return nil
	})
	return all, err
}

const yes = "YES"
