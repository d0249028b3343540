package cli_test

import (
	"encoding/json"
	"net/http"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

type key struct {
	ID, WorkflowID, State, Error, Result, DeadLetter string
	Queued                                           int
}

type letter struct {
	ID, Reason, Error string
	Change            tideline.Change
}

func (o *operator) refuse(labels ...string) {
	o.Sink.Refuse(http.StatusUnprocessableEntity, func(c tideline.Change) bool {
		return slices.Contains(labels, label(c))
	})
}

// startWithHeldKeys holds rows 1 and 2 at their first change. Row 2's key would
// clear a terminal that it reached.
func (o *operator) startWithHeldKeys() (first, second key) {
	const hostile = "\x1b[2J\u009b"
	tl := timeline("A")
	tl.Commit(tl.At(1), items.Insert("A", item(1, 1), row{"shop": hostile, "id": 2, "n": 1}, item(3, 1)))
	tl.Commit(tl.At(2), items.Update("A", item(1, 2)))
	o.Simulate(tl)
	o.refuse("1/1", "2/1")
	o.startWorker()
	o.run(ok, "start", o.File())
	o.untilStatus("two keys are held", func(s status) bool { return s.HeldKeys == 2 && s.QueuedChanges == 3 })
	require.NotContains(o.T, o.run(ok, "keys", o.Name), "\u009b")
	return runJSON[key](o, ok, "keys", "find", o.Name, "ITEMS", "north", "01"),
		runJSON[key](o, ok, "keys", "find", o.Name, "items", "id=2", "shop="+hostile)
}

func TestASkippedChangeIsADeadLetterUntilRedriven(t *testing.T) {
	o := newOperator(t)
	first, second := o.startWithHeldKeys()
	require.Equal(t, "held", first.State)
	require.Equal(t, 2, first.Queued)
	require.Contains(t, first.Error, "north")
	require.True(t, o.IsRunning(first.WorkflowID))
	require.Len(t, runJSON[[]key](o, ok, "keys", "list", o.Name), 2)
	require.Equal(t, "idle", runJSON[key](o, ok, "keys", "find", o.Name, "items", `{"shop":"north","id":3}`).State)
	require.Contains(t, o.run(badInput, "keys", "find", o.Name, "items", "north"), "(shop, id)")
	require.Contains(t, o.run(notFound, "keys", "find", o.Name, "item", "1"), `did you mean "items"`)
	o.run(notFound, "keys", "skip", o.Name, first.ID, "nonesuch")

	queue := runJSON[struct {
		key
		Failures int
		Changes  []struct{ Change tideline.Change }
	}](o, ok, "keys", "show", o.Name, first.ID[:8])
	require.Equal(t, []string{"1/1", "1/2"}, []string{label(queue.Changes[0].Change), label(queue.Changes[1].Change)})
	require.Positive(t, queue.Failures)
	require.Contains(t, queue.Error, "north")
	require.Regexp(t, `(?s)refused the first change \d+ time.*insert .*\{"n":"1"\}\nand 1 more`,
		o.run(ok, "keys", "show", o.Name, first.WorkflowID, "--limit", "1"))
	require.NotContains(t, o.run(ok, "keys", "show", o.Name, second.ID), "\u009b")
	o.run(notFound, "keys", "show", o.Name, "nonesuch")

	require.Contains(t, o.run(unhealthy, "keys", "retry", o.Name, first.ID[:10]), "failed again")
	skipped := runJSON[[]key](o, ok, "keys", "skip", o.Name, first.WorkflowID)[0]
	require.Equal(t, "skipped", skipped.Result)
	o.untilDelivered(2)
	require.Equal(t, []string{"1/2"}, o.delivered("1"))
	shown := runJSON[letter](o, ok, "dead-letters", "show", o.Name, skipped.DeadLetter[:10])
	require.Equal(t, "1/1", label(shown.Change))
	require.Equal(t, "skipped", shown.Reason)
	require.Contains(t, shown.Error, "north")

	require.Equal(t, second.ID, runJSON[[]key](o, ok, "keys", "skip", o.Name, "--all")[0].ID)
	require.EqualValues(t, 2, o.untilStatus("no key is held", healthy).DeadLetters)
	require.Contains(t, o.run(ok, "dead-letters", o.Name), shown.ID[:10])

	// Redriven while the sink still refuses it, the change is held again.
	o.run(ok, "dead-letters", "redrive", o.Name, shown.ID)
	o.untilStatus("it is held again", func(s status) bool { return s.HeldKeys == 1 })
	o.refuse()
	o.run(ok, "keys", "retry", o.Name, "--all")
	require.Equal(t, []string{"1/2", "1/1"}, o.delivered("1"))

	o.run(ok, "stop", o.Name)
	require.Contains(t, o.run(badInput, "delete", o.Name), "0 queued changes and 1 dead letter")
	require.Contains(t, o.run(badInput, "dead-letters", "purge", o.Name, "--all"), "--yes")
	require.Contains(t, o.run(ok, "dead-letters", "purge", o.Name, "--all", "--yes"), "Purged 1 dead letter")
	require.Empty(t, runJSON[[]letter](o, ok, "dead-letters", "list", o.Name))
	require.Empty(t, o.delivered("2"))
}

// The commands are those of docs/guides/on-call.md.
func TestTheTemporalCLIGivesTheSameOrders(t *testing.T) {
	testbed.LongIf(t, true)
	o := newOperator(t)
	first, second := o.startWithHeldKeys()
	signal := func(id, name string) { o.temporal("workflow", "signal", "--workflow-id", id, "--name", name) }
	until := func(what string, condition func(protocol.Status) bool) {
		o.Until(what, func() bool {
			var answer struct{ QueryResult []protocol.Status }
			require.NoError(t, json.Unmarshal([]byte(o.temporal("workflow", "query",
				"--workflow-id", o.Name, "--name", "status", "--output", "json")), &answer))
			return condition(answer.QueryResult[0])
		})
	}
	until("the query names the held key's workflow", func(s protocol.Status) bool {
		return slices.ContainsFunc(s.Held, func(k protocol.HeldKey) bool { return k.WorkflowID == first.WorkflowID })
	})

	signal(second.WorkflowID, "skip")
	signal(first.WorkflowID, "retry") // first, or the key's own timer could close its workflow before
	o.refuse("2/1")
	until("no key is held", func(s protocol.Status) bool { return s.QueuedKeys == 0 && s.DeadLetters == 1 })
	require.Equal(t, []string{"1/1", "1/2"}, o.delivered("1"))
	// The key's own timer would have delivered it too, only later.
	require.Contains(t, o.temporal("workflow", "show", "--workflow-id", first.WorkflowID), "WorkflowExecutionSignaled")

	signal(o.Name, "pause")
	until("it is paused", func(s protocol.Status) bool { return s.State == protocol.Paused })
	o.refuse()
	require.Contains(t, o.run(ok, "dead-letters", "redrive", o.Name, "--all"), "is paused")
	require.Contains(t, o.run(failed, "keys", "retry", o.Name, "--all"), "paused")
	signal(o.Name, "resume")
	o.untilDelivered(4)
	require.Equal(t, []string{"2/1"}, o.delivered("2"))
}
