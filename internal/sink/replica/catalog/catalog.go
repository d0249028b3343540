// Package catalog keeps a SQL target's tables in step with the changes that
// arrive, under many concurrent writes and several workers.
package catalog

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
)

const (
	// maxAge is how long a constraint added to a table in use can go unseen.
	maxAge = 30 * time.Second
	// changeTimeout bounds a schema change, which takes minutes on a busy Spanner.
	changeTimeout = 15 * time.Minute
	// describeTimeout keeps a dead connection from stalling every write for that long.
	describeTimeout = time.Minute

	// A schema change that lost a race is planned again after a random pause.
	raceAttempts = 50
	racePause    = 200 * time.Millisecond
)

// ErrRace marks a schema change that failed because of another client.
var ErrRace = errors.New("concurrent schema change")

// A Database is a SQL target. Its errors have a class.
type Database interface {
	// Describe returns nil if there is no such table.
	Describe(ctx context.Context, name string) (*Table, error)
	CreateVersions(ctx context.Context) error
	Create(ctx context.Context, table schema.Table) error
	AddColumns(ctx context.Context, table *Table, columns []tideline.Column) error
	// AddColumnSQL and RetypeSQL return statements, for an operator or for Alter. The second
	// converts between text and bytes, and is "" if the column's type is neither.
	AddColumnSQL(table *Table, column tideline.Column) string
	RetypeSQL(table *Table, column *Column, to tideline.Type) string
	// RenameSQL keeps the table in its schema.
	RenameSQL(table *Table, name string) string
	Alter(ctx context.Context, statement string) error
	// Accepts reports whether the column can store values of the type.
	Accepts(column *Column, t tideline.Type) bool
}

// A Batcher is a [Database] that makes many tables in the time of one.
type Batcher interface {
	// CheckCreate says why the table cannot be made, as far as its definition shows.
	CheckCreate(ctx context.Context, table schema.Table) error
	CreateAll(ctx context.Context, tables []schema.Table) error
}

// A Catalog caches a target's tables, and creates what is missing.
type Catalog struct {
	database Database
	source   sink.Source
	config   tideline.SinkConfig
	// remember is [sink.Hooks.Remember].
	remember func(ctx context.Context, name, value string) (string, error)
	// transactional is true if the target passes only through states that the source had.
	transactional bool
	// relations is the latest answer of [Catalog.sourceRelations].
	relations atomic.Pointer[relations]
	// reading guards recent.
	reading *semaphore.Weighted
	recent  sourceRead

	// life outlasts any one write, so that a timeout does not undo a schema change.
	life    context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
	// creating is held while a batch of tables is made.
	creating sync.Mutex

	mu      sync.Mutex
	tables  map[string]*Table
	changes map[string]chan struct{} // closed when the table's change in progress ends
	// formerNames are those that the target is known to lack.
	formerNames map[string]schema.Rename
}

// New returns an empty catalog. It does no I/O.
func New(database Database, env sink.Env, config tideline.SinkConfig) *Catalog {
	c := &Catalog{
		database: database, source: env.Source, config: config,
		remember: env.Remember, transactional: env.Transactional,
		tables: make(map[string]*Table), changes: make(map[string]chan struct{}), reading: semaphore.NewWeighted(1),
		formerNames: make(map[string]schema.Rename),
	}
	c.life, c.stop = context.WithCancel(context.Background())
	return c
}

// Close stops waiting for schema changes.
func (c *Catalog) Close() {
	c.mu.Lock()
	c.stop()
	c.mu.Unlock()
	c.running.Wait()
}

// Forget drops what is cached, after an error that a changed schema can cause.
func (c *Catalog) Forget() {
	c.mu.Lock()
	defer c.mu.Unlock()
	clear(c.tables)
	clear(c.formerNames)
}

// Ready returns the rows' tables by target name, once they and the version
// table exist and have the columns that the rows use. Its error is a
// [replica.Outdated] for rows from before a column's type changed, and a
// [replica.Renamed] for those from before their table's name did.
func (c *Catalog) Ready(ctx context.Context, rows []*replica.Row) (map[string]*Table, error) {
	if err := c.checkFormerNames(rows); err != nil {
		return nil, err
	}
	needed, err := needs(rows)
	if err != nil {
		return nil, err
	}
	if _, err := c.ready(ctx, schema.VersionsTable, nil); err != nil {
		return nil, err
	}
	tables := make(map[string]*Table, len(needed))
	outdated := make(map[string]map[tideline.Column]tideline.Type)
	for name, need := range needed {
		if err := checkName(name); err != nil {
			return nil, sink.InTable(need.Name, err)
		}
		if c.config.SoftDelete {
			need.Columns = withColumn(need.Columns, replica.DeletedAt)
		}
		tables[name], err = c.ready(ctx, name, need)
		if err != nil {
			return nil, err
		}
		if len(tables[name].mistypedColumns(need.Columns)) > 0 {
			outdated[need.Name] = tables[name].outdated
		}
	}
	if len(outdated) > 0 {
		return nil, &replica.Outdated{Types: outdated}
	}
	return tables, nil
}

// Prepare implements [sink.Preparer].
func (c *Catalog) Prepare(ctx context.Context) error {
	if _, err := c.ready(ctx, schema.VersionsTable, nil); err != nil {
		return err
	}
	tables, err := c.presentTables(ctx)
	if err != nil {
		return err
	}
	for _, table := range tables {
		name := c.target(table)
		if checkName(name) != nil || replica.Rename(c.config.Rename).Check(table.Name) != nil {
			continue
		}
		_, err := c.ready(ctx, name, &table)
		if err != nil && !sink.IsBadChange(err) && sink.Classify(err).Table == "" {
			return err
		}
	}
	return nil
}

// Whole transactions in commit order satisfy the constraints that the source has.
func (c *Catalog) allowsConstraints() bool { return c.config.AllowConstraints || c.transactional }

func (c *Catalog) target(table schema.Table) string {
	return replica.Rename(c.config.Rename).Target(table.Name)
}

func checkName(name string) error {
	isOwn := strings.EqualFold(name, schema.VersionsTable) || strings.EqualFold(name, schema.ProgressTable)
	if isOwn || slices.Contains(strings.Split(name, "."), "") {
		return sink.NeedsOperator(nil, "%q cannot be the name of a target table; change sink.rename", name)
	}
	return nil
}

// ready waits for one table. Need is nil for the version table.
func (c *Catalog) ready(ctx context.Context, name string, need *schema.Table) (*Table, error) {
	for {
		c.mu.Lock()
		cached := c.tables[name]
		c.mu.Unlock()
		if cached != nil && time.Since(cached.described) < maxAge &&
			(need == nil ||
				len(cached.missing(need.Columns)) == 0 && cached.accepts(*need, c.allowsConstraints()) == nil) {
			return cached, nil
		}
		done, own := c.start(name, need)
		select {
		case <-ctx.Done():
			return nil, sink.Transient(ctx.Err(), "the target has not finished reading "+
				"or changing the schema of table %q; delivery resumes when it has", name)
		case <-done:
		}
		// Another write's outcome says nothing about this one's columns.
		if own != nil {
			return own.table, own.err
		}
	}
}

type outcome struct {
	table *Table
	err   error
}

// start begins to reconcile the table, unless that is under way. It returns an
// outcome, valid once done is closed, only to the caller that began.
func (c *Catalog) start(name string, need *schema.Table) (<-chan struct{}, *outcome) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if done, ok := c.changes[name]; ok {
		return done, nil
	}
	done, own := make(chan struct{}), new(outcome)
	if err := c.life.Err(); err != nil {
		close(done)
		return done, &outcome{err: sink.Transient(err, "the sink is closed")}
	}
	c.changes[name] = done
	c.running.Go(func() {
		ctx, cancel := context.WithTimeout(c.life, changeTimeout)
		defer cancel()
		own.table, own.err = c.reconcile(ctx, name, need)
		c.mu.Lock()
		defer c.mu.Unlock()
		if own.err == nil {
			c.tables[name] = own.table
		}
		delete(c.changes, name)
		close(done)
	})
	return done, own
}

// Has reports whether the target has a table, and a source's column if one is named.
func (c *Catalog) Has(ctx context.Context, name, column string) (bool, error) {
	table, err := c.Describe(ctx, name)
	return table != nil && (column == "" || table.Column(column) != nil), err
}

// Describe reads a table as it is now. It returns nil if there is none.
func (c *Catalog) Describe(ctx context.Context, name string) (*Table, error) {
	ctx, cancel := context.WithTimeout(ctx, describeTimeout)
	defer cancel()
	table, err := c.database.Describe(ctx, name)
	if table == nil || err != nil {
		return nil, err
	}
	table.Name = name
	table.database = c.database
	table.described = time.Now()
	table.byName = make(map[string]*Column, len(table.Columns))
	for i, column := range table.Columns {
		table.byName[column.Name] = &table.Columns[i]
	}
	return table, nil
}
