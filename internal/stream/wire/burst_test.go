package wire

import (
	"errors"
	"testing"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline/internal/stream"
)

func second(i int) time.Time { return commitTime.Add(time.Duration(i) * time.Second) }

// heartbeats returns a function that sends n of them, one a second, in a message each.
func heartbeats(n int) func(grpc.ServerStream) error {
	var messages [][]byte
	for i := range n {
		messages = append(messages, heartbeatAt(second(i)))
	}
	return func(call grpc.ServerStream) (err error) {
		for _, message := range messages {
			err = errors.Join(err, call.SendMsg(message))
		}
		return err
	}
}

// readSlowly takes n of those heartbeats, and returns how many came at once at most.
func readSlowly(t *testing.T, cursor *Stream, n int) (most int) {
	for i := 0; i < n; time.Sleep(100 * time.Microsecond) {
		size, err := cursor.Receive()
		require.NoError(t, err)
		require.LessOrEqual(t, size, burstBuffer)
		records, err := cursor.Decode()
		require.NoError(t, err)
		for _, record := range records {
			require.Equal(t, second(i), record.Time)
			i++
		}
		most = max(most, len(records))
	}
	return most
}

func open(t *testing.T, client *Client) *Stream {
	cursor, err := client.Open(t.Context(), stream.Query{})
	require.NoError(t, err)
	return cursor.(*Stream)
}

func requireNoBurst(t *testing.T, client *Client) {
	require.Eventually(t, func() bool { return client.bursts.TryAcquire(mostBursts) }, 10*time.Second, time.Millisecond)
	client.bursts.Release(mostBursts)
}

func TestMessagesThatComeFastAreTakenTogetherAndBeforeTheQuerysError(t *testing.T) {
	const n = 3000
	send := heartbeats(n)
	client := serve(t, stream.Form{}, func(_ *spannerpb.ExecuteSqlRequest, call grpc.ServerStream) error {
		return errors.Join(send(call), status.Error(codes.Aborted, "cut"))
	})
	cursor := open(t, client)
	defer cursor.Close()
	require.Greater(t, readSlowly(t, cursor, n), 10)
	_, err := cursor.Receive()
	require.Equal(t, codes.Aborted, status.Code(err))
	requireNoBurst(t, client)
}

func TestABurstKeepsNoMessageWaitingAndHidesNoSilence(t *testing.T) {
	const n = 1000
	send := heartbeats(n)
	client := serve(t, stream.Form{}, func(_ *spannerpb.ExecuteSqlRequest, call grpc.ServerStream) error {
		err := send(call)
		<-call.Context().Done()
		return err
	})
	client.slack = time.Second
	cursor := open(t, client)
	defer cursor.Close()
	readSlowly(t, cursor, n)
	require.NotNil(t, cursor.burst)
	_, err := cursor.Receive()
	require.True(t, errors.Is(err, errSilent), err)
}

func TestAQueryThatSlowsDownOrIsClosedGivesUpItsBurst(t *testing.T) {
	const n = 1000
	send, quiet := heartbeats(n), make(chan struct{})
	client := serve(t, stream.Form{}, func(_ *spannerpb.ExecuteSqlRequest, call grpc.ServerStream) error {
		for err := send(call); err == nil; err = call.SendMsg(heartbeatAt(second(0))) {
			select {
			case <-quiet:
				time.Sleep(2 * burstTime)
			case <-call.Context().Done():
			}
		}
		return nil
	})
	closed := open(t, client)
	for closed.burst == nil {
		_, err := closed.Receive()
		require.NoError(t, err)
	}
	closed.Close() // with messages that nobody takes
	requireNoBurst(t, client)

	slowed := open(t, client)
	defer slowed.Close()
	readSlowly(t, slowed, n)
	close(quiet)
	for i := 0; slowed.burst != nil; i++ {
		require.Less(t, i, 50)
		readSlowly(t, slowed, 1)
	}
	requireNoBurst(t, client)
}
