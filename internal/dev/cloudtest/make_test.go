package main

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/dev/testbed"
)

// tripwire returns an environment in which all that a shell can configure leads
// to one local port. The test fails if anything connects to that.
func tripwire(t *testing.T) (temporal, others []string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var tripped atomic.Bool
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			tripped.Store(true)
			_ = conn.Close()
		}
	}()
	t.Cleanup(func() {
		require.NoError(t, listener.Close())
		require.False(t, tripped.Load(), "something that was not named was reached")
	})
	address := listener.Addr().String()
	profile := filepath.Join(t.TempDir(), "temporal.toml")
	text := fmt.Appendf(nil, "[profile.live]\naddress = %q\napi_key = 'key'\n", address)
	require.NoError(t, os.WriteFile(profile, text, 0o600))
	temporal = []string{
		"TEMPORAL_ADDRESS=" + address, "TEMPORAL_NAMESPACE=live", "TEMPORAL_API_KEY=key", "TEMPORAL_TLS=true",
		"TEMPORAL_CONFIG_FILE=" + profile, "TEMPORAL_PROFILE=live", "TIDELINE_TASK_QUEUE=live",
	}
	others = []string{
		"SPANNER_INSTANCE=projects/live/instances/main", "CLOUDSDK_SPANNER_INSTANCE=main", "GOOGLE_CLOUD_PROJECT=live",
		"BIGQUERY_DATASET=projects/live/datasets/main", "KAFKA_BROKERS=" + address, "GCE_METADATA_HOST=" + address,
	}
	for _, emulator := range []string{"SPANNER", "BIGQUERY", "BIGQUERY_STORAGE"} {
		others = append(others, emulator+"_EMULATOR_HOST="+address)
	}
	return temporal, others
}

func TestWithNothingNamedItRefusesAndReachesNothing(t *testing.T) {
	t.Parallel()
	_, err := programs()
	require.NoError(t, err)
	temporal, others := tripwire(t)
	env := slices.Concat(temporal, others, []string{"MAKEFLAGS="})
	for _, args := range [][]string{
		nil,
		{"--environment-overrides"},
		{"SPANNER_INSTANCE="}, // this one gets past make, to the program
		{"BIGQUERY_DATASET=" + datasetName},
	} {
		s := startMake(t, env, args)
		require.Error(t, s.Wait())
		require.Contains(t, s.output(), "name a Spanner instance")
	}
}

func TestEveryCheckPassesOnTheStandInAndNothingIsLeft(t *testing.T) {
	t.Parallel()
	w := newWorld(t).nameNamespace()
	s := w.start()
	require.NoError(t, s.Wait())
	for _, name := range []string{
		"order", "crash", "snapshot", "transactions", "bigquery", "upserts", "kafka", "verify",
	} {
		require.Regexp(t, `(?m)^  `+name+` +passed `, s.output())
	}
	require.Regexp(t, `kill -9 hit 3 writes, on [123] of the workers`, s.output())
	require.Contains(t, s.output(), "Everything that the run created is removed.\nPASSED: all 8 checks\n")
	require.NotContains(t, s.output(), "s3cr3t")
	w.requireOnlyBystanders()
}

// faultyCommand has every pipeline lose the first transfer, and has verify see nothing.
const faultyCommand = `#!/bin/sh
case $1 in
start) sed 's/"stream":/"where":{"transfers":"row.id != 1"},&/' "$2" >"$2.lossy" && mv "$2.lossy" "$2" ;;
verify) exec echo '{"findings":[],"rows":1000}' ;;
esac
exec '%s' "$@"
`

func TestEveryCheckFailsOnFaultyPrograms(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	w := newWorld(t)
	w.replaceCommand(faultyCommand)
	s := w.start()
	require.Error(t, s.Wait())
	const lost = `1 changes were lost, 0 reordered and 0 never written; one is "insert transfers 1 `
	for name, cause := range map[string]string{
		"order":        "under workflow, " + lost,
		"crash":        "under workflow, " + lost,
		"snapshot":     `1 rows are not as in the bank: transfers{"id":"1"} is missing`,
		"transactions": "1 transactions were torn",
		"bigquery":     "in the changelogs, " + lost,
		"upserts":      `1 rows are not as in the bank: transfers{"id":"1"} is missing`,
		"kafka":        lost,
		"verify":       "verify found 0 differences [], where 3 were planted",
	} {
		require.Regexp(t, `(?m)^  `+name+` +FAILED  `+regexp.QuoteMeta(cause), s.output())
	}
	require.Contains(t, s.output(), "FAILED: 8 of 8 checks")
	s.removeLogs()
	w.requireOnlyBystanders()
}

// This run also names no namespace, in a shell that is set up for one.
func TestAFailedRunRemovesWhatItCanAndNamesTheRest(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	temporal, _ := tripwire(t)
	w.env = append(w.env, temporal...)
	w.replaceCommand("#!/bin/sh\necho '%s is out of order' >&2; exit 1\n")
	w.warehouse.refuseViews.Store(true)
	s := w.start()
	require.Error(t, s.Wait())
	require.Regexp(t, `FAILED: tideline start copy.json: exit status 1\n.* is out of order`, s.output())
	_, left, _ := strings.Cut(s.output(), "could not be removed")
	const view = `  table ` + datasetName + `/tables/tideline_test_\w+_latest: .*403.*\n`
	require.Regexp(t, `^.*\n`+view+view+`The pipeline files`, left)
	s.removeLogs()
	w.requireOnlyBystanders()
}

func TestCtrlCRemovesWhatWasMade(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	w := newWorld(t).nameNamespace()
	requireRemoved := func(s session) {
		require.Error(t, s.Wait())
		require.Contains(t, s.output(), "Everything that the run created is removed.\nINTERRUPTED\n")
		w.requireOnlyBystanders()
	}

	release := w.front.HoldOperations()
	s := w.start()
	s.until("both databases are asked for", func() bool { return len(w.front.Requests("CreateDatabase")) == 2 })
	s.pressCtrlC()
	s.until("the removal finds them unfinished", func() bool { return len(w.front.Requests("GetDatabase")) > 2 })
	release()
	requireRemoved(s)
	require.Len(t, w.front.Requests("DropDatabase"), 2)

	s = w.start()
	s.until("the workers have created their databases", func() bool { return len(w.databases()) == 5 })
	s.pressCtrlC()
	requireRemoved(s)
}

func TestASecondCtrlCNamesWhatIsLeft(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	w := newWorld(t)
	w.front.HoldOperations()
	s := w.start()
	s.until("a database is asked for", func() bool { return len(w.front.Requests("CreateDatabase")) > 0 })
	s.pressCtrlC()
	s.until("the removal has begun", func() bool { return strings.Contains(s.output(), "Removing") })
	s.pressCtrlC()
	require.Error(t, s.Wait())
	require.Regexp(t, `could not be removed.*\n(.*\n)*  database projects/local/\S+-bank: `, s.output())
}

func TestAWrongNameEndsItBeforeAnythingIsCreated(t *testing.T) {
	t.Parallel()
	w := newWorld(t).nameNamespace()
	for arg, want := range map[string]string{
		"SPANNER_INSTANCE=projects/local/instances/nope": "FAILED: SPANNER_INSTANCE: ",
		"BIGQUERY_DATASET=projects/local/datasets/nope":  "FAILED: BIGQUERY_DATASET: check that",
		"TEMPORAL_NAMESPACE=no'pe $(x)":                  `cannot list the workflows of namespace "no'pe $(x)"`,
		"KAFKA_PASSWORD_SECRET=nope":                     `FAILED: KAFKA_BROKERS: `,
	} {
		s := w.start(arg)
		require.Error(t, s.Wait())
		require.Contains(t, s.output(), want)
		require.Contains(t, s.output(), "Nothing was created.")
	}
	w.requireOnlyBystanders()
}
