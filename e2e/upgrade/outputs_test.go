package upgrade_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/schema"
)

// A session is an operator's day with one version. The release's is recorded,
// and today's must show all that it showed, step by step.
type session struct {
	*testbed.Bed
	cli, metrics string
	source       *spanner.Client
	// recording is true for the release.
	recording bool
	steps     [][]string
}

// compareSessions has both versions live through the same story.
func compareSessions(t *testing.T, story func(*session)) {
	t.Parallel()
	var steps [][]string
	for i, version := range []build{release, today} {
		t.Run([]string{"release", "today"}[i], func(t *testing.T) {
			s := &session{
				Bed:       testbed.New(t, tideline.SequencingWorkflow),
				cli:       version.program(t, "./starter"),
				recording: i == 0,
				steps:     steps,
			}
			s.source = s.CreateSource(schema.GoogleSQL,
				"CREATE TABLE items (id INT64, n INT64) PRIMARY KEY (id)", "CREATE CHANGE STREAM changes FOR ALL")
			var err error
			s.metrics, err = devstack.FreeAddr()
			require.NoError(t, err)
			version.startWorker(s.Bed, "TIDELINE_METRICS_ADDRESS="+s.metrics)
			s.Until("a worker polls", func() bool {
				return strings.Contains(s.tideline("check", s.File()).stdout, "workers poll")
			})
			story(s)
			steps = s.steps
		})
		if t.Failed() {
			return
		}
	}
}

func (s *session) tideline(args ...string) result {
	s.T.Helper()
	return execute(s.T, s.Dir, s.Env(), s.cli, append(args, "--json")...)
}

func (s *session) set(db *spanner.Client, id, n int) time.Time {
	at, err := db.Apply(s.T.Context(),
		[]*spanner.Mutation{spanner.InsertOrUpdate("items", []string{"id", "n"}, []any{id, n})})
	require.NoError(s.T, err)
	return at
}

// step records what observe sees, or requires it again. What can be looked at
// twice gets time, as some fields come and go with a worker's answer.
func (s *session) step(what string, repeatable bool, observe func() []string) {
	s.T.Helper()
	if s.recording {
		s.steps = append(s.steps, observe())
		return
	}
	want := s.steps[0]
	s.steps = s.steps[1:]
	for deadline := time.Now().Add(testbed.Patience / 5); ; time.Sleep(time.Second) {
		got := observe()
		missing := slices.DeleteFunc(slices.Clone(want), func(fact string) bool { return slices.Contains(got, fact) })
		if len(missing) == 0 || !repeatable || time.Now().After(deadline) {
			require.Empty(s.T, missing, "%s has only %q", what, got)
			return
		}
	}
}

// facts are a command's exit code, and the path and type of each field that it prints.
func (s *session) facts(args []string) []string {
	r := s.tideline(args...)
	facts := []string{fmt.Sprint("exit code ", r.code)}
	if args[0] == "list" && r.code == done { // the other pipelines are other tests'
		var listed []json.RawMessage
		require.NoError(s.T, json.Unmarshal([]byte(r.stdout), &listed))
		i := slices.IndexFunc(listed, func(p json.RawMessage) bool {
			return strings.Contains(string(p), `"pipeline":"`+s.Name+`"`)
		})
		r.stdout = ""
		if i >= 0 {
			r.stdout = "[" + string(listed[i]) + "]"
		}
	}
	if r.stdout != "" {
		for path, values := range leaves(s.T, r.stdout) {
			facts = append(facts, fmt.Sprintf("%s %T", path, values[0]))
		}
	}
	s.T.Logf("tideline %s: %d %s%s", strings.Join(args, " "), r.code, r.stdout, r.stderr)
	return facts
}

// do runs a command once. The code is the release's, which keeps the story on its path.
func (s *session) do(code int, args ...string) { s.T.Helper(); s.command(code, false, args) }

// look is do for a command that changes nothing.
func (s *session) look(code int, args ...string) { s.T.Helper(); s.command(code, true, args) }

func (s *session) command(code int, repeatable bool, args []string) {
	s.T.Helper()
	want := fmt.Sprint("exit code ", code)
	s.step("tideline "+strings.Join(args, " "), repeatable, func() (facts []string) {
		s.Until("the release's "+args[0]+" gives "+want, func() bool {
			facts = s.facts(args)
			return facts[0] == want || !s.recording || !repeatable
		})
		require.True(s.T, facts[0] == want || !s.recording, "the release's %v gave %s", args, facts[0])
		return facts
	})
}

var (
	metricType  = regexp.MustCompile(`(?m)^# TYPE (tideline_.*)$`)
	metricLabel = regexp.MustCompile(`(\w+)="`)
)

// scrape gives each metric with its type, and with each of its labels.
func (s *session) scrape() []string {
	response, err := http.Get("http://" + s.metrics + "/metrics")
	require.NoError(s.T, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(s.T, err)
	facts := captures(metricType, string(body))
	for line := range strings.Lines(string(body)) {
		if name, labels, _ := strings.Cut(line, "{"); strings.HasPrefix(name, "tideline_") {
			for _, label := range captures(metricLabel, labels) {
				facts = append(facts, name+" by "+label)
			}
		}
	}
	slices.Sort(facts)
	return slices.Compact(facts)
}

// The exit codes of the release's docs/cli.md.
const (
	done = iota
	failed
	badInput
	unhealthy
	notFound
)

func TestMendingAHeldKeyPrintsWhatTheReleaseDid(t *testing.T) {
	testbed.LongIf(t, true)
	compareSessions(t, func(s *session) {
		s.do(done, "version")
		s.do(done, "init", "new.yaml")
		s.do(badInput, "init", "new.yaml")
		s.do(badInput, "start", "missing.yaml")
		s.do(badInput, "status", "--no-such-flag")
		s.look(notFound, "status", "missing")
		s.look(done, "check", s.File())

		s.Sink.Refuse(http.StatusUnprocessableEntity, isItem(1))
		for n := range 3 {
			s.set(s.source, 1, n)
		}
		s.set(s.source, 2, 1)
		s.do(done, "start", s.File())
		s.do(failed, "start", s.File())
		held := s.UntilStatus("item 1 is held", func(status protocol.Status) bool {
			return status.HeldKeys == 1 && status.QueuedChanges == 3 && len(s.Sink.Changes()) == 1
		}).Held[0]
		s.look(unhealthy, "status", s.Name)
		s.look(done, "list")
		s.look(done, "partitions", s.Name, "--all")
		s.look(done, "keys", s.Name)
		s.look(done, "keys", "find", s.Name, "items", "1")
		s.look(notFound, "keys", "find", s.Name, "nothing", "1")
		s.look(done, "keys", "show", s.Name, held.WorkflowID)
		s.look(done, "apply", s.File(), "--dry-run")
		s.do(unhealthy, "keys", "retry", s.Name, "--all")
		s.do(done, "keys", "skip", s.Name, "--all")
		s.step("the metrics", true, func() []string {
			facts := s.scrape()
			require.True(s.T, !s.recording || len(facts) > 40, "the release has only %q", facts)
			return facts
		})
		s.mendDeadLetters()
	})
}

func (s *session) mendDeadLetters() {
	s.look(done, "dead-letters", s.Name)
	id := leaves(s.T, s.tideline("dead-letters", s.Name).stdout)["[].id"]
	require.Len(s.T, id, 1)
	s.look(done, "dead-letters", "show", s.Name, fmt.Sprint(id[0]))
	s.look(notFound, "dead-letters", "show", s.Name, "nothing")
	s.UntilStatus("item 1 is held again", func(status protocol.Status) bool {
		return status.HeldKeys == 1 && status.DeadLetters == 1
	})
	s.do(done, "dead-letters", "redrive", s.Name, "--all")
	s.do(done, "keys", "skip", s.Name, "--all")
	s.do(badInput, "dead-letters", "purge", s.Name, "--all")
	s.do(done, "dead-letters", "purge", s.Name, "--all", "--yes")
}

func TestKeepingAReplicaPrintsWhatTheReleaseDid(t *testing.T) {
	testbed.LongIf(t, true)
	compareSessions(t, func(s *session) {
		name, err := s.Spanner.CreateDatabase(s.T.Context(), s.Name+"-replica", schema.GoogleSQL)
		require.NoError(s.T, err)
		replica, err := s.Spanner.Client(s.T.Context(), name)
		require.NoError(s.T, err)
		defer replica.Close()
		s.Settings.Sink = tideline.SinkConfig{Type: "spanner", Database: name}
		first, last := s.set(s.source, 1, 1), s.set(s.source, 2, 1)
		s.do(done, "start", s.File())
		s.UntilStatus("the rows are there", func(status protocol.Status) bool { return status.Watermark.After(last) })
		s.look(done, "status", s.Name)
		s.look(done, "verify", s.Name)
		s.set(replica, 1, 7)
		s.look(unhealthy, "verify", s.Name)
		s.do(done, "verify", s.Name, "--repair")
		s.do(done, "backfill", s.Name, "items")

		s.do(done, "pause", s.Name)
		s.look(unhealthy, "status", s.Name)
		s.do(done, "resume", s.Name)
		s.do(failed, "delete", s.Name, "--yes")
		s.do(done, "stop", s.Name)
		s.do(failed, "pause", s.Name)
		s.do(done, "rewind", s.Name, "--to", first.Format(time.RFC3339Nano))
		s.EndAt(last)
		s.do(done, "start", s.File(), "--wait")
		s.look(done, "status", s.Name)
		s.do(badInput, "delete", s.Name)
		s.do(done, "delete", s.Name, "--yes")
	})
}
