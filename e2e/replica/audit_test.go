package replica_test

import (
	"fmt"
	"io"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

var often = tideline.Duration(10 * time.Second)

func (s *shop) untilAudit(what string, condition func(protocol.TableAudit) bool) protocol.Status {
	s.T.Helper()
	return s.UntilStatus(what, func(status protocol.Status) bool {
		return len(status.Audits) > 0 && condition(status.Audits[0])
	})
}

// editByHand spoils two rows that are not among a table's first, and adds one.
func editByHand(t *testing.T, replica target) {
	require.NoError(t, replica.name(500, "another writer's"))
	require.NoError(t, replica.name(28, "edited"))
	require.NoError(t, replica.remove(29))
}

func scrape(t *testing.T, addr string) string {
	response, err := http.Get("http://" + addr + "/metrics")
	require.NoError(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	return string(body)
}

func TestTheAuditMendsHandEditsUnderLoadAndLeavesOthersRows(t *testing.T) {
	t.Parallel()
	for name, into := range map[string]func(*shop) target{"postgres": intoPostgres, "spanner": intoSpanner} {
		t.Run(name, func(t *testing.T) {
			testbed.LongIf(t, name != "postgres")
			t.Parallel()
			s := newShop(t, googleSQL, auto, 30, "items")
			replica := into(s)
			s.Settings.Audit.Every = often
			addr, err := devstack.FreeAddr()
			require.NoError(t, err)
			s.StartWorker("TIDELINE_METRICS_ADDRESS=" + addr)
			s.Start()
			s.untilStreaming()
			editByHand(t, replica)
			stop := s.load()

			status := s.untilAudit("it has been through", func(a protocol.TableAudit) bool { return a.Foreign > 0 })
			audit := status.Audits[0]
			require.EqualValues(t, 1, audit.Foreign)
			require.EqualValues(t, 2, audit.Mended, "no row of the load counts")
			require.Equal(t, audit.At, audit.EqualAt)
			require.Contains(t, s.must("status", s.Name), "equal at")
			metrics := scrape(t, addr)
			require.Contains(t, metrics, "tideline_consistent{")
			for _, name := range []string{"equal_seconds", "deadline_seconds", "mended_rows"} {
				require.Contains(t, metrics, fmt.Sprintf(`tideline_audit_%s{pipeline=%q,table="items"}`, name, s.Name))
			}

			stop()
			s.must("wait", s.Name)
			names, err := replica.names()
			require.NoError(t, err)
			require.Equal(t, "another writer's", names["500"])
			require.NoError(t, replica.remove(500))
			s.requireSameNames(replica)
		})
	}
}

func TestAnAuditThatMayNotRepairSaysWhatDiffers(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	s := newShop(t, googleSQL, auto, 30, "items")
	replica := intoPostgres(s)
	s.Settings.Audit = tideline.Audit{Every: often, Repair: new(false)}
	s.StartWorker()
	s.Start()
	s.untilStreaming()
	editByHand(t, replica)

	status := s.untilAudit("it has been through", func(a protocol.TableAudit) bool { return a.Differing == 2 })
	require.False(t, isConsistent(status))
	require.Contains(t, fmt.Sprint(status.Problems), "the audit has left 2 rows of table items")
	names, err := replica.names()
	require.NoError(t, err)
	require.Equal(t, "edited", names["28"])

	s.must("verify", s.Name, "--repair")
	s.UntilStatus("a later audit finds it right", isConsistent)
}

func TestTheAuditCopiesNoRowThatAPipelineWithoutASnapshotNeverHad(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	s := newShop(t, googleSQL, auto, 30, "items")
	replica := intoPostgres(s)
	s.Settings.Source.Snapshot, s.Settings.Audit.Every = false, often
	s.StartWorker()
	s.Start()
	s.untilStreaming()
	s.apply(put("items", 1, "written", 0), put("items", 2, "written", 0))
	s.must("wait", s.Name)
	require.NoError(t, replica.name(2, "edited"))

	s.untilAudit("the edit is mended", func(a protocol.TableAudit) bool { return a.Mended == 1 })
	names, err := replica.names()
	require.NoError(t, err)
	require.Equal(t, map[string]string{"1": "written", "2": "written"}, names)
}

func TestAnAuditGoesOnWhereItWasAfterACrash(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	const rows, page = 5300, 5000
	s := newShop(t, googleSQL, auto, rows, "items")
	intoPostgres(s)
	s.Settings.Audit = tideline.Audit{Every: often, Rate: 200}
	worker := s.StartWorker()
	s.Start()
	s.untilAudit(
		"a page is done",
		func(a protocol.TableAudit) bool { return a.Comparing != nil && *a.Comparing >= page },
	)
	worker.Kill()
	killed := time.Now()
	s.StartWorker()

	audit := s.untilAudit("it has ended", func(a protocol.TableAudit) bool { return !a.At.IsZero() }).Audits[0]
	require.True(t, audit.At.Before(killed), "it began again")
	require.EqualValues(t, rows, audit.Rows)
}
