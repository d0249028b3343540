package source_test

import (
	"net/http"
	"slices"
	"strings"
	"testing"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/schema"
)

const wholeRows = "FOR ALL OPTIONS (value_capture_type = 'NEW_ROW_AND_OLD_VALUES')"

// token is a plain value that looks like a hash.
func token(digit string) string { return strings.Repeat("feed", 15) + "000" + digit }

func masks(columns map[string]tideline.Mask) map[string]map[string]tideline.Mask {
	return map[string]map[string]tideline.Mask{"Orders": columns}
}

func anyChange(tideline.Change) bool { return true }

func TestNewMasksAndFiltersHoldForWhatIsStoredAlready(t *testing.T) {
	t.Parallel()
	for _, sequencing := range []tideline.Sequencing{tideline.SequencingWorkflow, tideline.SequencingExpress} {
		t.Run(string(sequencing), func(t *testing.T) {
			testbed.LongIf(t, sequencing != tideline.SequencingExpress)
			t.Parallel()
			b := newBed(t, sequencing, schema.GoogleSQL, wholeRows, "Orders")
			b.Sink.Refuse(http.StatusUnprocessableEntity, anyChange)
			b.apply(put("Orders", 1, "PAID", 31337, token("1")), put("Orders", 2, "PAID", 31337, token("2")))
			b.apply(put("Orders", 3, plain, 31337, token("3")))
			b.EndAt(b.apply(spanner.Update("Orders", []string{"Id", "Email"}, []any{1, token("4")})))
			b.StartWorker()
			b.Start()
			b.UntilStatus("all is held", func(s protocol.Status) bool {
				return s.HeldKeys == 3 && s.QueuedChanges == 4
			})
			keys, err := b.Store().Keys(t.Context(), b.Name)
			require.NoError(t, err)
			ids := make(map[string]string)
			for _, key := range keys {
				ids[key.KeyJSON] = key.Hash
			}
			b.must("keys", "skip", b.Name, ids[`{"Id":"2"}`])
			require.Contains(t, b.metadata(), token("2"), "the search sees dead letters")

			config := &b.Settings.Source
			config.Mask = masks(map[string]tideline.Mask{"Email": tideline.MaskHash})
			config.Columns = map[string]tideline.Filter{"Orders": {Exclude: []string{"ItemCount"}}}
			config.Where = map[string]string{"Orders": "row.State == 'PAID'"}
			b.must("apply", b.File())
			shown := b.must("keys", "show", b.Name, ids[`{"Id":"1"}`], "--json")
			require.Contains(t, shown, hashOf(token("1")))
			for _, secret := range []string{"feedfeed", `"31337"`, plain} {
				require.False(t, strings.Contains(shown+b.metadata(), secret), "%s is still stored", secret)
			}

			// Another change of the shape, by Temporal's own means, hashes nothing twice.
			config.Mask["Orders"]["State"] = tideline.MaskRedact
			b.Stop()
			b.must("dead-letters", "redrive", b.Name, "--all")
			b.Start()
			b.Sink.SetRule(nil)
			b.Complete()
			row := func(n string) string { return `{"Email":"` + hashOf(token(n)) + `","State":null}` }
			require.ElementsMatch(t, []string{
				`insert {"Id":"1"} ` + row("1") + " ", `insert {"Id":"2"} ` + row("2") + " ",
				`update {"Id":"1"} ` + row("4") + ` {"Email":"` + hashOf(token("1")) + `"}`,
			}, b.received())
		})
	}
}

func TestAHeldTableGetsANewMaskThoughItsDetectorWasTerminated(t *testing.T) {
	t.Parallel()
	testbed.LongIf(t, true) // the start waits for the last term's workers
	const rows = 600
	b := newBed(t, tideline.SequencingExpress, schema.GoogleSQL, wholeRows, "Orders")
	b.Sink.Refuse(http.StatusUnprocessableEntity, anyChange)
	var mutations []*spanner.Mutation
	for id := range rows {
		mutations = append(mutations, put("Orders", id, "PAID", 1, token("1")))
	}
	last := b.apply(mutations...)
	b.StartWorker()
	b.StartWorker()
	b.Start()
	b.UntilStatus("the table is held", func(s protocol.Status) bool {
		return len(s.HeldTables) == 1 && s.QueuedChanges == rows
	})

	require.NoError(t, b.Client.TerminateWorkflow(t.Context(), b.Name, "", "to add a mask"))
	b.Settings.Source.Mask = masks(map[string]tideline.Mask{"Email": tideline.MaskHash})
	b.Start()
	b.UntilStatus("it has begun", func(s protocol.Status) bool { return s.Epoch == 2 })
	require.False(t, strings.Contains(b.metadata(), "feedfeed"), "a plain value is still stored")
	b.Sink.SetRule(nil)
	b.UntilWatermarkPasses(last)
	received := b.received()
	require.Len(t, received, rows)
	for _, line := range received {
		require.Contains(t, line, hashOf(token("1")))
	}
}

func TestWhatTheSecondReleaseQueuedIsHashedOnceWhetherBeforeItsMaskOrAfter(t *testing.T) {
	t.Parallel()
	testbed.LongIf(t, true) // it builds that release
	b := newBed(t, tideline.SequencingExpress, schema.GoogleSQL, wholeRows, "Orders")
	path, err := testbed.ReleaseBinary(t.Context(), devstack.SecondRelease, "./worker")
	require.NoError(t, err)
	released := b.StartProgram(path)
	b.Sink.Refuse(http.StatusUnprocessableEntity, anyChange)
	b.apply(put("Orders", 1, "PAID", 1, token("1")))
	b.Start()
	b.UntilStatus("a plain row is held", func(s protocol.Status) bool { return s.HeldKeys == 1 })
	b.Stop()
	b.Settings.Source.Mask = masks(map[string]tideline.Mask{"Email": tideline.MaskHash})
	b.Start()
	b.apply(put("Orders", 2, "PAID", 1, token("2")))
	last := b.apply(spanner.Delete("Orders", spanner.Key{2}))
	b.UntilStatus("a hashed row is held", func(s protocol.Status) bool {
		return s.HeldKeys == 2 && s.QueuedChanges == 3
	})

	released.Kill()
	b.Sink.SetRule(nil)
	b.StartWorker()
	b.UntilWatermarkPasses(last)
	row := func(n string) string { return `{"Email":"` + hashOf(token(n)) + `","ItemCount":"1","State":"PAID"}` }
	require.ElementsMatch(t, []string{
		`insert {"Id":"1"} ` + row("1") + " ", `insert {"Id":"2"} ` + row("2") + " ", `delete {"Id":"2"}  ` + row("2"),
	}, b.received())
}

func TestAReplicaIsRidOfWhatANewMaskOrFilterKeepsBack(t *testing.T) {
	t.Parallel()
	for _, sequencing := range sequencings {
		t.Run(string(sequencing), func(t *testing.T) {
			t.Parallel()
			testbed.LongIf(t, sequencing != tideline.SequencingExpress)
			b := newBed(t, sequencing, schema.GoogleSQL, wholeRows, "Orders")
			replica := b.intoSpanner()
			b.Settings.Sink.SoftDelete = true
			b.StartWorker()
			b.Start()
			b.apply(put("Orders", 1, "PAID", 1, token("1")),
				put("Orders", 2, "OPEN", 1, token("2")), put("Orders", 3, "PAID", 1, token("3")))
			b.UntilWatermarkPasses(b.apply(spanner.Delete("Orders", spanner.Key{3})))

			config := &b.Settings.Source
			config.Mask = masks(map[string]tideline.Mask{"email": tideline.MaskHash})
			config.Columns = map[string]tideline.Filter{"Orders": {Exclude: []string{"ItemCount"}}}
			config.Where = map[string]string{"Orders": "row.State == 'PAID'"}
			require.Contains(t, b.must("apply", b.File()), "The backfill of Orders has begun")
			want := [][]string{
				{hashOf(token("1")), "NULL", "true"}, {"NULL", "NULL", "false"}, {"NULL", "NULL", "false"},
			}
			b.Until("live rows are masked, and deleted ones erased", func() bool {
				rows := b.query(replica, "SELECT Email, ItemCount, tideline_deleted_at IS NULL FROM Orders ORDER BY Id")
				return slices.EqualFunc(rows, want, slices.Equal)
			})
		})
	}
}
