package replica_test

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/replica/verify"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// The documented exit codes.
const differs, unchecked = 3, 5

func (s *shop) verify(flags ...string) (stdout, stderr string, code int) {
	s.T.Helper()
	path, err := testbed.Binary(s.T.Context(), "./starter")
	require.NoError(s.T, err)
	ctx, cancel := context.WithTimeout(s.T.Context(), testbed.Patience)
	defer cancel()
	command := exec.CommandContext(ctx, path, append([]string{"verify", s.Name}, flags...)...)
	var out, errs strings.Builder
	command.Env = append(os.Environ(), s.Env()...)
	command.Stdout = &out
	command.Stderr = &errs
	err = command.Run()
	if command.ProcessState == nil {
		require.NoError(s.T, err)
	}
	return out.String(), errs.String(), command.ProcessState.ExitCode()
}

// requireVerify checks the exit code and all findings, each as kind, id, columns and outcome.
func (s *shop) requireVerify(code int, findings []string, flags ...string) verify.Summary {
	s.T.Helper()
	stdout, stderr, got := s.verify(append(flags, "--json")...)
	require.Equal(s.T, code, got, stdout+stderr)
	var report struct {
		verify.Summary
		Findings []verify.Finding
		Complete bool
	}
	require.NoError(s.T, json.Unmarshal([]byte(stdout), &report), stdout)
	require.True(s.T, report.Complete)
	var found []string
	for _, f := range report.Findings {
		id, _ := f.Key.Get("id")
		words := append([]string{string(f.Kind), f.Table + "/" + strings.Trim(string(id), `"`)}, f.Columns...)
		if f.Repaired {
			words = append(words, "repaired")
		}
		if cause, _, _ := strings.Cut(f.Reason, ":"); cause != "" {
			words = append(words, "("+strings.TrimRight(cause, "0123456789-T ")+")")
		}
		found = append(found, strings.Join(words, " "))
	}
	require.ElementsMatch(s.T, findings, found)
	return report.Summary
}

func (s *shop) requireRefusal(code int, text string, flags ...string) {
	s.T.Helper()
	stdout, stderr, got := s.verify(flags...)
	require.Equal(s.T, code, got, stderr)
	require.Contains(s.T, stderr, text)
	require.Empty(s.T, stdout)
}

func TestVerifyFindsAndRepairsExactlyTheDamageUnderLoad(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		dialect    schema.Dialect
		sequencing tideline.Sequencing
		sink       func(*shop) target
	}{
		"spanner":   {googleSQL, express, intoSpanner},
		"postgres":  {postgreSQL, tideline.SequencingAuto, intoPostgres},
		"bigtable":  {postgreSQL, express, intoBigtable},
		"firestore": {googleSQL, express, intoFirestore},
	} {
		t.Run(name, func(t *testing.T) {
			testbed.LongIf(t, name != "postgres")
			t.Parallel()
			s := newShop(t, c.dialect, c.sequencing, 60, "items")
			replica := c.sink(s)
			stop := s.load()
			s.StartWorker()
			s.Start()
			s.untilSurvey("the pipeline has begun", func(*metadata.Survey) bool { return true })
			require.Greater(t, s.requireVerify(0, nil).Rows, int64(50), "it waits for the snapshot")

			require.NoError(t, replica.remove(20))
			require.NoError(t, replica.name(1000, "planted"))
			require.NoError(t, replica.name(30, "damaged"))
			require.NoError(t, replica.name(hot, "damaged"))
			damage := []string{
				"missing items/20",
				"extra items/1000",
				"differing items/30 name",
				fmt.Sprintf("differing items/%d name", hot),
			}
			s.requireVerify(differs, damage)

			for i := range damage {
				damage[i] += " repaired"
			}
			s.requireVerify(0, damage, "--repair")
			s.requireVerify(0, nil)

			commits := stop()
			s.UntilWatermarkPasses(commits[len(commits)-1])
			s.requireSameNames(replica)
		})
	}
}

func TestAPartialUpdateBringsTheMissingRowAndVerifyComparesAtTheEnd(t *testing.T) {
	t.Parallel()
	s := newShop(t, postgreSQL, express, 2, "items", "others")
	replica := intoSpanner(s)
	at := s.apply(restock("items", 1, 5))
	s.Settings.Source.Snapshot, s.Settings.Source.Start.Time = false, at
	s.EndAt(at)
	s.Run()
	names, err := replica.names()
	require.NoError(t, err)
	require.Equal(t, map[string]string{"1": "item"}, names)

	s.apply(restock("items", 1, 6), put("items", 2, "after the end", 0))

	stdout, _, code := s.verify("--table", "ITEMS")
	require.Equal(t, differs, code)
	require.Regexp(t, `^missing    items \{"id":"0"\}\n\w+: compared 2 rows in 1 table as of \S+; 1 missing\n$`, stdout)
	s.requireRefusal(2, `no table "item"; it delivers items, others`, "--table", "item")
	s.requireRefusal(1, "only a running pipeline can repair", "--repair")
}

func TestVerifySaysWhichRowsItCannotCheckAndChecksTheOthers(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	s := newShop(t, googleSQL, express, 10, "items")
	replica := intoPostgres(s)
	worker := s.StartWorker()
	s.Start()
	s.untilStreaming()
	s.apply(put("items", 1, "PostgreSQL refuses \x00", 0))
	s.untilOneKeyIsHeld(1)
	const held = "unchecked items/1 (its key is held)"
	s.requireVerify(unchecked, []string{held})

	require.NoError(t, replica.remove(2))
	s.requireVerify(unchecked, []string{held, "missing items/2 repaired"}, "--repair")

	worker.Freeze()
	s.apply(restock("items", 3, 1))
	s.requireVerify(unchecked, []string{held, "unchecked items/3 (timed out with the pipeline at)"}, "--timeout", "3s")
	worker.Thaw()

	s.Signal(s.Name, protocol.SignalPause)
	s.untilSurvey("reading has paused", func(survey *metadata.Survey) bool {
		leased := false
		for _, p := range survey.Partitions {
			leased = leased || p.Lease != 0 && p.State != metadata.Finished
		}
		return survey.Pipeline.State == metadata.Paused && !leased
	})
	s.apply(restock("items", 3, 0), spanner.Delete("items", spanner.Key{4}))
	stdout, _, code := s.verify()
	require.Equal(t, unchecked, code)
	require.Contains(t, stdout, `unchecked  items {"id":"4"}  (the pipeline is paused)`)

	// Terminated, its stored state still says that it is paused.
	require.NoError(t, s.Client.TerminateWorkflow(t.Context(), s.Name, "", "test"))
	require.NoError(t, replica.name(5, "damaged"))
	require.NotZero(t, s.requireVerify(differs, []string{held, "differing items/5 name"}).AsOf)
}
