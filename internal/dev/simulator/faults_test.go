package simulator_test

import (
	"io"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	sim "github.com/tideline-cdc/tideline/internal/dev/simulator"
)

func TestScriptedFaultEndsOnlyItsQuery(t *testing.T) {
	tl := fiveRows(sim.Config{})
	r := serve(t, tl)
	for kind, code := range map[sim.FaultKind]codes.Code{
		sim.Cut: codes.Unavailable, sim.CloseOK: codes.OK, sim.CloseCancelled: codes.Canceled,
	} {
		r.Inject(sim.Fault{Kind: kind, Partition: "P", After: 2, Skip: 1, Times: 2, MidRecord: true})
		require.Len(t, r.read(sim.Root, tl.At(0), noEnd), 1)
		for _, struck := range []bool{false, true, true, false} {
			messages, values, end := drain(r.bare("P", tl.At(0), tl.At(5)))
			require.Equal(t, map[bool]int{true: 2, false: 5}[struck], values)
			if struck && code != codes.OK {
				require.Equal(t, code, status.Code(end))
				require.True(t, messages[len(messages)-1].GetChunkedValue())
			} else {
				require.Equal(t, io.EOF, end)
			}
		}
	}
}

func TestEarlyCloseNeverDividesChildRecords(t *testing.T) {
	tl := fiveRows(sim.Config{})
	tl.Split(tl.At(6), "P", "A", "B", "C")
	r := serve(t, tl)
	for after, want := range map[int]int{5: 5, 6: 8, 7: 8} {
		r.Inject(sim.Fault{Kind: sim.CloseOK, After: after})
		require.Len(t, r.read("P", tl.At(0), noEnd), want)
	}
	r.Inject(sim.Fault{Kind: sim.CloseOK, After: 1})
	require.Len(t, r.read(sim.Root, tl.At(7), noEnd), 3)
}

func TestSilentQuerySendsNothingUntilHealed(t *testing.T) {
	tl := fiveRows(sim.Config{})
	r := serve(t, tl)
	r.Inject(sim.Fault{Kind: sim.Silent})
	call := r.bare("P", tl.At(0), tl.At(5))
	require.Eventually(
		t,
		func() bool { q := r.Queries("P"); return len(q) > 0 && q[0].Fault == sim.Silent },
		patience,
		time.Millisecond,
	)
	require.Len(t, r.read("P", tl.At(0), tl.At(5)), 5)
	require.Zero(t, r.Queries("P")[0].Closed)
	r.Heal()
	messages, _, end := drain(call)
	require.Empty(t, messages)
	require.Equal(t, codes.Unavailable, status.Code(end))
}

func TestHeldPartitionStopsBeforeItsTimeUntilReleased(t *testing.T) {
	tl := fiveRows(sim.Config{})
	r := serve(t, tl)
	release := r.Hold("P", tl.At(3))
	call := r.bare("P", tl.At(0), tl.At(5))
	first, err := call.Recv()
	require.NoError(t, err)
	require.Len(t, first.GetValues(), 2)
	require.Len(t, r.read("P", tl.At(0), tl.At(2)), 2)
	require.Equal(t, 2, r.Queries("P")[0].Records)
	release()
	_, values, end := drain(call)
	require.Equal(t, 3, values)
	require.Equal(t, io.EOF, end)
}

func TestSlowPartitionWaitsBeforeEachRecord(t *testing.T) {
	tl := fiveRows(sim.Config{})
	r := serve(t, tl)
	r.Slow("P", 10*time.Millisecond)
	require.Len(t, r.read("P", tl.At(0), tl.At(5)), 5)
	require.GreaterOrEqual(t, r.Sent()["P"].Last.Sub(r.Sent()["P"].First), 40*time.Millisecond)
}

func TestChaosFollowsItsSeed(t *testing.T) {
	tl := fiveRows(sim.Config{})
	r := serve(t, tl)
	fates := func(chaos sim.Chaos) (kinds []sim.FaultKind) {
		chaos.Cut, chaos.CloseOK, chaos.CloseCancelled, chaos.MaxAfter = 0.25, 0.25, 0.25, 4
		r.Stream = server.Attach(r.Database, tl)
		r.SetChaos(chaos)
		for i := range 30 {
			_, values, _ := drain(r.bare("P", tl.At(0), tl.At(5)))
			kinds = append(kinds, r.Queries("P")[i].Fault)
			require.Equal(t, kinds[i] == "", values == 5)
		}
		return kinds
	}
	first := fates(sim.Chaos{Seed: 1, CloseOKWhenBounded: true})
	require.Subset(t, first, []sim.FaultKind{"", sim.Cut, sim.CloseOK, sim.CloseCancelled})
	require.Equal(t, first, fates(sim.Chaos{Seed: 1, CloseOKWhenBounded: true}))
	require.NotEqual(t, first, fates(sim.Chaos{Seed: 2, CloseOKWhenBounded: true}))
	require.NotContains(t, fates(sim.Chaos{Seed: 1}), sim.CloseOK)
}

func TestProxyCountsAndFailsTheCallsOfOneDatabase(t *testing.T) {
	r, other := serve(t, fiveRows(sim.Config{})), serve(t, fiveRows(sim.Config{}))
	write := func(r *reader, id int, note string) error {
		_, err := r.client.Apply(
			r.ctx,
			[]*spanner.Mutation{spanner.Insert("notes", []string{"id", "note"}, []any{id, note})},
			spanner.ApplyAtLeastOnce(),
		)
		return err
	}
	// Above gRPC's default limit on a message.
	require.NoError(t, write(r, 1, strings.Repeat("€", 2<<20)))
	require.Equal(t, codes.AlreadyExists, spanner.ErrCode(write(r, 1, "")))

	restore := server.Fail(sim.Outage{Database: r.Database, Code: codes.PermissionDenied})
	require.Equal(t, codes.PermissionDenied, spanner.ErrCode(write(r, 2, "")))
	require.NoError(t, write(other, 2, ""))
	restore()
	require.NoError(t, write(r, 2, ""))

	server.Fail(
		sim.Outage{Database: r.Database, Methods: []string{"Commit"}, Code: codes.DataLoss, Times: 1, LoseReply: true},
	)
	row, err := r.client.Single().ReadRow(r.ctx, "notes", spanner.Key{1}, []string{"note"})
	require.NoError(t, err)
	require.Equal(t, 6<<20, len(row.ColumnValue(0).GetStringValue()))
	require.Equal(t, codes.DataLoss, spanner.ErrCode(write(r, 3, "")))
	require.Equal(t, codes.AlreadyExists, spanner.ErrCode(write(r, 3, "")))

	calls := server.Calls(r.Database)
	require.Equal(t, []int{6, 1}, []int{calls["Commit"], calls["StreamingRead"]})
}
