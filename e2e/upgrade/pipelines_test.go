package upgrade_test

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/schema"
)

var items = simulator.NewTable("items", simulator.Key("id", simulator.Int64), simulator.Col("n", simulator.Int64))

func item(id, n int) simulator.Row { return simulator.Row{"id": id, "n": n} }

func isItem(id int) func(tideline.Change) bool {
	return func(c tideline.Change) bool {
		return c.Table == "items" && c.Key.String() == fmt.Sprintf(`{"id":"%d"}`, id)
	}
}

// stall answers no request that has a slow change, and refuses those that have a sick one.
func stall(b *testbed.Bed, slow, sick func(tideline.Change) bool) {
	b.Sink.SetRule(func(ctx context.Context, changes []tideline.Change) int {
		switch {
		case slices.ContainsFunc(changes, slow):
			<-ctx.Done()
			return http.StatusServiceUnavailable
		case slices.ContainsFunc(changes, sick):
			return http.StatusUnprocessableEntity
		}
		return http.StatusOK
	})
}

// mend has the sink take everything, and cuts the held key's back-off short.
func mend(b *testbed.Bed, held protocol.HeldKey) {
	b.Sink.SetRule(nil)
	// The key may have been tried again by now, and its workflow have closed.
	_ = b.Client.SignalWorkflow(b.T.Context(), held.WorkflowID, "", protocol.SignalRetry, nil)
}

func TestAStreamWithAHeldKeyAndADeadLetterGoesOnAfterAnUpgrade(t *testing.T) {
	from(t, []origin{
		{release: latest, sequencing: tideline.SequencingWorkflow},
		{release: latest, sequencing: tideline.SequencingExpress},
		{release: devstack.FirstRelease, sequencing: tideline.SequencingWorkflow, dear: true},
		{release: devstack.FirstRelease, sequencing: tideline.SequencingExpress},
	}, func(t *testing.T, b *testbed.Bed, released build) {
		// Items 1 and 2 live in A, and 3 in B. Item 4 is skipped. The upgrade comes at second 6.
		tl := simulator.New(simulator.Config{}, "P")
		tl.Commit(tl.At(1), items.Insert("P", item(1, 1), item(2, 1), item(3, 1), item(4, 1)))
		tl.Split(tl.At(2), "P", "A", "B")
		for n, second := range []float64{3, 4, 7, 8} {
			tl.Commit(tl.At(second), items.Update("A", item(1, n+2)),
				items.Update("A", item(2, n+2)), items.Update("B", item(3, n+2)))
		}
		tl.Merge(tl.At(9), "C", "A", "B")
		tl.Commit(tl.At(10), items.Update("C", item(1, 6)),
			items.Update("C", item(2, 6)), items.Update("C", item(3, 6)))
		stream := b.Simulate(tl)
		b.EndAt(tl.Last())
		goOn := stream.Hold(simulator.AnyPartition, tl.At(6))
		b.Sink.Refuse(http.StatusUnprocessableEntity, func(c tideline.Change) bool {
			return isItem(1)(c) || isItem(4)(c)
		})

		old := released.startWorker(b)
		b.Start()
		keys := b.UntilStatus("the release has delivered all that it can", func(s protocol.Status) bool {
			return len(s.Held) == 2 && s.QueuedChanges == 4 && s.Changes == 10 && len(b.Sink.Changes()) == 6
		}).Held
		skipped := slices.MinFunc(keys, func(a, b protocol.HeldKey) int { return cmp.Compare(a.Queued, b.Queued) })
		b.Until("item 4 has its workflow", func() bool { return b.IsRunning(skipped.WorkflowID) })
		b.Signal(skipped.WorkflowID, protocol.SignalSkip)
		held := b.UntilStatus("item 4 is a dead letter", func(s protocol.Status) bool {
			return len(s.Held) == 1 && s.DeadLetters == 1
		}).Held[0]

		upgrade(b, old)
		goOn()
		after := b.UntilStatus(
			"later changes queue behind the held ones, and the others pass", func(s protocol.Status) bool {
				return len(s.Held) == 1 && s.QueuedChanges == 6 && len(b.Sink.Changes()) >= 12
			})
		require.Equal(t, held.WorkflowID, after.Held[0].WorkflowID)
		b.Sink.Refuse(http.StatusUnprocessableEntity, isItem(1))
		today.order(b, "dead-letters", "redrive", b.Name, "--all")
		mend(b, held)
		summary := b.Complete()
		require.EqualValues(t, tl.Count(), summary.Changes)
		require.Zero(t, summary.DeadLetters)
		b.RequireDeliveredOnce(tl)
	})
}

func TestAHeldTableGoesOnAfterAnUpgrade(t *testing.T) {
	from(t, []origin{
		{release: latest, sequencing: tideline.SequencingWorkflow, dear: true},
		{release: latest, sequencing: tideline.SequencingExpress},
	}, func(t *testing.T, b *testbed.Bed, released build) {
		// The first rows to be refused get queues of their own, and the rest the table's.
		rows := 300
		if b.Settings.Sequencing == tideline.SequencingWorkflow {
			rows = 100 // each costs a workflow
		}
		notes := simulator.NewTable("notes", simulator.Key("id", simulator.Int64), simulator.Col("n", simulator.Int64))
		all := func(n int) (changed []simulator.Row) {
			for id := range rows {
				changed = append(changed, item(id, n))
			}
			return changed
		}
		tl := simulator.New(simulator.Config{}, "A", "B")
		tl.Commit(tl.At(1), items.Insert("A", all(1)...), notes.Insert("B", item(1, 1)))
		tl.Commit(tl.At(2), items.Update("A", all(2)...))
		tl.Merge(tl.At(4), "C", "A", "B")
		tl.Commit(tl.At(5), items.Update("C", all(3)...), notes.Update("C", item(1, 2)))
		goOn := b.Simulate(tl).Hold(simulator.AnyPartition, tl.At(3))
		b.EndAt(tl.Last())
		b.Sink.Refuse(http.StatusUnprocessableEntity, func(c tideline.Change) bool { return c.Table == items.Name })
		untilHeld := func(commits, delivered int) {
			b.UntilStatus(fmt.Sprint("the table is held with ", commits, " commits"), func(s protocol.Status) bool {
				return len(s.HeldTables) == 1 && s.QueuedChanges == int64(commits*rows) &&
					len(b.Sink.Changes()) == delivered
			})
		}

		old := released.startWorker(b)
		b.Start()
		untilHeld(2, 1)

		upgrade(b, old)
		goOn()
		untilHeld(3, 2)
		b.Sink.SetRule(nil)
		require.EqualValues(t, tl.Count(), b.Complete().Changes)
		b.RequireDeliveredOnce(tl)
	})
}

func TestASnapshotUnderWayFinishesAfterAnUpgrade(t *testing.T) {
	from(t, []origin{
		{release: latest, sequencing: tideline.SequencingWorkflow, dear: true},
		{release: latest, sequencing: tideline.SequencingExpress},
		{release: devstack.FirstRelease, sequencing: tideline.SequencingWorkflow, dear: true},
		{release: devstack.FirstRelease, sequencing: tideline.SequencingExpress, dear: true},
	}, func(t *testing.T, b *testbed.Bed, released build) {
		const rows = 40
		tables := []string{"items", "late"}
		db := b.CreateSource(schema.GoogleSQL, "CREATE TABLE items (id INT64, n INT64) PRIMARY KEY (id)",
			"CREATE TABLE late (id INT64, n INT64) PRIMARY KEY (id)", "CREATE CHANGE STREAM changes FOR ALL")
		want := make(map[string][]string)
		// set writes n to the first rows of both tables.
		set := func(n, count int) time.Time {
			var mutations []*spanner.Mutation
			for _, table := range tables {
				for id := range count {
					mutations = append(mutations, spanner.InsertOrUpdate(table, []string{"id", "n"}, []any{id, n}))
					row := fmt.Sprintf(`%s{"id":"%d"}`, table, id)
					want[row] = append(want[row], fmt.Sprintf(`{"n":"%d"}`, n))
				}
			}
			at, err := db.Apply(t.Context(), mutations)
			require.NoError(t, err)
			return at
		}
		b.Settings.Source.Start.Time, b.Settings.Source.Snapshot = set(0, rows), true
		b.Settings.FailoverTimeout = tideline.Duration(5 * time.Second)
		set(1, 3)
		isLate := func(c tideline.Change) bool { return c.Table == "late" }
		stall(b, isLate, isItem(1))

		old := released.startWorker(b)
		b.Start()
		held := b.UntilStatus(
			"one table is copied but for a held row, and the other is not", func(s protocol.Status) bool {
				return len(s.Held) == 1 && len(s.Snapshot) > 0 && len(b.Sink.Changes()) >= rows-1
			}).Held[0]
		old.Kill()
		require.False(t, slices.ContainsFunc(b.Sink.Changes(), isLate))

		last := set(2, 3)
		b.Sink.Refuse(http.StatusUnprocessableEntity, isItem(1))
		today.startWorker(b)
		b.UntilStatus("the stream queues behind the held row", func(s protocol.Status) bool {
			return len(s.Held) == 1 && s.Held[0].Queued == 3
		})
		mend(b, held)
		b.UntilStatus("all is delivered", func(s protocol.Status) bool { return s.Watermark.After(last) })

		got, seen := make(map[string][]string), make(map[string]bool)
		for _, c := range b.Sink.Changes() {
			if !seen[c.ID] {
				seen[c.ID] = true
				got[c.Table+c.Key.String()] = append(got[c.Table+c.Key.String()], string(c.New))
			}
		}
		require.Equal(t, want, got)
	})
}
