package simulator_test

import (
	"errors"
	"io"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	sim "github.com/tideline-cdc/tideline/internal/dev/simulator"
)

var noEnd time.Time

func TestStartAndEndAreInclusive(t *testing.T) {
	eachForm(t, func(t *testing.T, config sim.Config) {
		tl := fiveRows(config)
		r := serve(t, tl)
		require.Len(t, r.read("P", tl.At(2), tl.At(4)), 3)
		require.Len(t, r.read("P", tl.At(2).Add(1), tl.At(4).Add(-1)), 1)
		require.Empty(t, r.read("P", tl.At(6), tl.At(7)))
	})
}

func TestRootListsThePartitionsLiveAtItsStart(t *testing.T) {
	for _, dialect := range []sim.Dialect{sim.GoogleSQL, sim.PostgreSQL} {
		tl := sim.New(sim.Config{Dialect: dialect, GroupChildren: true, NullParents: true}, "A", "B")
		tl.Merge(tl.At(20), "C", "A", "B")
		r := serve(t, tl)
		early := r.read(sim.Root, tl.At(-5), noEnd)
		require.Len(t, early, 1)
		require.Equal(t, []child{{"A", []*string{nil}}, {"B", []*string{nil}}}, early[0].Children)
		require.Equal(t, tl.At(0), early[0].Start.UTC())
		require.Equal(t, []child{{"C", []*string{nil}}}, r.read(sim.Root, tl.At(20), noEnd)[0].Children)
		for _, parent := range []string{"A", "B"} {
			require.Equal(
				t,
				[]child{{"C", []*string{new("A"), new("B")}}},
				r.read(parent, tl.At(20), noEnd)[0].Children,
			)
		}
	}
}

func TestMutablePartitionsGetTheirKeysByEvents(t *testing.T) {
	tl := sim.New(sim.Config{Mutable: true}, "P")
	tl.Split(tl.At(1), "P", "A", "B")
	tl.Swap(tl.At(2), "A", "B")
	tl.Start(tl.At(3), "B", "C")
	tl.Move(tl.At(4), "B", "C")
	tl.End(tl.At(5), "B")
	all := serve(t, tl).readAll(tl.At(0))
	require.Equal(t, []string{"children", "children", "event", "end"}, kindsOf(all["P"]))
	require.Equal(t, []string{"event", "event", "event", "children", "event", "end"}, kindsOf(all["B"]))
	require.Equal(t, [][]string{{"P"}, {"B"}, {"B"}}, [][]string{all["A"][0].In, all["A"][1].In, all["A"][2].Out})
	require.Equal(t, []record{{Kind: "event", Commit: tl.At(4), Sequence: "00000000", In: []string{"B"}}}, all["C"])
}

func TestLiveQueryFollowsTheClock(t *testing.T) {
	tl := fiveRows(sim.Config{})
	next := serve(t, tl).open("P", tl.At(5), noEnd)
	require.Equal(t, "data", next().Kind)
	first, second := next(), next()
	require.Equal(t, []string{"heartbeat", "heartbeat"}, kindsOf([]record{first, second}))
	require.GreaterOrEqual(t, second.Timestamp.Sub(first.Timestamp), time.Second)

	future := tl.Commit(time.Now().Add(2*time.Second).Truncate(time.Microsecond), notes.Insert("P", sim.Row{"id": 7}))
	now := tl.Commit(sim.Now, notes.Insert("P", sim.Row{"id": 6}))
	closed := second.Timestamp
	for _, want := range []time.Time{now, future} {
		rec := next()
		for ; rec.Kind == "heartbeat"; rec = next() {
			closed = rec.Timestamp
		}
		require.Equal(t, want, rec.Commit)
		require.True(t, rec.Commit.After(closed))
		require.False(t, time.Now().Before(rec.Commit))
	}
}

func TestCommitAtNowIsNeverBehindAQueryThatEnded(t *testing.T) {
	tl := fiveRows(sim.Config{})
	r := serve(t, tl)
	const commits = 300
	go func() {
		for i := range commits {
			tl.Commit(sim.Now, notes.Insert("P", sim.Row{"id": 10 + i}))
			time.Sleep(100 * time.Microsecond)
		}
	}()
	seen := 0
	for start := tl.At(6); seen < commits; {
		end := time.Now()
		for _, rec := range r.read("P", start, end) {
			seen += len(rec.Mods)
		}
		start = end.Add(1)
	}
	require.Equal(t, commits, seen)
}

func TestArgumentRulesAreEnforced(t *testing.T) {
	tl := sim.New(sim.Config{}, "P")
	tl.Split(tl.At(50), "P", "A", "B")
	r, mutable := serve(t, tl), serve(t, fiveRows(sim.Config{Mutable: true, Dialect: sim.PostgreSQL}))
	with := func(name string, value any) spanner.Statement {
		statement := r.statement("P", tl.At(10), tl.At(20))
		statement.Params[name] = value
		return statement
	}
	check := func(r *reader, statement spanner.Statement, code codes.Code, cause string) {
		t.Helper()
		_, err := r.run(statement)
		require.Equal(t, code, spanner.ErrCode(err), err)
		if code != codes.OK {
			require.ErrorContains(t, err, cause)
		}
	}
	check(r, with("p4", 999), codes.OutOfRange, "heartbeat")
	check(r, with("p4", 300_000), codes.OK, "")
	check(r, with("p4", 300_001), codes.OutOfRange, "heartbeat")
	check(r, with("p1", nil), codes.InvalidArgument, "start_timestamp")
	check(r, with("p2", tl.At(9)), codes.InvalidArgument, "after end_timestamp")
	check(r, with("p3", "nobody"), codes.InvalidArgument, "partition_token")
	check(r, with("p3", "A"), codes.OutOfRange, "invalid for the partition")
	check(r, r.statement("P", tl.At(50).Add(1), noEnd), codes.OutOfRange, "invalid for the partition")
	check(r, r.statement("A", time.Now().Add(time.Hour), noEnd), codes.OutOfRange, "future")
	r.SetRetention(time.Minute)
	check(r, r.statement("A", tl.At(50), noEnd), codes.OutOfRange, sim.StartTooOld)
	check(r, with("p4", 1000), codes.OutOfRange, sim.PartitionExpired)

	start := mutable.Timeline.At(0)
	check(mutable, mutable.statement(sim.Root, start, noEnd), codes.InvalidArgument, "NULL")
	check(mutable, mutable.statement(sim.Root, start, time.Now().Add(30*time.Minute)), codes.OK, "")
	check(mutable, mutable.statement(sim.Root, start, time.Now().Add(35*time.Minute)), codes.OutOfRange, "30m")
	mutable.SetStrictWindow(true)
	check(mutable, mutable.statement(sim.Root, start, start.Add(30*time.Minute)), codes.OK, "")
	check(mutable, mutable.statement(sim.Root, start, start.Add(30*time.Minute+1)), codes.OutOfRange, "30m")
	for _, sql := range []string{r.sql(), "SELECT * FROM spanner.read_json_changes($1, $2, $3, $4, null)"} {
		check(mutable, spanner.Statement{SQL: sql}, codes.InvalidArgument, "read_proto_bytes_changes")
	}
}

func TestPartitionTakesAtMostTwentyReaders(t *testing.T) {
	tl := fiveRows(sim.Config{})
	r := serve(t, tl)
	for range 20 {
		_, err := r.bare("P", tl.At(0), noEnd).Recv()
		require.NoError(t, err)
	}
	_, _, end := drain(r.bare("P", tl.At(0), tl.At(5)))
	require.Equal(t, codes.ResourceExhausted, status.Code(end))

	require.Equal(t, 20, r.Interrupt("P", sim.Cut))
	require.Eventually(t, func() bool {
		_, _, end := drain(r.bare("P", tl.At(0), tl.At(5)))
		return errors.Is(end, io.EOF)
	}, patience, time.Millisecond)
}

func TestLogHoldsEachQuerysArguments(t *testing.T) {
	tl := fiveRows(sim.Config{})
	r := serve(t, tl)
	statement := spanner.Statement{
		SQL:    "SELECT ChangeRecord FROM `READ_changes` (start_timestamp => @from, @to, @token, @beat)",
		Params: map[string]any{"from": tl.At(2), "to": tl.At(3), "token": "P", "beat": 2500},
	}
	low := spannerpb.RequestOptions_PRIORITY_LOW
	require.NoError(t, r.client.Single().QueryWithOptions(r.ctx, statement, spanner.QueryOptions{Priority: low}).
		Do(func(*spanner.Row) error { return nil }))
	q, sent := r.Queries("P")[0], r.Sent()["P"]
	require.Equal(t, []sim.Query{
		{
			Partition: "P",
			Start:     tl.At(2),
			End:       tl.At(3),
			Heartbeat: 2500 * time.Millisecond,
			Priority:  low,
			Role:      "auditor",
			Session:   q.Session,
			Opened:    q.Opened,
			Closed:    q.Closed,
			Records:   2,
		},
	}, r.Queries(sim.AnyPartition))
	require.WithinRange(t, sent.First, q.Opened, sent.Last)
	require.WithinRange(t, sent.Last, sent.First, q.Closed)
}

func TestPartitionModeIsReportedOnlyForMutableStreams(t *testing.T) {
	eachForm(t, func(t *testing.T, config sim.Config) {
		r := serve(t, fiveRows(config))
		ask := func(sql string) (answers []string) {
			sql += map[sim.Dialect]string{sim.GoogleSQL: "@p1", sim.PostgreSQL: "$1"}[config.Dialect]
			require.NoError(
				t,
				r.client.Single().Query(r.ctx, spanner.Statement{SQL: sql, Params: map[string]any{"p1": "changes"}}).
					Do(func(row *spanner.Row) error {
						answers = append(answers, row.ColumnValue(0).GetStringValue())
						return nil
					}),
			)
			return answers
		}
		const from = "SELECT option_value FROM information_schema.change_stream_options WHERE option_name = "
		require.Equal(
			t,
			map[bool][]string{true: {"MUTABLE_KEY_RANGE"}}[config.Mutable],
			ask(from+"'partition_mode' AND change_stream_name = "),
		)
		require.Equal(t, []string{"OLD_AND_NEW_VALUES"}, ask(from+"'value_capture_type' AND change_stream_name = "))
	})
}

func TestThousandPartitionsAreLiveAtOnce(t *testing.T) {
	tl := generate(t, sim.Workload{Partitions: 1000})
	r := serve(t, tl)
	for i, p := range tl.Partitions() {
		if i%100 == 0 {
			r.connect()
		}
		heartbeat, err := r.bare(p.Token, p.Start, noEnd).Recv()
		require.NoError(t, err)
		require.Len(t, heartbeat.GetValues(), 1)
	}
	require.Equal(t, 1000, r.Interrupt(sim.AnyPartition, sim.CloseOK))
}

func TestLargestTransactionIsServedAsManyRecords(t *testing.T) {
	const records, recordBytes = 400, 256 << 10
	tl, note := sim.New(sim.Config{}, "P"), strings.Repeat("x", recordBytes)
	transaction := make([]sim.Record, records)
	for i := range transaction {
		transaction[i] = notes.Insert("P", sim.Row{"id": i, "note": note})
	}
	at := tl.Commit(tl.At(1), transaction...)
	r, size := serve(t, tl), 0
	require.NoError(t, r.discard(r.request("P", at, at), &size))
	require.Greater(t, size, 100<<20)
	require.Equal(t, records, r.Queries("P")[0].Records)
}
