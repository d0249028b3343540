//go:build replicas

package simulation

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
)

type storedRow map[string]json.RawMessage

// contents are all that a backup has. A row is replaced, and never modified.
type contents struct {
	rows     map[rowKey]storedRow
	versions map[rowKey]replica.Version
	mark     int64
}

func (c contents) clone() contents {
	return contents{maps.Clone(c.rows), maps.Clone(c.versions), c.mark}
}

func (c contents) valuesOf(key rowKey) tideline.Values {
	if c.rows[key] == nil {
		return nil
	}
	values, _ := json.Marshal(c.rows[key]) // they came as JSON
	return values
}

// A modelReplica is a target like PostgreSQL, under the real rules of versions and repairs.
type modelReplica struct {
	mu sync.Mutex
	contents
	// files counts each table's truncations.
	files map[string]int
}

func newModelReplica() *modelReplica {
	return &modelReplica{
		contents: contents{rows: make(map[rowKey]storedRow), versions: make(map[rowKey]replica.Version)},
		files:    make(map[string]int),
	}
}

// locked does what someone with a connection of their own might.
func (r *modelReplica) locked(do func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	do()
}

func (r *modelReplica) backUp() (backup contents) {
	r.locked(func() { backup = r.clone() })
	return backup
}

// commit is a [replica.Attempt].
func (r *modelReplica) commit(rows []*replica.Row, atomic bool) (left []*replica.Row) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, row := range rows {
		key := rowKeyOf(row.First())
		if row.Fold(r.versions[key]).Lacks(r.rows[key] != nil) {
			row.Missing = true
			left = append(left, row)
		}
	}
	if atomic && len(left) > 0 {
		return rows
	}
	for _, row := range rows {
		if key := rowKeyOf(row.First()); !row.Missing {
			r.apply(key, row.Fold(r.versions[key]))
		}
	}
	return left
}

func (r *modelReplica) apply(key rowKey, w replica.Write) {
	r.versions[key] = w.Version
	if w.Action == replica.Delete {
		delete(r.rows, key)
	}
	if w.Action != replica.Replace && w.Action != replica.Patch {
		return
	}
	row := make(storedRow)
	if !w.Resets {
		maps.Copy(row, r.rows[key])
	}
	for _, name := range w.Clears {
		delete(row, name)
	}
	for _, cell := range w.Cells {
		row[cell.Name] = bytes.Clone(cell.Value)
	}
	r.rows[key] = row
}

// A distantReplica is the replica as one worker reaches it.
type distantReplica struct {
	distantSink
	target *modelReplica
	env    sink.Env
}

func (s distantReplica) Write(ctx context.Context, changes []tideline.Change) error {
	atomic := s.env.Atomic(changes)
	attempt := func(ctx context.Context, rows []*replica.Row) (left []*replica.Row, err error) {
		if err := s.link.pass(ctx, toSink); err != nil {
			return nil, err
		}
		err = s.answer(ctx, changes)
		switch {
		case err == nil, errors.Is(err, errTaken):
			left = s.target.commit(rows, atomic)
		case errors.Is(err, errTakenLate):
			late, _ := replica.Rules{}.Group(slices.Clone(changes)) // they have just been grouped
			s.world.background.Go(func() {
				time.Sleep(s.world.dice.upTo(time.Minute))
				s.target.commit(late, atomic)
			})
		}
		return left, cmp.Or(s.link.pass(ctx, toSink), err)
	}
	return replica.NewRules(s.env, tideline.SinkConfig{}).Apply(ctx, changes, attempt)
}

// call does something in the target, between a request and its reply.
func (s distantReplica) call(ctx context.Context, do func()) error {
	if err := s.link.pass(ctx, toSink); err != nil {
		return err
	}
	s.target.locked(do)
	return s.link.pass(ctx, toSink)
}

func (s distantReplica) Lookup(ctx context.Context, table schema.Table, keys []tideline.Key) ([]sink.Row, error) {
	rows := make([]sink.Row, len(keys))
	err := s.call(ctx, func() {
		for i, key := range keys {
			row := rowKey{table.Name, idOf(key)}
			values := s.target.valuesOf(row)
			rows[i] = sink.Row{Found: values != nil, Version: s.target.versions[row].Time, Values: values}
		}
	})
	return rows, err
}

func (s distantReplica) Keys(ctx context.Context, table schema.Table) iter.Seq2[tideline.Key, error] {
	return func(yield func(tideline.Key, error) bool) {
		var rows []rowKey
		if err := s.call(ctx, func() { rows = slices.Collect(maps.Keys(s.target.rows)) }); err != nil {
			yield(nil, err)
			return
		}
		slices.SortFunc(rows, func(a, b rowKey) int { return a.id - b.id })
		for _, row := range rows {
			if row.table == table.Name && !yield(mod{row: row}.change().Key, nil) {
				return
			}
		}
	}
}

func (distantReplica) Equal(_ tideline.Type, source, stored json.RawMessage) bool {
	return bytes.Equal(source, stored)
}

func (distantReplica) EraseDeleted(context.Context, schema.Table, []string) error {
	return errors.ErrUnsupported
}

func (s distantReplica) Beat(ctx context.Context, _ int64, _ time.Time) (found int64, err error) {
	err = s.call(ctx, func() {
		found = s.target.mark
		s.target.mark++
	})
	return found, err
}

func (s distantReplica) Storage(ctx context.Context, table string) (storage string, err error) {
	err = s.call(ctx, func() { storage = fmt.Sprint(s.target.files[table]) })
	return storage, err
}

func (distantReplica) Has(context.Context, string, string) (bool, error) {
	return false, errors.ErrUnsupported
}
