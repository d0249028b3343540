package read

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/replica/snapshot"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// tasks are the snapshot's tasks that a shard has looked at.
type tasks struct {
	mu      sync.Mutex
	known   map[string]*task
	running int
}

type task struct {
	row           metadata.Partition
	prerequisites []string
	running       bool
	failures      int
	// notBefore is when one that has failed is tried again.
	notBefore time.Time
}

func (t *tasks) busy() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.running > 0
}

// startTasks starts as many of the shard's tasks as the worker has room for, and
// reports whether any is unfinished.
func (sh *shard) startTasks(survey *metadata.Survey) (unfinished bool, err error) {
	copying := make(map[string]bool)
	var own []metadata.PartitionStatus
	for _, row := range survey.Partitions {
		if !row.IsUnfinishedSnapshot() {
			continue
		}
		copying[row.SnapshotTable] = true
		if sh.pipeline.ShardOf(row.ID) == sh.Number {
			own = append(own, row)
		}
	}
	// Oldest first: a table's chunks expire, so it is better to finish one table than to begin all.
	slices.SortFunc(own, func(a, b metadata.PartitionStatus) int { return a.CreatedAt.Compare(b.CreatedAt) })
	for _, row := range own {
		if !sh.copying.TryAcquire(1) {
			break
		}
		t, err := sh.findTask(row.ID)
		if t != nil && sh.tasks.begin(t, copying) {
			sh.readers.Go(func() { sh.perform(t) })
			continue
		}
		sh.copying.Release(1)
		if err != nil {
			return true, err
		}
	}
	return len(own) > 0, nil
}

// findTask returns nil for a task that is finished.
func (sh *shard) findTask(id string) (*task, error) {
	sh.tasks.mu.Lock()
	t := sh.tasks.known[id]
	sh.tasks.mu.Unlock()
	if t != nil {
		return t, nil
	}
	row, err := sh.store.Partition(sh.ctx, sh.pipeline.Pipeline, id)
	if errors.Is(err, metadata.ErrNotFound) || row.State == metadata.Finished {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return &task{row: row, prerequisites: snapshot.Prerequisites(row)}, nil
}

// begin reports whether the task may start now. copying has the tables that are not copied yet.
func (ts *tasks) begin(t *task, copying map[string]bool) bool {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	waits := slices.ContainsFunc(t.prerequisites, func(table string) bool { return copying[table] })
	if t.running || time.Now().Before(t.notBefore) {
		return false
	}
	ts.known[t.row.ID] = t
	if waits {
		return false
	}
	t.running = true
	ts.running++
	return true
}

func (sh *shard) perform(t *task) {
	defer sh.LookForPartitions()
	defer sh.Metrics.Reading(sh.ctx)()
	config := snapshot.Config{Source: sh.Source, IsReplica: sh.KeepsRows, Lane: sh.laneConfig(nil)}
	err := snapshot.Copy(sh.ctx, config, t.row, sh.record.OpenTask(t.row))
	sh.copying.Release(1)

	sh.tasks.mu.Lock()
	defer sh.tasks.mu.Unlock()
	sh.tasks.running--
	if err == nil { // it stays marked as running, for whoever has just found it
		delete(sh.tasks.known, t.row.ID)
		return
	}
	t.running = false
	t.failures++
	t.notBefore = time.Now().Add(wait.Backoff(t.failures, firstRetry, lastRetry))
}
