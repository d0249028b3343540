package frontend

import (
	"context"
	"regexp"
	"sync"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// idleLimit is how long a transaction may keep its turn without a call, as that of
// a killed worker does. Spanner waits ten seconds, but there it locks only its own rows.
const idleLimit = 2 * time.Second

var (
	errAborted = status.Error(codes.Aborted, "Transaction was aborted.")
	// forgotten matches what the emulator says of a transaction once its session has begun another.
	forgotten = regexp.MustCompile(`Invalid transaction ID|Transaction not found|invalidated by a later transaction`)
)

// transactions hides that the emulator has one read-write transaction at a time,
// and fails the others with errors that no client retries. Here they wait their turn,
// as they would for a lock, and whatever goes wrong all the same is ABORTED.
type transactions struct {
	upstream spannerpb.SpannerClient

	mu sync.Mutex
	// turns has a channel for each database, which is full while a transaction has the turn.
	turns map[string]chan struct{}
	// open has each transaction that has the turn, or has lost it by idling.
	open map[transactionKey]*transaction
}

type transactionKey struct{ session, id string }

// A transaction's fields are under the lock of transactions.
type transaction struct {
	key transactionKey
	// turn is nil once it has been given up.
	turn  chan struct{}
	calls int
	idle  *time.Timer
}

// A forwarder is [Server.forward].
type forwarder func(c *call, inspect func(encoded)) error

func newTransactions(upstream *grpc.ClientConn) *transactions {
	return &transactions{
		upstream: spannerpb.NewSpannerClient(upstream),
		turns:    map[string]chan struct{}{}, open: map[transactionKey]*transaction{},
	}
}

func (ts *transactions) run(c *call, forward forwarder) error {
	if c.begins().GetReadWrite() != nil {
		t, err := ts.awaitTurn(c)
		if err != nil {
			return err
		}
		err = forward(c, func(reply encoded) { ts.name(t, begunID(c.method, reply)) })
		return ts.leave(c, t, err)
	}
	t, err := ts.enter(c)
	switch {
	case err != nil:
		return err
	case t == nil:
		return forward(c, nil)
	default:
		return ts.leave(c, t, forward(c, nil))
	}
}

func (ts *transactions) awaitTurn(c *call) (*transaction, error) {
	ts.mu.Lock()
	if ts.turns[c.database] == nil {
		ts.turns[c.database] = make(chan struct{}, 1)
	}
	turn := ts.turns[c.database]
	ts.mu.Unlock()
	select {
	case turn <- struct{}{}:
		return &transaction{key: transactionKey{session: c.resource}, turn: turn, calls: 1}, nil
	case <-c.Context().Done():
		return nil, status.FromContextError(c.Context().Err()).Err()
	}
}

// begunID returns the transaction's ID from the first reply to the call that began it.
func begunID(method string, reply encoded) []byte {
	switch method {
	case "BeginTransaction":
		return decode(reply, &spannerpb.Transaction{}).GetId()
	case "ExecuteSql", "Read":
		return decode(reply, &spannerpb.ResultSet{}).GetMetadata().GetTransaction().GetId()
	case "ExecuteStreamingSql", "StreamingRead":
		return decode(reply, &spannerpb.PartialResultSet{}).GetMetadata().GetTransaction().GetId()
	case "ExecuteBatchDml":
		if results := decode(reply, &spannerpb.ExecuteBatchDmlResponse{}).GetResultSets(); len(results) > 0 {
			return results[0].GetMetadata().GetTransaction().GetId()
		}
	}
	return nil
}

func (ts *transactions) name(t *transaction, id []byte) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if len(id) > 0 {
		t.key.id = string(id)
		ts.open[t.key] = t
	}
}

// enter returns the read-write transaction that a call goes on with, or nil.
func (ts *transactions) enter(c *call) (*transaction, error) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	t := ts.open[transactionKey{c.resource, c.transactionID()}]
	if t == nil {
		return nil, nil
	}
	if t.turn == nil {
		return nil, errAborted
	}
	t.calls++
	if t.idle != nil {
		t.idle.Stop()
	}
	return t, nil
}

// leave takes note of a call's end, and returns the error that the client gets.
func (ts *transactions) leave(c *call, t *transaction, err error) error {
	if err != nil && forgotten.MatchString(err.Error()) {
		err = errAborted
	}
	ts.mu.Lock()
	defer ts.mu.Unlock()
	t.calls--
	switch {
	case c.method == "Commit" || c.method == "Rollback" || t.key.id == "" || status.Code(err) == codes.Aborted:
		delete(ts.open, t.key)
		t.giveUpTurn()
	case t.calls == 0:
		t.idle = time.AfterFunc(idleLimit, func() { ts.abortIfIdle(t) })
	}
	return err
}

func (t *transaction) giveUpTurn() {
	if t.turn != nil {
		<-t.turn
		t.turn = nil
	}
}

func (ts *transactions) abortIfIdle(t *transaction) {
	ts.mu.Lock()
	turn := t.turn
	if t.calls > 0 || turn == nil {
		ts.mu.Unlock()
		return
	}
	t.turn = nil
	ts.mu.Unlock()
	ctx, cancel := context.WithTimeout(context.Background(), idleLimit)
	defer cancel()
	rollback := &spannerpb.RollbackRequest{Session: t.key.session, TransactionId: []byte(t.key.id)}
	// If this fails, the emulator aborts one of the two when the next one comes.
	_, _ = ts.upstream.Rollback(ctx, rollback)
	<-turn
}

// decode leaves it to the client to find that a reply is malformed.
func decode[M proto.Message](reply encoded, into M) M {
	_ = proto.Unmarshal(reply, into)
	return into
}
