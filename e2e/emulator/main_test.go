// Package emulator_test runs pipelines on the change streams of Google's
// emulator, whose partitions split or merge every second.
package emulator_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"
	"go.temporal.io/sdk/client"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/control/status"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/schema"
)

func TestMain(m *testing.M) {
	testbed.Main(m, testbed.Options{Spanner: devstack.SpannerOptions{ChurnEvery: time.Second}})
}

const (
	googleSQL  = schema.GoogleSQL
	postgreSQL = schema.PostgreSQL
	auto       = tideline.SequencingAuto
	express    = tideline.SequencingExpress

	hotKeys = 4
)

var itemsDDL = map[schema.Dialect]string{
	googleSQL:  "CREATE TABLE items (id INT64 NOT NULL, n INT64, note STRING(MAX)) PRIMARY KEY (id)",
	postgreSQL: "CREATE TABLE items (id bigint NOT NULL PRIMARY KEY, n bigint, note text)",
}

// A shop is a bed whose source has one table, with a record of what was written to it.
type shop struct {
	*testbed.Bed
	db     *spanner.Client
	random *rand.Rand
	exists [hotKeys]bool
	// written has each key's changes in commit order, as describe spells them.
	written map[string][]string
	count   int
	last    time.Time
}

func newShop(t *testing.T, dialect schema.Dialect, sequencing tideline.Sequencing) *shop {
	b := testbed.New(t, sequencing)
	return &shop{
		Bed: b, db: b.CreateSource(dialect, itemsDDL[dialect], "CREATE CHANGE STREAM changes FOR ALL"),
		random: rand.New(rand.NewPCG(1, 2)), written: make(map[string][]string),
	}
}

// inBothSettings gives each of two settings one of the dialects. `workflow` cannot keep up with
// a generation of partitions each second, as each takes a round of the detector.
func inBothSettings(t *testing.T, ofAuto, ofExpress schema.Dialect, test func(*testing.T, *shop)) {
	t.Parallel()
	for sequencing, dialect := range map[tideline.Sequencing]schema.Dialect{
		auto:    ofAuto,
		express: ofExpress,
	} {
		t.Run(fmt.Sprint(sequencing, " ", dialect), func(t *testing.T) {
			t.Parallel()
			test(t, newShop(t, dialect, sequencing))
		})
	}
}

func describe(op tideline.Op, n []byte, at time.Time) string {
	return fmt.Sprintf("%s %s at %s", op, n, at.UTC().Format(time.RFC3339Nano))
}

// write commits a transaction that changes two of the hot keys.
func (s *shop) write() {
	s.T.Helper()
	ids := s.random.Perm(hotKeys)[:2]
	ops, values := make([]tideline.Op, len(ids)), make([][]byte, len(ids))
	var mutations []*spanner.Mutation
	for i, id := range ids {
		s.count++
		mutation := spanner.InsertOrUpdate("items", []string{"id", "n"}, []any{id, s.count})
		ops[i], values[i] = tideline.Update, fmt.Appendf(nil, `"%d"`, s.count)
		if !s.exists[id] {
			ops[i] = tideline.Insert
		} else if s.random.IntN(6) == 0 {
			ops[i] = tideline.Delete
			values[i] = nil
			mutation = spanner.Delete("items", spanner.Key{id})
		}
		s.exists[id], mutations = ops[i] != tideline.Delete, append(mutations, mutation)
	}
	var err error
	s.last, err = s.db.Apply(s.T.Context(), mutations)
	require.NoError(s.T, err)
	for i, id := range ids {
		key := fmt.Sprintf(`items{"id":"%d"}`, id)
		s.written[key] = append(s.written[key], describe(ops[i], values[i], s.last))
	}
}

// writeUntil keeps the source busy until the condition holds.
func (s *shop) writeUntil(what string, condition func() bool) {
	s.T.Helper()
	s.Until(what, func() bool {
		s.write()
		s.write()
		return condition()
	})
}

// writeThroughChurn writes until the pipeline has finished n more partitions.
func (s *shop) writeThroughChurn(n int) {
	s.T.Helper()
	finished := func() int {
		survey, err := s.Store().Survey(s.T.Context(), s.Name)
		if err != nil { // not begun yet
			return 0
		}
		return int(status.Of(survey).Partitions.Finished)
	}
	goal := finished() + n
	s.writeUntil("partitions have split and merged", func() bool { return finished() >= goal })
}

// writeDuring writes while act runs, and returns its error.
func (s *shop) writeDuring(what string, act func() error) error {
	s.T.Helper()
	done := make(chan error, 1)
	go func() { done <- act() }()
	s.writeUntil(what, func() bool { return len(done) > 0 })
	return <-done
}

// requireExactly fails if anything was lost, repeated, reordered or altered.
func (s *shop) requireExactly(delivered []tideline.Change) {
	s.T.Helper()
	got, ids := make(map[string][]string), make(map[string]bool)
	for _, c := range delivered {
		n, _ := c.New.Get("n")
		key := c.Table + c.Key.String()
		got[key], ids[c.ID] = append(got[key], describe(c.Op, n, c.CommitTime)), true
	}
	require.NotZero(s.T, s.count)
	require.Equal(s.T, s.written, got)
	require.Len(s.T, ids, s.count, "distinct change IDs")
	require.Zero(s.T, s.Sink.Overlaps(), "keys that had two writes in flight")
}

// requireSinkCatchesUp checks the webhook at the moment the watermark vouches for it.
func (s *shop) requireSinkCatchesUp() {
	s.T.Helper()
	s.UntilWatermarkPasses(s.last)
	s.requireExactly(s.Sink.Changes())
}

func readLines(b *testbed.Bed, file string) (changes []tideline.Change) {
	b.T.Helper()
	text, err := os.ReadFile(filepath.Join(b.Dir, file))
	require.NoError(b.T, err)
	for line := range bytes.Lines(text) {
		var c tideline.Change
		require.NoError(b.T, json.Unmarshal(line, &c))
		changes = append(changes, c)
	}
	return changes
}

// launch starts a further pipeline on the bed's workers, and returns a wait for its end.
func launch(b *testbed.Bed, name string, file json.RawMessage) (wait func() error) {
	b.T.Helper()
	options := client.StartWorkflowOptions{ID: b.Name + "-" + strings.ReplaceAll(name, " ", "-"), TaskQueue: b.Name}
	run, err := b.Client.ExecuteWorkflow(b.T.Context(), options, protocol.DetectPartitions, file)
	require.NoError(b.T, err)
	return func() error {
		ctx, cancel := context.WithTimeout(b.T.Context(), testbed.Patience)
		defer cancel()
		return run.Get(ctx, nil)
	}
}

func fileOf(t *testing.T, settings tideline.Pipeline) json.RawMessage {
	file, err := json.Marshal(settings)
	require.NoError(t, err)
	return file
}
