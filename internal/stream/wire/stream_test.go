package wire

import (
	"errors"
	"fmt"
	"io"
	"path"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/tideline-cdc/tideline/internal/stream"
)

func ask(t *testing.T, c *Client, q stream.Query) error {
	_, err := read(t.Context(), c, q, func(stream.Record) {})
	return err
}

func TestASessionThatIsNotFoundIsReplacedWhateverTheWords(t *testing.T) {
	described := must(status.New(codes.NotFound, "gone").WithDetails(&errdetails.ResourceInfo{
		ResourceType: "type.googleapis.com/google.spanner.v1.Session",
	}))
	for refusal, want := range map[error]codes.Code{
		status.Error(codes.NotFound, "Session not found: 1"):    codes.Unavailable,
		status.Error(codes.NotFound, "The session has expired"): codes.Unavailable,
		described.Err(): codes.Unavailable,
		status.Error(codes.NotFound, "Function not found: READ_Session"): codes.NotFound,
	} {
		client := serve(t, stream.Form{}, func(r *spannerpb.ExecuteSqlRequest, _ grpc.ServerStream) error {
			if path.Base(r.GetSession()) == "1" {
				return refusal
			}
			return nil
		})
		require.Equal(t, want, status.Code(ask(t, client, stream.Query{})), refusal)
		require.ErrorIs(t, ask(t, client, stream.Query{}), io.EOF, refusal)
	}
}

func TestASessionIsSharedUntilItIsOld(t *testing.T) {
	used := make(chan string, 1)
	client := serve(t, stream.Form{}, func(r *spannerpb.ExecuteSqlRequest, _ grpc.ServerStream) error {
		used <- path.Base(r.GetSession())
		return nil
	})
	for _, want := range []string{"1", "1", "2", "2"} {
		require.ErrorIs(t, ask(t, client, stream.Query{}), io.EOF)
		require.Equal(t, want, <-used)
		s := client.session.Load()
		s.created = s.created.Add(-84 * time.Hour)
	}
}

func TestPatienceLastsUntilTheFirstRecord(t *testing.T) {
	const slack = 20 * time.Millisecond
	client := serve(t, stream.Form{}, func(_ *spannerpb.ExecuteSqlRequest, call grpc.ServerStream) error {
		err := call.SendMsg(anyForm.message())
		time.Sleep(10 * slack)
		err = errors.Join(err, call.SendMsg(heartbeatAt(commitTime)))
		<-call.Context().Done()
		return err
	})
	client.slack = slack
	records := 0
	_, err := read(t.Context(), client, stream.Query{Patience: time.Hour}, func(stream.Record) { records++ })
	require.True(t, errors.Is(err, errSilent), err)
	require.Equal(t, 1, records)
}

func TestWaitingForTheSinkIsNotSilence(t *testing.T) {
	var w watchdog
	barked := make(chan struct{})
	w.start(time.Millisecond, func() { close(barked) })
	defer w.stop()
	w.beginWait(time.Hour)
	w.endWait()
	select {
	case <-barked:
		t.Fatal("it barked between waits")
	case <-time.After(30 * time.Millisecond):
	}
	w.beginWait(0)
	<-barked
}

func TestOnlyLostDataIsExpired(t *testing.T) {
	// The words are the emulator's.
	for message, expired := range map[string]bool{
		"Specified start_timestamp is too far in the past. Please specify a start_timestamp":   true,
		"This partition is no longer valid. All Change Stream records associated with":         true,
		"Specified start_timestamp is too far in the future. Please specify a start_timestamp": false,
		"Specified start_timestamp is invalid for the partition.":                              false,
	} {
		require.Equal(t, expired, isExpired(fmt.Errorf("query: %w", status.Error(codes.OutOfRange, message))), message)
		require.False(t, isExpired(status.Error(codes.InvalidArgument, message)))
	}
}

func TestSpannersRetryDelayReachesTheCaller(t *testing.T) {
	busy := must(status.New(codes.ResourceExhausted, "busy").
		WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(3 * time.Second)}))
	client := serve(t, stream.Form{}, func(*spannerpb.ExecuteSqlRequest, grpc.ServerStream) error { return busy.Err() })
	require.Equal(t, 3*time.Second, retryDelay(ask(t, client, stream.Query{})))
	require.Zero(t, retryDelay(io.EOF))
}

func TestQueriesGetFurtherConnectionsAndShareThemAgain(t *testing.T) {
	client := serve(t, stream.Form{}, func(*spannerpb.ExecuteSqlRequest, grpc.ServerStream) error { return nil })
	for range 2 {
		var streams []*Stream
		for range streamsPerConnection + 1 {
			streams = append(streams, open(t, client))
		}
		require.Len(t, client.connections.all, 2)
		for _, s := range streams {
			s.Close()
		}
	}
}

// quietPartition has one record, at the given time. Its first queries close early.
func quietPartition(record time.Time, strict bool, earlyCloses int32, refused *atomic.Int32) answer {
	var queries atomic.Int32
	return func(r *spannerpb.ExecuteSqlRequest, call grpc.ServerStream) error {
		argument := func(name string) time.Time {
			return must(time.Parse(time.RFC3339Nano, r.GetParams().GetFields()[name].GetStringValue()))
		}
		start, end := argument("p1"), argument("p2")
		switch {
		case end.Sub(start) > 30*time.Minute && (strict || time.Until(end) > 30*time.Minute):
			refused.Add(1)
			return status.Error(codes.OutOfRange, "Specified end_timestamp is too far in the future")
		case queries.Add(1) <= earlyCloses || record.Before(start) || record.After(end):
			return nil
		default:
			return call.SendMsg(heartbeatAt(record))
		}
	}
}

func TestEmptyWindowsArePassedAndNoRecordIs(t *testing.T) {
	start := time.Now().Add(-5 * time.Hour).UTC()
	for name, test := range map[string]struct {
		strict               bool
		after                time.Duration
		earlyCloses, refused int32
	}{
		"lenient rule, hours of nothing":  {after: 4 * time.Hour},
		"lenient rule, many early closes": {after: time.Minute, earlyCloses: 9},
		"strict rule, hours of nothing":   {strict: true, after: 4 * time.Hour, refused: 1},
		"strict rule, an early close":     {strict: true, after: time.Minute, earlyCloses: 1, refused: 1},
		"strict rule, a busy partition":   {strict: true, after: time.Minute},
	} {
		var refused atomic.Int32
		client := serve(t, stream.Form{Mutable: true},
			quietPartition(start.Add(test.after), test.strict, test.earlyCloses, &refused))
		var windows stream.Windows
		for at, found, queries := start, false, 0; !found; queries++ {
			require.Less(t, queries, 25, name)
			q := stream.Query{Start: at}
			windows.Prepare(&q, time.Now())
			end, err := read(t.Context(), client, q, func(stream.Record) { found = true })
			if !errors.Is(err, io.EOF) {
				require.Equal(t, codes.Unavailable, status.Code(err), name)
			} else if windows.Closed(end, found) {
				at = end
			}
		}
		require.Equal(t, test.refused, refused.Load(), name)
	}
}

func TestAWindowThatIsNotPastIsNeverPassed(t *testing.T) {
	var windows stream.Windows
	for _, end := range []time.Time{{}, {}, commitTime.Add(time.Second), commitTime.Add(time.Second)} {
		windows.Prepare(new(stream.Query), commitTime)
		require.False(t, windows.Closed(end, false))
	}
}
