package shard

import (
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/snapshot"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// tasks are the snapshot's tasks that a shard has looked at.
type tasks struct {
	mu      sync.Mutex
	known   map[string]*task
	running int
}

type task struct {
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
	s := sh.session
	copying := make(map[string]bool)
	var own []metadata.PartitionStatus
	for _, row := range survey.Partitions {
		if !row.IsUnfinishedSnapshot() {
			continue
		}
		if copying[row.SnapshotTable] = true; s.Pipeline.ShardOf(row.ID) == sh.number {
			own = append(own, row)
		}
	}
	// Oldest first: a table's chunks expire, so it is better to finish one table than to begin all.
	slices.SortFunc(own, func(a, b metadata.PartitionStatus) int { return a.CreatedAt.Compare(b.CreatedAt) })
	for _, row := range own {
		if !s.Copying.TryAcquire(1) {
			break
		}
		t, err := sh.claim(row.ID, copying)
		if t == nil {
			if s.Copying.Release(1); err != nil {
				return true, err
			}
			continue
		}
		sh.readers.Go(func() { sh.copy(row.ID, t, len(copying) == 1) })
	}
	return len(own) > 0, nil
}

// claim returns nil if the task cannot start now.
func (sh *shard) claim(id string, copying map[string]bool) (*task, error) {
	t, err := sh.findTask(id)
	if t == nil {
		return nil, err
	}
	sh.tasks.mu.Lock()
	defer sh.tasks.mu.Unlock()
	sh.tasks.known[id] = t
	if t.running || time.Now().Before(t.notBefore) || slices.ContainsFunc(t.prerequisites, func(table string) bool { return copying[table] }) {
		return nil, nil
	}
	t.running = true
	sh.tasks.running++
	return t, nil
}

// findTask returns nil for a task that is finished.
func (sh *shard) findTask(id string) (*task, error) {
	sh.tasks.mu.Lock()
	t := sh.tasks.known[id]
	sh.tasks.mu.Unlock()
	if t != nil {
		return t, nil
	}
	rows, err := sh.session.Store.Tasks(sh.ctx, sh.session.Pipeline.Pipeline, []string{id})
	if err != nil || len(rows) == 0 || rows[0].State == metadata.Finished {
		return nil, err
	}
	return &task{prerequisites: snapshot.Prerequisites(rows[0])}, nil
}

func (sh *shard) copy(id string, t *task, lastTable bool) {
	s := sh.session
	err := snapshot.Copy(sh.ctx, s, id)
	s.Copying.Release(1)
	sh.tasks.mu.Lock()
	sh.tasks.running--
	t.running, t.failures = false, t.failures+1
	if t.notBefore = time.Now().Add(wait.Backoff(t.failures, firstRetry, lastRetry)); err == nil {
		delete(sh.tasks.known, id)
	}
	sh.tasks.mu.Unlock()
	s.Unclaimed.Invalidate()
	if err == nil && lastTable && !s.Pipeline.IsSharded() { // the stream may have been waiting for just this
		s.Workflows.Wake(sh.ctx, protocol.PartitionWorkflowID(s.Pipeline.Pipeline, metadata.RootID))
	}
}
