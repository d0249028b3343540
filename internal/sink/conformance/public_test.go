package conformance

import (
	"context"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/sinktest"
)

// runPublicSuite runs the cases that users' own sinks are given.
func runPublicSuite(t *testing.T, b backend) {
	sinktest.Run(t, func(t *testing.T) sinktest.Target {
		f := newFixture(t, b)
		f.source.tables = append(f.source.tables, typesTable())
		counted := &countedSink{Sink: f.sink(), ids: make(map[string]bool)}
		target := sinktest.Target{Sink: counted}
		target.Read = func(string) []tideline.Change { return f.received(len(counted.ids)) }
		if f.on(onTables...) {
			target.Read, target.KeepsRows, target.Equal = f.rows, true, f.replica().Equal
		}
		if f.on("bigquery") { // whose other types are narrower, and have a case of their own
			target.Refuses = func(t tideline.Type) bool { return t != tideline.TypeString && t != tideline.TypeInt64 }
		}
		return target
	})
}

// A countedSink knows how many changes to wait for.
type countedSink struct {
	tideline.Sink
	mu  sync.Mutex
	ids map[string]bool
}

func (s *countedSink) Write(ctx context.Context, changes []tideline.Change) error {
	s.mu.Lock()
	for _, c := range changes {
		s.ids[c.ID] = true
	}
	s.mu.Unlock()
	return s.Sink.Write(ctx, changes)
}

// rows returns a replica's.
func (f *fixture) rows(name string) (rows []tideline.Change) {
	table := f.source.tables[slices.IndexFunc(f.source.tables, func(t schema.Table) bool { return t.Name == name })]
	var keys []tideline.Key
	for key, err := range f.replica().Keys(f.ctx, table) {
		require.NoError(f, err)
		keys = append(keys, key)
	}
	for _, key := range keys {
		rows = append(rows, tideline.Change{Key: key, New: f.lookup(table, key).Values})
	}
	return rows
}
