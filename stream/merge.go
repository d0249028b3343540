package stream

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/order/frontier"
	follow "github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	defaultBufferBytes = 8 << 20
	// batchBytes is how much is taken out of the merge at a time.
	batchBytes = 256 << 10
	// linger lets a batch grow, and is too short for a person to see.
	linger = 5 * time.Millisecond
	// idleInterval is how often a position is yielded alone.
	idleInterval = time.Second
	// warnEvery keeps a fault that strikes thousands of partitions to a line now and then.
	warnEvery = 30 * time.Second
)

// A merger has a follower for each partition, and yields their transactions on its caller's goroutine.
type merger struct {
	client follow.Source
	// now reads Spanner's clock.
	now          func(context.Context) (time.Time, error)
	span         follow.Span
	bufferBytes  int
	trustsCounts bool
	warn         func(string)

	following sync.WaitGroup
	fail      context.CancelCauseFunc
	// news says that there is something to take, or that all is over.
	news chan struct{}

	mu        sync.Mutex
	merge     *frontier.Merge
	followers map[*frontier.Partition]*follower
	warned    time.Time
}

func newMerger(
	client follow.Source, now func(context.Context) (time.Time, error), span follow.Span, bufferBytes int,
) *merger {
	bufferBytes = cmp.Or(bufferBytes, defaultBufferBytes)
	return &merger{
		client:      client,
		now:         now,
		span:        span,
		bufferBytes: bufferBytes,
		news:        make(chan struct{}, 1),
		merge:       frontier.New(bufferBytes),
		followers:   make(map[*frontier.Partition]*follower),
	}
}

// A taken transaction has left the merge. Nothing that was committed before next is left there.
type taken struct {
	frontier.Transaction
	next time.Time
}

// A batch is what is taken at a time.
type batch struct {
	transactions []taken
	// next is as for a transaction.
	next time.Time
	// roomy is true if the caller has caught up and no follower waits for it.
	roomy, over bool
}

// run returns nil at the end, and once yield has returned false.
func (m *merger) run(ctx context.Context, at place, yield func(Transaction) bool) error {
	defer m.following.Wait()
	ctx, m.fail = context.WithCancelCause(ctx)
	defer m.fail(nil)
	m.mu.Lock()
	m.follow(ctx, follow.RootToken, m.span.Start, false)
	m.mu.Unlock()

	idle := time.NewTicker(idleInterval)
	defer idle.Stop()
	var b batch
	for yielded := at.position(); ; {
		isIdle := false
		select {
		case <-m.news:
		case <-idle.C:
			isIdle = true
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		m.take(&b)
		for i := range b.transactions {
			t, ok := m.pass(&at, &b.transactions[i])
			if !ok {
				continue
			}
			if !yield(t) {
				return nil
			}
			yielded = t.Position
		}
		at.reach(b.next)
		if b.over && !m.span.End.IsZero() {
			at.reach(m.span.End.Add(time.Nanosecond))
		}
		if (isIdle || b.over) && at.position() != yielded {
			yielded = at.position()
			if !yield(Transaction{Position: yielded}) {
				return nil
			}
		}
		if b.over {
			return nil
		}
		if b.roomy {
			_ = wait.Sleep(ctx, linger) // the next round sees the context's end
		}
	}
}

// pass moves the place behind a transaction, and returns it if it is to be yielded.
func (m *merger) pass(at *place, t *taken) (Transaction, bool) {
	if err := t.Check(); err != nil && m.trustsCounts {
		m.warn(err.Error())
	}
	if len(t.Changes) == 0 || at.covers(t.ID, t.CommitTime) {
		return Transaction{}, false
	}
	at.pass(t.ID, t.CommitTime, t.next)
	changes := make([]tideline.Change, len(t.Changes))
	for i := range changes {
		changes[i] = t.Changes[i].Change
	}
	return Transaction{ID: t.ID, CommitTime: t.CommitTime, Changes: changes, Position: at.position()}, true
}

func (m *merger) take(b *batch) {
	clear(b.transactions)
	b.transactions = b.transactions[:0]
	m.mu.Lock()
	defer m.mu.Unlock()
	for before := m.merge.Bytes(); m.merge.Ready() && before-m.merge.Bytes() < batchBytes; {
		next, _ := m.merge.Take()
		b.transactions = append(b.transactions, taken{next, m.merge.Taken()})
	}
	m.wake()
	caughtUp := !m.merge.Ready()
	b.next = m.merge.Taken()
	b.roomy = caughtUp && m.merge.Bytes() < m.bufferBytes/4
	b.over = caughtUp && m.merge.Partitions() == 0
}

// follow starts to read a partition, unless that is done already. It needs no
// gate: the merge keeps its records back until its parents have ended.
// The caller has the lock.
func (m *merger) follow(ctx context.Context, token string, start time.Time, emulated bool) {
	partition := m.merge.Add(token, start)
	if partition == nil {
		return
	}
	f := m.newFollower(partition, start, emulated)
	m.followers[partition] = f
	m.following.Go(func() {
		// One that fails stays in the merge, so that nothing is yielded past it.
		if err := f.Follow(ctx, f); err != nil {
			m.fail(err)
			return
		}
		m.mu.Lock()
		defer m.mu.Unlock()
		m.merge.Remove(partition)
		delete(m.followers, partition)
		m.wake()
	})
}

// wake tells those who wait what has changed in the merge. The caller has the lock.
func (m *merger) wake() {
	for partition := range m.merge.Resume() {
		m.followers[partition].resumed <- struct{}{}
	}
	if m.merge.Ready() || m.merge.Partitions() == 0 {
		wait.Nudge(m.news)
	}
}

func (m *merger) warnSeldom(format string, args ...any) {
	m.mu.Lock()
	due := time.Since(m.warned) >= warnEvery
	if due {
		m.warned = time.Now()
	}
	m.mu.Unlock()
	if due {
		m.warn(fmt.Sprintf(format, args...))
	}
}
