package emulator_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"
	"go.temporal.io/sdk/temporal"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/schema"
)

func TestHotKeysKeepTheirOrderThroughSplitsAndMerges(t *testing.T) {
	inBothSettings(t, googleSQL, postgreSQL, func(_ *testing.T, s *shop) {
		s.StartWorker()
		s.Start()
		s.writeThroughChurn(10)
		s.requireSinkCatchesUp()
	})
}

func TestAStopAndRestartLosesAndRepeatsNothing(t *testing.T) {
	inBothSettings(t, postgreSQL, googleSQL, func(t *testing.T, s *shop) {
		testbed.LongIf(t, s.Settings.Sequencing == auto)
		s.StartWorker()
		s.Start()
		s.writeUntil("delivery has begun", func() bool { return len(s.Sink.Changes()) > 0 })

		require.NoError(t, s.Client.CancelWorkflow(t.Context(), s.Name, ""))
		err := s.writeDuring("the pipeline has stopped", func() error {
			_, err := s.Result()
			return err
		})
		require.True(t, temporal.IsCanceledError(err), "the pipeline ended with: %v", err)
		s.UntilAllWorkflowsClose()
		for range 10 {
			s.write()
		}
		require.Less(t, len(s.Sink.Changes()), s.count)

		s.Settings.Source.Start = tideline.Moment{Relative: true} // the stored position wins over "now"
		s.EndAt(s.last)
		s.Start()
		require.EqualValues(t, s.count, s.Complete().Changes)
		s.requireExactly(s.Sink.Changes())
	})
}

func TestAWorkerThatGetsSIGTERMRepeatsNothing(t *testing.T) {
	inBothSettings(t, googleSQL, postgreSQL, func(t *testing.T, s *shop) {
		testbed.LongIf(t, s.Settings.Sequencing == auto)
		first := s.StartWorker()
		s.Start()
		s.writeUntil("delivery has begun", func() bool { return len(s.Sink.Changes()) > 10 })

		require.NoError(t, s.writeDuring("the worker has exited", first.Stop))
		s.write()
		s.StartWorker()

		s.requireSinkCatchesUp()
	})
}

func TestTwoWorkersShareOneFile(t *testing.T) {
	inBothSettings(t, postgreSQL, googleSQL, func(t *testing.T, s *shop) {
		testbed.LongIf(t, s.Settings.Sequencing == auto)
		s.Settings.Sink = tideline.SinkConfig{Type: "jsonl", Path: "out.jsonl"}
		s.StartWorker()
		s.StartWorker()
		s.Start()
		s.writeThroughChurn(8)
		s.UntilWatermarkPasses(s.last)
		s.requireExactly(readLines(s.Bed, "out.jsonl"))
	})
}

func TestACompletedPipelineGoesOnToALaterEnd(t *testing.T) {
	inBothSettings(t, postgreSQL, googleSQL, func(t *testing.T, s *shop) {
		testbed.LongIf(t, s.Settings.Sequencing == auto)
		s.write()
		firstEnd, firstCount := s.last, s.count
		s.write()
		s.EndAt(firstEnd)
		summary := s.Run()
		require.Len(t, s.Sink.Changes(), firstCount, "the end is inclusive, and exact")
		require.Equal(t, firstEnd.Add(time.Nanosecond).UTC(), summary.Watermark.UTC())

		s.Start()
		require.Equal(t, summary, s.Complete(), "the same end again changes nothing")

		s.write()
		s.EndAt(s.last)
		s.Start()
		require.EqualValues(t, s.count, s.Complete().Changes)
		s.requireExactly(s.Sink.Changes())
	})
}

func TestTidelinesOwnTablesAreNeverDelivered(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	s := newShop(t, googleSQL, auto)
	s.Settings.Metadata.Database = s.Source
	s.Metadata = s.Source
	s.StartWorker()
	s.Start()
	s.writeUntil("delivery has begun", func() bool { return len(s.Sink.Changes()) > 0 })
	s.write() // after rows of the queue and of the partitions were written

	s.requireSinkCatchesUp()
}

// The row is inserted, has one column updated, has it set to NULL, and is deleted.
var captured = map[string][]string{
	"OLD_AND_NEW_VALUES": {
		`insert new={"n":"1","note":"kept"} old=`, `update partial new={"n":"2"} old={"n":"1"}`,
		`update partial new={"n":null} old={"n":"2"}`, `delete new= old={"n":null,"note":"kept"}`,
	},
	"NEW_VALUES": {
		`insert new={"n":"1","note":"kept"} old=`, `update partial new={"n":"2"} old=`,
		`update partial new={"n":null} old=`, `delete new= old=`,
	},
	"NEW_ROW": {
		`insert new={"n":"1","note":"kept"} old=`, `update new={"n":"2","note":"kept"} old=`,
		`update new={"n":null,"note":"kept"} old=`, `delete new= old=`,
	},
	"NEW_ROW_AND_OLD_VALUES": {
		`insert new={"n":"1","note":"kept"} old=`, `update new={"n":"2","note":"kept"} old={"n":"1"}`,
		`update new={"n":null,"note":"kept"} old={"n":"2"}`, `delete new= old={"n":null,"note":"kept"}`,
	},
}

func TestEachCaptureTypeKeepsAbsentApartFromNULL(t *testing.T) {
	t.Parallel()
	for dialect, keyword := range map[schema.Dialect]string{googleSQL: "OPTIONS", postgreSQL: "WITH"} {
		t.Run(string(dialect), func(t *testing.T) {
			testbed.LongIf(t, dialect != googleSQL)
			t.Parallel()
			b := testbed.New(t, express)
			var ddl []string
			var steps [4][]*spanner.Mutation
			for capture := range captured {
				table := strings.ToLower(capture) + "_items" // at most three streams may watch one table
				ddl = append(ddl, strings.Replace(itemsDDL[dialect], "items", table, 1),
					fmt.Sprintf("CREATE CHANGE STREAM %s FOR %s %s (value_capture_type = '%s')",
						strings.ToLower(capture), table, keyword, capture))
				steps[0] = append(steps[0], spanner.Insert(table, []string{"id", "n", "note"}, []any{1, 1, "kept"}))
				steps[1] = append(steps[1], spanner.Update(table, []string{"id", "n"}, []any{1, 2}))
				steps[2] = append(steps[2], spanner.Update(table, []string{"id", "n"}, []any{1, spanner.NullInt64{}}))
				steps[3] = append(steps[3], spanner.Delete(table, spanner.Key{1}))
			}
			db := b.CreateSource(dialect, ddl...)
			for _, mutations := range steps {
				at, err := db.Apply(t.Context(), mutations)
				require.NoError(t, err)
				b.EndAt(at)
			}
			b.StartWorker()
			waits := make(map[string]func() error)
			for capture := range captured {
				b.Settings.Source.Stream = capture
				b.Settings.Sink = tideline.SinkConfig{Type: "jsonl", Path: capture}
				waits[capture] = launch(b, capture, fileOf(t, b.Settings))
			}
			for capture, want := range captured {
				require.NoError(t, waits[capture](), capture)
				require.Equal(t, want, images(readLines(b, capture)), capture)
			}
		})
	}
}

func images(changes []tideline.Change) (lines []string) {
	for _, c := range changes {
		op := string(c.Op)
		if c.Partial {
			op += " partial"
		}
		lines = append(lines, fmt.Sprintf("%s new=%s old=%s", op, c.New, c.Old))
	}
	return lines
}
