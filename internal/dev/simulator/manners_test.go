package simulator_test

import (
	"context"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	sim "github.com/tideline-cdc/tideline/internal/dev/simulator"
)

func TestPastRangeHasHeartbeatsOnlyOnRequest(t *testing.T) {
	tl := sim.New(
		sim.Config{Start: time.Now().Add(-72 * time.Hour).Truncate(time.Second), Retention: 96 * time.Hour},
		"P",
	)
	tl.Commit(tl.At(150), notes.Insert("P", sim.Row{"id": 1}))
	tl.Split(tl.At(250), "P", "A")
	r := serve(t, tl)
	require.Equal(t, []string{"data", "children"}, kindsOf(r.read("P", tl.At(0), noEnd)))
	require.Empty(t, r.read("A", tl.At(250), tl.At(86400)))

	r.SetPastHeartbeats(time.Minute)
	records := r.read("P", tl.At(0), noEnd)
	require.Equal(t, []string{"heartbeat", "heartbeat", "data", "heartbeat", "children"}, kindsOf(records))
	require.Equal(t, tl.At(210), records[3].Timestamp)
}

func TestRecordsComePackedOrOneAMessage(t *testing.T) {
	tl := fiveRows(sim.Config{})
	r := serve(t, tl)
	packed, _, _ := drain(r.bare("P", tl.At(0), tl.At(5)))
	require.Len(t, packed, 1)
	r.SetOneRecordAMessage(true)
	single, values, _ := drain(r.bare("P", tl.At(0), tl.At(5)))
	require.Equal(t, []int{5, 5}, []int{len(single), values})

	r.Inject(sim.Fault{Kind: sim.Cut, After: 2})
	require.Len(t, r.read("P", tl.At(0), tl.At(5)), 5, "Google's client resumes from the second message's token")

	r.PoseAsEmulator()
	single, _, _ = drain(r.bare("P", tl.At(0), tl.At(5)))
	require.Contains(t, string(single[4].GetResumeToken()), "on_emulator")
}

func TestCutCarriesItsTextAndRetryInfo(t *testing.T) {
	tl := fiveRows(sim.Config{})
	r := serve(t, tl)
	r.Inject(sim.Fault{Kind: sim.Cut, Code: codes.ResourceExhausted, Message: "busy", RetryAfter: 3 * time.Second})
	_, _, end := drain(r.bare("P", tl.At(0), tl.At(5)))
	require.Equal(t, "busy", status.Convert(end).Message())
	delay, ok := spanner.ExtractRetryDelay(end)
	require.True(t, ok)
	require.Equal(t, 3*time.Second, delay)
}

func TestSlowStartDelaysOnlyItsPartitionsFirstResponse(t *testing.T) {
	tl := fiveRows(sim.Config{})
	r := serve(t, tl)
	r.SlowStart("P", 50*time.Millisecond)
	r.SlowStart("another", time.Hour)
	require.Len(t, r.read("P", tl.At(0), tl.At(5)), 5)
	require.GreaterOrEqual(t, r.Sent()["P"].First.Sub(r.Queries("P")[0].Opened), 50*time.Millisecond)
}

func TestOnlySessionsThatWereInUseExpire(t *testing.T) {
	tl := fiveRows(sim.Config{})
	r := serve(t, tl)
	_, values, _ := drain(r.bare("P", tl.At(0), tl.At(5)))
	require.Equal(t, 5, values)
	r.ExpireSessions("it is gone")
	_, _, end := drain(r.bare("P", tl.At(0), tl.At(5)))
	require.Equal(t, status.Error(codes.NotFound, "it is gone").Error(), end.Error())
	require.Len(t, r.read("P", tl.At(0), tl.At(5)), 5)
}

func TestConnectionTakesAHundredQueriesAtOnce(t *testing.T) {
	tl := generate(t, sim.Workload{Partitions: 101})
	r := serve(t, tl)
	partitions := tl.Partitions()
	for _, p := range partitions[1:] {
		_, err := r.bare(p.Token, p.Start, noEnd).Recv()
		require.NoError(t, err)
	}
	ctx, cancel := context.WithTimeout(r.ctx, 200*time.Millisecond)
	defer cancel()
	_, err := spannerpb.NewSpannerClient(r.conn).
		ExecuteStreamingSql(ctx, r.request(partitions[0].Token, partitions[0].Start, noEnd))
	require.Equal(t, codes.DeadlineExceeded, status.Code(err))
	require.Empty(t, r.Queries(partitions[0].Token))
}
