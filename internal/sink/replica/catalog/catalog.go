// Package catalog keeps a SQL target's tables in step with the changes that
// arrive, under many concurrent writes and several workers.
package catalog

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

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
	// Holds reports whether the column can store values of the type.
	Holds(column *Column, t tideline.Type) bool
}

// A Catalog caches a target's tables, and creates what is missing.
type Catalog struct {
	database Database
	source   sink.Source
	config   tideline.SinkConfig

	// life outlasts any one write, so that a timeout does not undo a schema change.
	life    context.Context
	stop    context.CancelFunc
	running sync.WaitGroup

	mu      sync.Mutex
	tables  map[string]*Table
	changes map[string]chan struct{} // closed when the table's change in progress ends
}

// New returns an empty catalog. It does no I/O.
func New(database Database, source sink.Source, config tideline.SinkConfig) *Catalog {
	c := &Catalog{
		database: database, source: source, config: config,
		tables: make(map[string]*Table), changes: make(map[string]chan struct{}),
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
}

// Ready returns the rows' tables by target name, once they and the version
// table exist and have the columns that the rows use.
func (c *Catalog) Ready(ctx context.Context, rows []*replica.Row) (map[string]*Table, error) {
	needed, err := needs(rows)
	if err != nil {
		return nil, err
	}
	if _, err := c.ready(ctx, schema.VersionsTable, nil); err != nil {
		return nil, err
	}
	tables := make(map[string]*Table, len(needed))
	for name, need := range needed {
		if err := checkName(name); err != nil {
			return nil, err
		}
		if tables[name], err = c.ready(ctx, name, need); err != nil {
			return nil, err
		}
	}
	return tables, nil
}

func checkName(name string) error {
	if strings.EqualFold(name, schema.VersionsTable) || slices.Contains(strings.Split(name, "."), "") {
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
			(need == nil || len(cached.missing(need.Columns)) == 0 && cached.accepts(*need, c.config.AllowConstraints) == nil) {
			return cached, nil
		}
		done, own := c.start(name, need)
		select {
		case <-ctx.Done():
			return nil, sink.Transient(ctx.Err(), "the target has not finished reading or changing the schema of table %q; delivery resumes when it has", name)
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

func (c *Catalog) reconcile(ctx context.Context, name string, need *schema.Table) (*Table, error) {
	var last error
	for range raceAttempts {
		table, err := c.step(ctx, name, need)
		if table != nil || err != nil && !errors.Is(err, ErrRace) {
			return table, err
		}
		if last = err; err != nil {
			select {
			case <-time.After(rand.N(racePause)):
			case <-ctx.Done():
			}
		}
	}
	return nil, sink.Transient(last, "the target keeps refusing to change the schema of table %q; delivery resumes when it accepts", name)
}

// step returns the table if it is ready, and otherwise makes one change to it.
func (c *Catalog) step(ctx context.Context, name string, need *schema.Table) (*Table, error) {
	table, err := c.Describe(ctx, name)
	if err != nil {
		return nil, err
	}
	if err := c.judge(name, table, need); err != nil {
		return nil, err
	}
	switch {
	case table == nil && need == nil:
		return nil, c.database.CreateVersions(ctx)
	case table == nil:
		definition, err := c.define(ctx, name, *need)
		if err != nil {
			return nil, err
		}
		return nil, c.database.Create(ctx, definition)
	case need != nil && len(table.missing(need.Columns)) > 0:
		return nil, c.database.AddColumns(ctx, table, table.missing(need.Columns))
	default:
		return table, nil
	}
}

// judge returns what only an operator can fix about a table, which may be nil.
func (c *Catalog) judge(name string, table *Table, need *schema.Table) error {
	if table == nil && c.config.FixedSchema {
		return sink.NeedsOperator(nil, "table %q is missing in the target and sink.fixedSchema is set; create it, and delivery resumes by itself", name)
	}
	if table == nil || need == nil {
		return nil
	}
	if err := table.accepts(*need, c.config.AllowConstraints); err != nil {
		return err
	}
	if missing := table.missing(need.Columns); len(missing) > 0 && c.config.FixedSchema {
		_, err := table.Place(missing[0])
		return err
	}
	return nil
}

// define prefers the source's table, for its key order and full column list.
func (c *Catalog) define(ctx context.Context, name string, need schema.Table) (schema.Table, error) {
	tables, err := c.sourceTables(ctx)
	if err != nil {
		return schema.Table{}, err
	}
	definition := schema.Table{Name: name, PrimaryKey: need.PrimaryKey}
	for _, table := range tables {
		if table.Name == need.Name && slices.Equal(table.KeyColumns(), need.KeyColumns()) {
			definition.PrimaryKey, definition.Columns = table.PrimaryKey, slices.Clone(table.Columns)
		}
	}
	for _, column := range need.Columns {
		definition.Columns = withColumn(definition.Columns, column)
	}
	definition.Columns = slices.DeleteFunc(definition.Columns, func(c tideline.Column) bool { return !replica.Known(c.Type) })
	return definition, nil
}

func (c *Catalog) sourceTables(ctx context.Context) ([]schema.Table, error) {
	tables, err := c.source.Tables(ctx)
	if _, classed := errors.AsType[*tideline.SinkError](err); err != nil && !classed {
		return nil, sink.Transient(err, "cannot read the source's schema")
	}
	return tables, err
}

// Describe reads a table as it is now. It returns nil if there is none.
func (c *Catalog) Describe(ctx context.Context, name string) (*Table, error) {
	ctx, cancel := context.WithTimeout(ctx, describeTimeout)
	defer cancel()
	table, err := c.database.Describe(ctx, name)
	if table == nil || err != nil {
		return nil, err
	}
	table.Name, table.database, table.described = name, c.database, time.Now()
	table.byName = make(map[string]*Column, len(table.Columns))
	for i, column := range table.Columns {
		table.byName[column.Name] = &table.Columns[i]
	}
	return table, nil
}

// A Probe tests the rights to one table, which is nil if it is yet to be
// created. Alter is true if it will need more columns.
type Probe func(ctx context.Context, name string, table *Table, alter bool) error

// Check tests every table that the pipeline delivers, and changes nothing. It
// reports all the tables that need an operator at once.
func (c *Catalog) Check(ctx context.Context, probe Probe) error {
	var hints []string
	var causes []error
	check := func(name string, need *schema.Table) error {
		err := c.check(ctx, name, need, probe)
		if err == nil || sink.Classify(err).Class == tideline.Transient {
			return err
		}
		if classed := sink.Classify(err); !slices.Contains(hints, classed.Hint) {
			hints, causes = append(hints, classed.Hint), append(causes, classed.Err)
		}
		return nil
	}
	if err := check(schema.VersionsTable, nil); err != nil {
		return err
	}
	tables, err := c.sourceTables(ctx)
	for i := 0; err == nil && i < len(tables); i++ {
		err = check(replica.Rename(c.config.Rename).Target(tables[i].Name), &tables[i])
	}
	if len(hints) > 0 {
		return sink.NeedsOperator(errors.Join(causes...), "%s", strings.Join(hints, ". Also, "))
	}
	return err
}

func (c *Catalog) check(ctx context.Context, name string, need *schema.Table, probe Probe) error {
	if err := checkName(name); need != nil && err != nil {
		return err
	}
	table, err := c.Describe(ctx, name)
	if err != nil {
		return err
	}
	if err := c.judge(name, table, need); err != nil {
		return err
	}
	return probe(ctx, name, table, table != nil && need != nil && len(table.missing(need.Columns)) > 0)
}
