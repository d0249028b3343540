package conformance

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	temporalsink "github.com/tideline-cdc/tideline/internal/sink/temporal"
	_ "github.com/tideline-cdc/tideline/sinks"
)

// A backend gives a fixture an empty destination of its own.
type backend struct {
	name    string
	prepare func(*fixture)
}

// A promise is one case, with the backends that it applies to.
type promise struct {
	name     string
	backends []string
	run      func(*fixture)
}

var (
	onSpanner = []string{"spanner", "spanner-pg"}
	onSQL     = append([]string{"postgres"}, onSpanner...)
	onTables  = append([]string{"bigtable", "firestore"}, onSQL...)
	onEvents  = []string{"jsonl", "webhook", "pubsub", "temporal", "kafka", "bigquery", "parquet"}
	onAll     = slices.Concat(onTables, onEvents)
)

func TestSinks(t *testing.T) {
	// Lanes run at once. The backends of a lane share a link, which cases cut.
	lanes := [][]backend{
		{{"spanner", prepareSpanner(schema.GoogleSQL)}, {"spanner-pg", prepareSpanner(schema.PostgreSQL)}},
		{{"postgres", preparePostgres}}, {{"bigtable", prepareBigtable}}, {{"firestore", prepareFirestore}},
		{{"pubsub", preparePubSub}}, {{"jsonl", prepareJSONL}, {"webhook", prepareWebhook}},
	}
	var running sync.WaitGroup
	for _, lane := range lanes {
		running.Go(func() {
			for _, b := range lane {
				t.Run(b.name, func(t *testing.T) {
					testbed.LongIf(t, b.name == "spanner-pg")
					runPromises(t, b)
				})
			}
		})
	}
	running.Wait()
}

var promises = slices.Concat(deliveryPromises, versionPromises,
	valuePromises, schemaPromises, nativePromises, pubsubPromises,
	blamePromises, driftPromises, shapePromises, spannerTransactionPromises,
	ownColumnPromises, cascadePromises, erasePromises, watermarkPromises)

// runPromises runs the shared promises and the extra ones, where they apply to the backend.
func runPromises(t *testing.T, b backend, extra ...promise) {
	runPublicSuite(t, b)
	for _, p := range slices.Concat(promises, extra) {
		if slices.Contains(p.backends, b.name) {
			t.Run(p.name, func(t *testing.T) { p.run(newFixture(t, b)) })
		}
	}
}

// A fixture is one case's destination.
type fixture struct {
	*testing.T
	ctx     context.Context
	backend string
	// id is unique, and valid as the name of a database, table or topic.
	id       string
	env      sink.Env
	temporal temporalsink.Connection
	source   *source
	config   tideline.SinkConfig
	opened   tideline.Sink
	// all has every sink that the case has opened.
	all []tideline.Sink

	// cut begins an outage.
	cut func() (restore func())
	// received returns what an event sink has delivered, once there are n changes.
	received func(n int) []tideline.Change
	// kept, if not nil, returns what an event sink keeps of a change.
	kept func(tideline.Change) tideline.Change
	// exec changes a SQL target's schema.
	exec func(statements ...string)
	// plant sets the Name of a row of users, which need not exist, and uproot
	// removes one. Both use the vendor's client, not the sink.
	plant  func(id int, name string)
	uproot func(id int)
}

var fixtures atomic.Int64

func newFixture(t *testing.T, b backend) *fixture {
	ctx, cancel := context.WithTimeout(context.Background(), 2*patience)
	t.Cleanup(cancel)
	f := &fixture{
		T:       t,
		ctx:     ctx,
		backend: b.name,
		id:      fmt.Sprint("case", fixtures.Add(1)),
		source:  &source{tables: []schema.Table{users}},
	}
	f.env = sink.Env{Pipeline: "orders", Source: f.source}
	b.prepare(f)
	return f
}

func (f *fixture) on(backends ...string) bool { return slices.Contains(backends, f.backend) }

// open returns a new sink, as another worker would have.
func (f *fixture) open() tideline.Sink {
	f.Helper()
	ctx, cancel := context.WithCancel(f.ctx)
	defer cancel()
	s, err := builtin.Open(ctx, f.env, f.temporal, f.config)
	require.NoError(f, err)
	f.Cleanup(func() { require.NoError(f, s.(io.Closer).Close()) })
	f.all = append(f.all, s)
	return s
}

func (f *fixture) sink() tideline.Sink {
	if f.opened == nil {
		f.opened = f.open()
	}
	return f.opened
}

func (f *fixture) replica() sink.Replica { return f.sink().(sink.Replica) }

func (f *fixture) check() error { return f.open().(sink.Checker).Check(f.ctx) }

func (f *fixture) try(changes ...tideline.Change) error { return f.sink().Write(f.ctx, changes) }

func (f *fixture) write(changes ...tideline.Change) {
	f.Helper()
	require.NoError(f, f.try(changes...))
}

// persist writes as a worker does, again after each transient error.
func (f *fixture) persist(s tideline.Sink, changes ...tideline.Change) error {
	for {
		err := s.Write(f.ctx, changes)
		if err == nil || f.ctx.Err() != nil || sink.Classify(err).Class != tideline.Transient {
			return err
		}
		time.Sleep(20 * time.Millisecond)
	}
}

// planted marks the keys and values that must not appear in a hint.
const planted = "s3cr3t"

// fails requires an error of the class, whose hint has the words and no row data.
func (f *fixture) fails(err error, class tideline.ErrorClass, words ...string) {
	f.Helper()
	var classed *tideline.SinkError
	require.ErrorAs(f, err, &classed)
	require.Equal(f, class, classed.Class, "%.500s", err)
	require.NotEmpty(f, classed.Hint)
	require.NotContains(f, classed.Hint, planted)
	for _, word := range words {
		require.Contains(f, strings.ToLower(classed.Hint), strings.ToLower(word), "%.500s", err)
	}
}

func (f *fixture) lookup(table schema.Table, key tideline.Key) sink.Row {
	f.Helper()
	rows, err := f.replica().Lookup(f.ctx, table, []tideline.Key{key})
	require.NoError(f, err)
	require.Len(f, rows, 1)
	return rows[0]
}

// holds requires a row of users to have the values, or with none to be absent.
func (f *fixture) holds(id int, values string) {
	f.Helper()
	row := f.lookup(users, userKey(id))
	require.Equal(f, values != "", row.Found, "row %d is %s", id, row.Values)
	require.Equal(f, values, string(row.Values))
}

func (f *fixture) keys(table schema.Table) []string {
	f.Helper()
	var keys []string
	for key, err := range f.replica().Keys(f.ctx, table) {
		require.NoError(f, err)
		keys = append(keys, key.String())
	}
	return keys
}

// delivered requires the destination to hold just these inserts, of one table.
func (f *fixture) delivered(table schema.Table, inserts ...tideline.Change) {
	f.Helper()
	if f.on(onEvents...) {
		inserts = slices.Clone(inserts)
		for i := 0; i < len(inserts) && f.kept != nil; i++ {
			inserts[i] = f.kept(inserts[i])
		}
		require.ElementsMatch(f, asJSON(inserts), asJSON(f.received(len(inserts))))
		return
	}
	var keys []tideline.Key
	var spelled []string
	for _, change := range inserts {
		keys, spelled = append(keys, change.Key), append(spelled, change.Key.String())
	}
	require.Equal(f, slices.Sorted(slices.Values(spelled)), slices.Sorted(slices.Values(f.keys(table))))
	rows, err := f.replica().Lookup(f.ctx, table, keys)
	require.NoError(f, err)
	for i, change := range inserts {
		require.True(f, rows[i].Found, spelled[i])
		require.Equal(f, change.CommitTime, rows[i].Version.UTC())
		for _, column := range table.Columns {
			if want, ok := change.New.Get(column.Name); ok {
				got, _ := rows[i].Values.Get(column.Name)
				require.True(f, f.replica().Equal(column.Type, want, got), "column %s: want %.200s, got %.200s",
					column.Name, want, got)
			}
		}
	}
}

func asJSON(changes []tideline.Change) []string {
	lines := make([]string, len(changes))
	for i := range changes {
		lines[i] = string(changes[i].AppendJSON(nil))
	}
	return lines
}
