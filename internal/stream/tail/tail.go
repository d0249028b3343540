// Package tail reads a change stream in commit order, and keeps no state but
// what is in its memory.
package tail

import (
	"context"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline/internal/order/frontier"
	"github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	defaultBufferBytes = 32 << 20
	// batchBytes is the size at which a batch is printed without waiting for more.
	batchBytes = 256 << 10
	// linger lets a batch grow, and is too short for a person to see.
	linger = 5 * time.Millisecond
	// warnEvery keeps a fault that strikes thousands of partitions to a line now and then.
	warnEvery = 30 * time.Second
)

// Options say what to read, and where it goes.
type Options struct {
	Client stream.Source
	// Now reads Spanner's clock.
	Now func(context.Context) (time.Time, error)
	// Start and End are inclusive. Without an End, only an error ends the reading.
	Start, End time.Time
	// TrustCounts has [frontier.Transaction.Check] run on every transaction.
	TrustCounts bool
	// BufferBytes is the limit of [frontier.New], or zero for the default.
	BufferBytes int

	// Print gets transactions in commit order, each once. It must not keep the slice.
	Print func([]frontier.Transaction) error
	// Warn is told of trouble that does not end the reading.
	Warn func(string)
}

// A tail is a follower for each partition, and one printer.
type tail struct {
	Options
	group *errgroup.Group
	// news tells the printer that there is something to take, or that all is over.
	news chan struct{}

	mu        sync.Mutex
	merge     *frontier.Merge
	followers map[*frontier.Partition]*follower
	warned    time.Time
}

// Run returns nil once everything through the end has been printed.
func Run(ctx context.Context, o Options) error {
	if o.BufferBytes == 0 {
		o.BufferBytes = defaultBufferBytes
	}
	t := &tail{
		Options: o, news: make(chan struct{}, 1),
		merge: frontier.New(o.BufferBytes), followers: make(map[*frontier.Partition]*follower),
	}
	t.group, ctx = errgroup.WithContext(ctx)
	t.mu.Lock()
	t.follow(ctx, stream.RootToken, o.Start, false)
	t.mu.Unlock()
	t.group.Go(func() error { return t.print(ctx) })
	return t.group.Wait()
}

// follow starts to read a partition, unless that is done already. It needs no
// gate: the merge keeps its records back until its parents have ended.
// The caller has the lock.
func (t *tail) follow(ctx context.Context, token string, start time.Time, emulated bool) {
	partition := t.merge.Add(token, start)
	if partition == nil {
		return
	}
	f := t.newFollower(partition, start, emulated)
	t.followers[partition] = f
	t.group.Go(func() error {
		// One that fails stays in the merge, so that nothing is printed past it.
		if err := f.Follow(ctx, f); err != nil {
			return err
		}
		t.mu.Lock()
		defer t.mu.Unlock()
		t.merge.Remove(partition)
		delete(t.followers, partition)
		t.wake()
		return nil
	})
}

// wake tells those who wait what has changed in the merge. The caller has the lock.
func (t *tail) wake() {
	for partition := range t.merge.Resume() {
		t.followers[partition].resumed <- struct{}{}
	}
	if t.merge.Ready() || t.merge.Partitions() == 0 {
		wait.Nudge(t.news)
	}
}

func (t *tail) print(ctx context.Context) error {
	var batch []frontier.Transaction
	for {
		select {
		case <-t.news:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		var roomy, over bool
		batch, roomy, over = t.take(batch[:0])
		if len(batch) > 0 {
			if err := t.Print(batch); err != nil {
				return err
			}
		}
		for i := range batch {
			if err := batch[i].Check(); err != nil && t.TrustCounts {
				t.Warn(err.Error())
			}
		}
		clear(batch)
		if over {
			return nil
		}
		if roomy {
			_ = wait.Sleep(ctx, linger) // the next round sees the context's end
		}
	}
}

// take fills a batch. roomy is true if the printer has caught up and no reader waits for it.
func (t *tail) take(batch []frontier.Transaction) (_ []frontier.Transaction, roomy, over bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for before := t.merge.Bytes(); t.merge.Ready() && before-t.merge.Bytes() < batchBytes; {
		next, _ := t.merge.Take()
		batch = append(batch, next)
	}
	t.wake()
	caughtUp := !t.merge.Ready()
	return batch, caughtUp && t.merge.Bytes() < t.BufferBytes/4, caughtUp && t.merge.Partitions() == 0
}

func (t *tail) warnSeldom(format string, args ...any) {
	t.mu.Lock()
	due := time.Since(t.warned) >= warnEvery
	if due {
		t.warned = time.Now()
	}
	t.mu.Unlock()
	if due {
		t.Warn(fmt.Sprintf(format, args...))
	}
}
