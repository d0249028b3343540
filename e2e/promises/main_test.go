// Package promises_test holds Tideline to its promises on simulated streams,
// with real workers, a real Temporal server and metadata on Google's emulator.
package promises_test

import (
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

func TestMain(m *testing.M) { testbed.Main(m, testbed.Options{}) }

type (
	row = simulator.Row
	bed = testbed.Bed
)

var items = simulator.NewTable("items",
	simulator.Key("id", simulator.Int64), simulator.Col("n", simulator.Int64), simulator.Col("note", simulator.String))

// set is the nth change of a key: an insert if it is the first.
func set(partition string, id, n int) simulator.Record {
	if n == 1 {
		return items.Insert(partition, row{"id": id, "n": n})
	}
	return items.Update(partition, row{"id": id, "n": n})
}

// timeline returns one that knows the table before anything is committed to it.
func timeline(partitions ...string) *simulator.Timeline {
	return simulator.New(simulator.Config{Tables: []*simulator.Table{items}}, partitions...)
}

func number(value []byte) int {
	n, _ := strconv.Atoi(strings.Trim(string(value), `"`)) // 0 for none
	return n
}

func idOf(c tideline.Change) int { return number(c.Key[0].Value) }

func counterOf(c tideline.Change) int {
	value, _ := c.New.Get("n")
	return number(value)
}

// is matches the nth change of a key.
func is(id, n int) func(tideline.Change) bool {
	return func(c tideline.Change) bool { return idOf(c) == id && counterOf(c) == n }
}

// delivered returns the counters that the sink has of a key, in their order.
func delivered(b *bed, id int) (counters []int) {
	for _, c := range b.Sink.Changes() {
		if idOf(c) == id {
			counters = append(counters, counterOf(c))
		}
	}
	return counters
}

func untilDelivered(b *bed, n int) {
	b.T.Helper()
	b.Until(strconv.Itoa(n)+" changes are delivered", func() bool { return len(b.Sink.Changes()) >= n })
}

// untilPartition waits for a partition's stored row to meet a condition.
func untilPartition(b *bed, token, what string, condition func(metadata.Partition) bool) (p metadata.Partition) {
	b.T.Helper()
	b.Until(token+" "+what, func() bool {
		p = storedPartition(b, token).Partition
		return p.ID != "" && condition(p)
	})
	return p
}

// storedPartition returns the zero partition if there is no row.
func storedPartition(b *bed, token string) (found metadata.PlacedPartition) {
	all, _ := b.Store().Partitions(b.T.Context(), b.Name) // there may be no tables yet
	for _, p := range all {
		if p.ID == metadata.PartitionID(token) {
			found = p
		}
	}
	return found
}

func finished(p metadata.Partition) bool { return p.State == metadata.Finished }

// untilAtGate waits until a partition has found its gate shut. A shard tells only
// how many of its partitions have.
func untilAtGate(b *bed, token string) {
	b.T.Helper()
	b.Until(token+" waits at its gate", func() bool {
		shards, _, _ := b.Store().Shards(b.T.Context(), b.Name) // there may be no tables yet
		p := storedPartition(b, token)
		return slices.ContainsFunc(shards, func(s metadata.Shard) bool {
			return p.Shard.Valid && s.Number == p.Shard.Int64 && s.Gated > 0
		})
	})
}

// partitionWorkflow names the workflow that reads a partition.
func partitionWorkflow(b *bed, token string) string {
	return protocol.ShardWorkflowID(b.Name, storedPartition(b, token).Shard.Int64)
}

func untilHeld(b *bed, keys int) protocol.Status {
	b.T.Helper()
	return b.UntilStatus(strconv.Itoa(keys)+" keys are held", func(s protocol.Status) bool {
		return s.HeldKeys == keys
	})
}

func untilProblem(b *bed, text string) protocol.Status {
	b.T.Helper()
	return b.UntilStatus("status says "+text, func(s protocol.Status) bool {
		return strings.Contains(strings.Join(s.Problems, "\n"), text)
	})
}

// afterRounds waits for the detector to have looked at the pipeline twice more.
func afterRounds(b *bed) protocol.Status {
	b.T.Helper()
	now := time.Now()
	return b.UntilStatus("two more rounds", func(s protocol.Status) bool {
		return s.At.After(now.Add(2 * time.Second))
	})
}

// quickFailover has a killed worker's work taken over soon.
func quickFailover(b *bed) { b.Settings.FailoverTimeout = tideline.Duration(5 * time.Second) }
