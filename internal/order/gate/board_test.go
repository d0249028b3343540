package gate_test

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/order/gate"
	"github.com/tideline-cdc/tideline/internal/order/position"
)

// elsewhere is the metadata database, in which "remote" finishes and the read
// position moves when a test says so.
type elsewhere struct {
	finished       atomic.Bool
	position       atomic.Int64
	reads, passing atomic.Int64
}

func (e *elsewhere) Progress(_ context.Context, ids []string) (map[string]gate.Progress, error) {
	e.reads.Add(1)
	if !slices.Contains(ids, "remote") {
		return nil, nil
	}
	return map[string]gate.Progress{"remote": {Finished: e.finished.Load()}}, nil
}

func (e *elsewhere) ReadPosition(context.Context) (time.Time, error) {
	return at(int(e.position.Load())), nil
}

func (e *elsewhere) BeforePassing(context.Context) error {
	e.passing.Add(1)
	return nil
}

// waitAt has n partitions wait at a gate, and returns a count of those that have passed.
func waitAt(t *testing.T, board *gate.Board, n int, g gate.Gate) func() int {
	var passed atomic.Int64
	for range n {
		go func() {
			if shut, _ := board.Wait(t.Context(), g, time.Hour); len(shut) == 0 {
				passed.Add(1)
			}
		}()
	}
	return func() int {
		synctest.Wait()
		return int(passed.Load())
	}
}

func TestAPartitionOnTheSameWorkerOpensAGateAtOnceWithNoRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		db := new(elsewhere)
		board := gate.NewBoard(t.Context(), db)
		board.Opened("parent", position.Position{Time: at(3)})
		child := waitAt(t, board, 1, gate.Gate{At: at(5), On: []string{"parent"}, Until: gate.Finished})
		moved := waitAt(t, board, 1, gate.Gate{At: at(3), On: []string{"parent"}, Until: gate.Reached(at(3))})
		time.Sleep(time.Minute)
		require.Equal(t, 1, moved(), "its source had passed the move before this worker took it")
		require.Zero(t, child())

		board.Publish("parent", gate.Progress{Finished: true})

		require.Equal(t, 1, child())
		require.Zero(t, db.reads.Load())
	})
}

func TestOneReadServesAllGatesThatWaitForOtherWorkers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		db := new(elsewhere)
		board := gate.NewBoard(t.Context(), db)
		children := waitAt(t, board, 1000, gate.Gate{At: at(5), On: []string{"remote"}, Until: gate.Finished})
		orphan := waitAt(t, board, 1, gate.Gate{At: at(5), On: []string{"removed"}, Until: gate.Finished})
		time.Sleep(time.Minute)
		before := db.reads.Load()
		time.Sleep(10 * time.Second)
		require.LessOrEqual(t, db.reads.Load()-before, int64(21))
		require.Zero(t, children()+orphan()+int(db.passing.Load()))

		db.finished.Store(true)
		time.Sleep(time.Second)
		require.Equal(t, 1000, children())
		require.EqualValues(t, 1, db.passing.Load(), "the other worker's queues are learned first")
		require.Zero(t, orphan())

		db.position.Store(5)
		time.Sleep(time.Second)
		require.Equal(t, 1, orphan(), "a parent with no row is over once the read position has come to its child")
	})
}
