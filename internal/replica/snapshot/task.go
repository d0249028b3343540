// Package snapshot copies tables' existing rows. Its work is tasks, which wait as
// rows of the partition table: one for each table, which cuts it into chunks,
// and one for each chunk. Shards do them, a few at a time on each worker.
package snapshot

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// A task is what a snapshot's row in the partition table has to do. Without a
// chunk or keys, that is to cut its table into chunks and announce them.
type task struct {
	// Generation counts how often the table's chunks were lost.
	Generation int           `json:"generation,omitempty"`
	Chunk      *schema.Chunk `json:"chunk,omitempty"`
	// After is the last key of a walk's previous step.
	After tideline.Key `json:"after,omitempty"`
	// Keys are the rows to repair.
	Keys []tideline.Key `json:"keys,omitempty"`
	// Backfill is when a copy beside the stream was ordered: a backfill or a repair.
	Backfill time.Time `json:"backfill,omitzero"`
	// Prerequisites names the tables that must be copied first.
	Prerequisites []string `json:"prerequisites,omitempty"`
}

// Tasks returns the tasks that begin the snapshot of tables at a time.
func Tasks(settings tideline.Pipeline, tables []schema.Table, at time.Time) []metadata.Announcement {
	return firstTasks(settings, tables, at, task{})
}

// BackfillTasks is Tasks for a copy that goes on beside the stream.
func BackfillTasks(settings tideline.Pipeline, tables []schema.Table, at time.Time) []metadata.Announcement {
	return firstTasks(settings, tables, at, task{Backfill: at})
}

// OrderBackfill stores those tasks, and notes that the tables are being filled.
func OrderBackfill(
	ctx context.Context, store *metadata.Store, p *metadata.Pipeline, tables []schema.Table, at time.Time,
) error {
	return store.AddTasks(ctx, p.Term, BackfillTasks(p.Settings, tables, at), func(n *metadata.Notes) {
		if n.Backfills == nil {
			n.Backfills = make(map[string]time.Time)
		}
		for _, table := range tables {
			n.Backfills[table.Name] = at
		}
	})
}

// RepairTask returns a task that writes rows of a replica again, as the source
// has them when its turn comes.
func RepairTask(table string, keys []tideline.Key, at time.Time) metadata.Announcement {
	return task{Keys: keys, Backfill: at}.announce(table, at)
}

// firstTasks has a replica with constraints get the tables that are referred to
// first. Of a cycle of references, one is left out.
func firstTasks(
	settings tideline.Pipeline, tables []schema.Table, at time.Time, like task,
) (tasks []metadata.Announcement) {
	constrained := settings.Sequencing == tideline.SequencingTransaction || settings.Sink.AllowConstraints
	begun, done := make(map[string]bool), make(map[string]bool)
	var visit func(name string)
	visit = func(name string) {
		i := slices.IndexFunc(tables, func(t schema.Table) bool { return t.Name == name })
		if i < 0 || begun[name] {
			return
		}
		begun[name] = true
		first := like
		for _, referred := range tables[i].References {
			visit(referred)
			if constrained && done[referred] {
				first.Prerequisites = append(first.Prerequisites, referred)
			}
		}
		tasks, done[name] = append(tasks, first.announce(name, at)), true
	}
	for _, table := range tables {
		visit(table.Name)
	}
	return tasks
}

// announce names a task by its content, so that announcing it twice inserts it once.
func (t task) announce(table string, at time.Time, parents ...string) metadata.Announcement {
	encoded, _ := json.Marshal(t) // it holds nothing that JSON cannot
	return metadata.Announcement{
		Token: fmt.Sprintf("snapshot/%s/%x", table, sha256.Sum256(encoded)), Parents: parents,
		Start: at, SnapshotTable: table, SnapshotTask: encoded,
	}
}

// Prerequisites returns the tables whose tasks must all be finished before this one begins.
func Prerequisites(row metadata.Partition) []string {
	var t task
	_ = json.Unmarshal(row.SnapshotTask, &t) // Copy reports a damaged one
	return t.Prerequisites
}
