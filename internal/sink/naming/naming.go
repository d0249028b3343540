// Package naming applies sink.naming to any sink. The sink sees the target's
// names everywhere, in changes and in its source, and needs no code for it.
package naming

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// Open opens a sink under config's naming and renames. Without a naming it
// returns the sink itself.
func Open(ctx context.Context, env sink.Env, config tideline.SinkConfig, open sink.OpenFunc) (tideline.Sink, error) {
	if config.Naming == "" {
		return open(ctx, env, config)
	}
	n := &names{naming: config.Naming, rename: config.Rename, source: env.Source, learning: make(chan struct{}, 1)}
	n.known.Store(&dictionary{})
	env.Source = respeltSource{n}
	config.Naming = ""
	config.Rename = nil
	inner, err := open(ctx, env, config)
	if err != nil {
		return nil, err
	}
	if target, ok := inner.(sink.Replica); ok {
		return respeltReplica{respelt{n, inner}, target}, nil
	}
	return respelt{n, inner}, nil
}

// respelt takes the source's names, and passes on the target's.
type respelt struct {
	names *names
	inner tideline.Sink
}

func (s respelt) Write(ctx context.Context, changes []tideline.Change) error {
	known, err := s.names.dictionaryFor(ctx, changes)
	if err != nil {
		return err
	}
	err = s.inner.Write(ctx, known.respell(changes))
	failures := sink.Failures(err)
	if !slices.ContainsFunc(failures, func(e *tideline.SinkError) bool { return e.Table != "" }) {
		return err
	}
	errs := make([]error, len(failures))
	for i, failure := range failures {
		translated := *failure
		j := slices.IndexFunc(changes, func(c tideline.Change) bool {
			return known[c.Table].target == failure.Table
		})
		if j >= 0 {
			translated.Table = changes[j].Table
		}
		errs[i] = &translated
	}
	return errors.Join(errs...)
}

// Check reports every collision at once.
func (s respelt) Check(ctx context.Context) error {
	tables, err := s.names.source.Tables(ctx)
	if err != nil {
		return sink.Transient(err, "cannot read the source's schema")
	}
	var hints []string
	for _, e := range s.names.learn(nil, tables, nil) {
		if e.collision != nil {
			hints = append(hints, e.collision.Error())
		}
	}
	slices.Sort(hints)
	if len(hints) > 0 {
		return sink.NeedsOperator(nil, "%s", strings.Join(slices.Compact(hints), ". Also, "))
	}
	if checker, ok := s.inner.(sink.Checker); ok {
		return checker.Check(ctx)
	}
	return nil
}

func (s respelt) Prepare(ctx context.Context) error {
	if preparer, ok := s.inner.(sink.Preparer); ok {
		return preparer.Prepare(ctx)
	}
	return nil
}

func (s respelt) WriteWatermark(ctx context.Context, through time.Time) error {
	if inner, ok := s.inner.(tideline.WatermarkSink); ok {
		return inner.WriteWatermark(ctx, through)
	}
	return errors.ErrUnsupported
}

func (s respelt) Flush(ctx context.Context) error {
	if inner, ok := s.inner.(tideline.BufferedSink); ok {
		return inner.Flush(ctx)
	}
	return nil
}

func (s respelt) Close() error {
	if closer, ok := s.inner.(io.Closer); ok {
		return closer.Close()
	}
	return nil
}

type respeltReplica struct {
	respelt
	target sink.Replica
}

func (s respeltReplica) Equal(t tideline.Type, source, stored json.RawMessage) bool {
	return s.target.Equal(t, source, stored)
}

// sourceNameOf returns the way from the target's column names to a table's own.
func (s respeltReplica) sourceNameOf(table schema.Table) func(string) string {
	sources := s.names.learn(nil, []schema.Table{table}, nil)[table.Name].sources
	return func(name string) string { return translateOrKeep(sources, name) }
}

func (s respeltReplica) Lookup(ctx context.Context, table schema.Table, keys []tideline.Key) ([]sink.Row, error) {
	rows, err := s.target.Lookup(ctx, s.names.definition(table), respellKeys(keys, s.names.column))
	sourceNameOf := s.sourceNameOf(table)
	for i := range rows {
		rows[i].Values = respellValues(rows[i].Values, sourceNameOf)
	}
	return rows, err
}

func (s respeltReplica) Keys(ctx context.Context, table schema.Table) iter.Seq2[tideline.Key, error] {
	return func(yield func(tideline.Key, error) bool) {
		sourceNameOf := s.sourceNameOf(table)
		for key, err := range s.target.Keys(ctx, s.names.definition(table)) {
			if !yield(respellKey(key, sourceNameOf), err) {
				return
			}
		}
	}
}

func (s respeltReplica) EraseDeleted(ctx context.Context, table schema.Table, columns []string) error {
	return s.target.EraseDeleted(ctx, s.names.definition(table), s.names.each(columns, s.names.column))
}

// respeltSource is the source under the target's names.
type respeltSource struct{ names *names }

// Tables leaves out those with a collision, so that none is created half right.
func (s respeltSource) Tables(ctx context.Context) ([]schema.Table, error) {
	tables, err := s.names.source.Tables(ctx)
	known := s.names.learn(nil, tables, nil)
	var out []schema.Table
	for _, table := range tables {
		if known[table.Name].collision == nil {
			out = append(out, s.names.definition(table))
		}
	}
	return out, err
}

func (s respeltSource) Origin(ctx context.Context) (schema.Origin, error) {
	origin, err := s.names.source.Origin(ctx)
	respell := func(byTable map[string][]string) map[string][]string {
		out := make(map[string][]string, len(byTable))
		for table, columns := range byTable {
			out[s.names.table(table)] = s.names.each(columns, s.names.column)
		}
		return out
	}
	origin.Watched, origin.NotNull = respell(origin.Watched), respell(origin.NotNull)
	return origin, err
}

func (s respeltSource) Links(ctx context.Context) ([]schema.Link, error) {
	links, err := s.names.source.Links(ctx)
	links = slices.Clone(links)
	for i := range links {
		link := &links[i]
		link.Child, link.Parent = s.names.table(link.Child), s.names.table(link.Parent)
		link.Columns = s.names.each(link.Columns, s.names.column)
		link.ParentColumns = s.names.each(link.ParentColumns, s.names.column)
	}
	return links, err
}

// Renames leaves out the tables that sink.rename gives a place.
func (s respeltSource) Renames(ctx context.Context) (renames []schema.Rename) {
	for _, r := range s.names.source.Renames(ctx) {
		if s.names.rename.Places(r) {
			continue
		}
		// The sink may read the new table before a write has brought it.
		if _, err := s.names.dictionaryFor(ctx, []tideline.Change{{Table: r.To}}); err == nil {
			renames = append(renames, schema.Rename{From: s.names.table(r.From), To: s.names.table(r.To), At: r.At})
		}
	}
	return renames
}

func (s respeltSource) ReadRows(ctx context.Context, table string, keys []tideline.Key) ([]tideline.Change, error) {
	return s.read(ctx, table, keys, s.names.source.ReadRows)
}

func (s respeltSource) ReadRowsAt(
	ctx context.Context, table string, keys []tideline.Key, at time.Time,
) ([]tideline.Change, error) {
	return s.read(ctx, table,
		keys, func(ctx context.Context, table string, keys []tideline.Key) ([]tideline.Change, error) {
			return s.names.source.ReadRowsAt(ctx, table, keys, at)
		})
}

type readFunc func(ctx context.Context, table string, keys []tideline.Key) ([]tideline.Change, error)

// read is asked only about tables that a write has just brought.
func (s respeltSource) read(
	ctx context.Context, target string, keys []tideline.Key, read readFunc,
) ([]tideline.Change, error) {
	name, e := s.names.known.Load().sourceOf(target)
	if e == nil {
		return nil, sink.Transient(nil, "no source table is known as %q", target)
	}
	rows, err := read(ctx, name, respellKeys(keys, func(name string) string {
		return translateOrKeep(e.sources, name)
	}))
	if err != nil {
		return nil, err
	}
	known, err := s.names.dictionaryFor(ctx, rows)
	if err != nil {
		return nil, err
	}
	return known.respell(rows), nil
}
