package replica_test

import (
	"context"
	"errors"
	"io"
	"net"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

// An ageing source is a proxy on which a snapshot's timestamp leaves version
// retention just as its chunks are about to be read. The emulator's own
// retention is fixed at an hour.
type ageing struct {
	database string
	upstream *grpc.ClientConn
	// expiring is closed when the first chunk is asked for, and that waits for proceed.
	expiring, proceed chan struct{}

	mu sync.Mutex
	// expiries is how many more timestamps will expire.
	expiries int
	horizon  time.Time
	sessions map[string]time.Time
}

// age starts a worker and the pipeline, and calls meanwhile between the
// snapshot's timestamp and its expiry.
func (s *shop) age(expiries int, meanwhile func()) {
	upstream, err := grpc.NewClient("passthrough:///"+s.Spanner.Addr,
		grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(s.T, err)
	a := &ageing{
		database: s.Source, upstream: upstream, expiries: expiries, sessions: make(map[string]time.Time),
		expiring: make(chan struct{}), proceed: make(chan struct{}),
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(s.T, err)
	server := grpc.NewServer(grpc.UnknownServiceHandler(a.forward))
	go func() { _ = server.Serve(listener) }()
	s.T.Cleanup(func() {
		server.Stop()
		_ = upstream.Close()
	})
	s.StartWorker("SPANNER_EMULATOR_HOST=" + listener.Addr().String())
	s.Start()
	defer close(a.proceed)
	s.Until("a chunk is asked for", func() bool {
		select {
		case <-a.expiring:
			return true
		default:
			return false
		}
	})
	meanwhile()
}

// forward passes messages on as the unknown fields of an empty one.
func (a *ageing) forward(_ any, call grpc.ServerStream) error {
	method, _ := grpc.MethodFromServerStream(call)
	var message emptypb.Empty
	if err := call.RecvMsg(&message); err != nil {
		return err
	}
	if err := a.admit(path.Base(method), message.ProtoReflect().GetUnknown()); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(call.Context())
	defer cancel()
	replies, err := a.upstream.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, method)
	if err == nil {
		err = replies.SendMsg(&message)
	}
	for err == nil {
		var reply emptypb.Empty
		err = replies.RecvMsg(&reply)
		if err == nil {
			err = call.SendMsg(&reply)
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

func (a *ageing) admit(method string, request []byte) error {
	var (
		begin spannerpb.BeginTransactionRequest
		read  spannerpb.ReadRequest
		query spannerpb.ExecuteSqlRequest
	)
	switch {
	case method == "BeginTransaction" && proto.Unmarshal(request, &begin) == nil:
		return a.check(begin.GetSession(), begin.GetOptions(), false)
	case method == "StreamingRead" && proto.Unmarshal(request, &read) == nil:
		return a.check(read.GetSession(), read.GetTransaction().GetSingleUse(), len(read.GetPartitionToken()) > 0)
	case method == "ExecuteStreamingSql" && proto.Unmarshal(request, &query) == nil:
		return a.check(query.GetSession(), query.GetTransaction().GetSingleUse(), false)
	default:
		return nil
	}
}

// check takes a chunk's timestamp to be the last that its session named.
func (a *ageing) check(session string, options *spannerpb.TransactionOptions, chunk bool) error {
	exact := options.GetReadOnly().GetReadTimestamp()
	if !strings.HasPrefix(session, a.database+"/") || exact == nil && !chunk {
		return nil
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if exact != nil {
		a.sessions[session] = exact.AsTime()
	}
	at := a.sessions[session]
	if chunk && a.expiries > 0 && at.After(a.horizon) {
		if a.horizon.IsZero() {
			close(a.expiring)
			<-a.proceed
		}
		a.expiries, a.horizon = a.expiries-1, at
	}
	if at.After(a.horizon) {
		return nil
	}
	// As the emulator and the service word it.
	return status.Errorf(codes.FailedPrecondition,
		"Read-only transaction timestamp %s has exceeded the maximum timestamp staleness", at)
}

func TestAReplicaGoesOnWhenItsSnapshotOutlivesVersionRetention(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	for name, c := range map[string]struct{ expiries, rows int }{
		"once": {1, 100},
		// The walk that follows takes two steps.
		"every time": {1000, 20_100},
	} {
		t.Run(name, func(t *testing.T) {
			testbed.LongIf(t, name != "once")
			t.Parallel()
			s := newShop(t, googleSQL, express, c.rows, "items")
			replica := intoPostgres(s)
			var last time.Time
			s.age(c.expiries, func() {
				s.apply(put("items", 1, "older", 1), restock("items", 2, 1), put("items", -1, "new", 1))
				last = s.apply(put("items", 1, "newer", 2), spanner.Delete("items", spanner.Key{2}))
			})

			s.UntilWatermarkPasses(last)

			s.requireSameNames(replica)
			require.EqualValues(t, c.rows, s.requireVerify(0, nil).Rows)
		})
	}
}

func TestAnEventSinkStopsAndNamesTheSettingWhenItsSnapshotOutlivesVersionRetention(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	s := newShop(t, googleSQL, express, 10, "items")
	s.age(1, func() { s.apply(restock("items", 1, 1)) })

	s.UntilStatus("the setting is named", func(status protocol.Status) bool {
		return slices.ContainsFunc(status.Problems, func(p string) bool {
			return strings.Contains(p, "version_retention_period")
		})
	})

	require.Empty(t, s.Sink.Changes())
	s.requireRefusal(2, "keeps no rows to compare")
}
