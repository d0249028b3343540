package wire

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/mem"

	"github.com/tideline-cdc/tideline/internal/wait"
)

// Spanner may send each record in a message of its own, and gRPC cannot say
// whether another has come. Taken one by one, every record would pay for the
// locks and the bookkeeping on the way to the sink, a third of its whole cost.
// So while messages come fast a second goroutine receives them, and the reader takes
// all that have gathered. No message waits for others.

const (
	// A burst begins once this many messages have come within this time, and ends
	// after a wait that is as long.
	burstMessages = 32
	burstTime     = 50 * time.Millisecond
	// A burst gathers messages in a buffer of this size, and pauses once that is nearly full.
	burstBuffer = 64 << 10
	burstBytes  = burstBuffer * 3 / 4
	// mostBursts bounds a client's memory for them, however many partitions are behind.
	mostBursts = 32
)

// A tempo notices that messages come fast.
type tempo struct {
	messages int
	since    time.Time
}

// count takes note of a message, and reports whether a burst should begin.
func (t *tempo) count() (fast bool) {
	t.messages++
	if t.messages < burstMessages {
		return false
	}
	fast = time.Since(t.since) < burstTime
	*t = tempo{since: time.Now()}
	return fast
}

// A burst receives a query's messages ahead of its reader.
type burst struct {
	filled, emptied chan struct{}
	// unwanted asks the goroutine to end after its next message.
	full, unwanted atomic.Bool

	mu       sync.Mutex
	gathered messages
	// ended is true once the goroutine has. err is what ended the query, if anything did.
	ended bool
	err   error
}

// startBurst calls done once the burst has ended. Until then nothing else may use rpc.
func startBurst(ctx context.Context, rpc grpc.ClientStream, done func()) *burst {
	b := &burst{filled: make(chan struct{}, 1), emptied: make(chan struct{}, 1)}
	go func() {
		defer done()
		err := b.run(ctx, rpc)
		b.mu.Lock()
		defer b.mu.Unlock()
		b.ended, b.err = true, err
		wait.Nudge(b.filled)
	}()
	return b
}

func (b *burst) run(ctx context.Context, rpc grpc.ClientStream) error {
	for !b.unwanted.Load() {
		if err := rpc.RecvMsg(b); err != nil {
			return err
		}
		for b.full.Load() {
			select {
			case <-b.emptied:
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		}
	}
	return nil
}

func (b *burst) receive(data mem.BufferSlice) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.gathered.size() == 0 {
		b.gathered.grow(burstBuffer)
		wait.Nudge(b.filled)
	}
	b.gathered.receive(data)
	if b.gathered.size() >= burstBytes {
		b.full.Store(true)
	}
}

// take waits for messages. It returns none once the burst has ended and all are taken.
func (b *burst) take() (taken messages, err error) {
	for began := time.Now(); ; <-b.filled {
		b.mu.Lock()
		taken, b.gathered = b.gathered, messages{}
		b.full.Store(false)
		ended, err := b.ended, b.err
		b.mu.Unlock()
		if taken.size() > 0 {
			if time.Since(began) > burstTime {
				b.unwanted.Store(true)
			}
			wait.Nudge(b.emptied)
			return taken, nil
		} else if ended {
			return taken, err
		}
	}
}
