package source_test

import (
	"net/http"
	"strings"
	"testing"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/spannerdb"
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
			t.Parallel()
			b := newBed(t, sequencing, spannerdb.GoogleSQL, wholeRows, "Orders")
			b.Sink.Refuse(http.StatusUnprocessableEntity, anyChange)
			b.apply(put("Orders", 1, "PAID", 31337, token("1")), put("Orders", 2, "PAID", 31337, token("2")))
			b.apply(put("Orders", 3, plain, 31337, token("3")))
			b.EndAt(b.apply(spanner.Update("Orders", []string{"Id", "Email"}, []any{1, token("4")})))
			b.StartWorker()
			b.Start()
			b.UntilStatus("all is held", func(s protocol.Status) bool { return s.HeldKeys == 3 && s.QueuedChanges == 4 })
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

func TestWhatTheSecondReleaseQueuedIsHashedOnceWhetherBeforeItsMaskOrAfter(t *testing.T) {
	t.Parallel()
	testbed.LongIf(t, true) // it builds that release
	b := newBed(t, tideline.SequencingExpress, spannerdb.GoogleSQL, wholeRows, "Orders")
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
	b.UntilStatus("a hashed row is held", func(s protocol.Status) bool { return s.HeldKeys == 2 && s.QueuedChanges == 3 })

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
			b := newBed(t, sequencing, spannerdb.GoogleSQL, wholeRows, "Orders")
			replica := b.intoSpanner()
			b.StartWorker()
			b.Start()
			b.UntilWatermarkPasses(b.apply(put("Orders", 1, "PAID", 1, token("1")), put("Orders", 2, "OPEN", 1, token("2"))))

			b.Settings.Source.Mask = masks(map[string]tideline.Mask{"Email": tideline.MaskHash})
			b.Settings.Source.Where = map[string]string{"Orders": "row.State == 'PAID'"}
			b.must("apply", b.File())
			b.Until("the replica has only the masked row", func() bool {
				rows := b.query(replica, "SELECT Email FROM Orders")
				return len(rows) == 1 && rows[0][0] == hashOf(token("1"))
			})
		})
	}
}
