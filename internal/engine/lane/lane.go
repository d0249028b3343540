// Package lane takes partitions' changes and hands them over, in order: to the sink, once
// that has stored them, or to a stored queue. It is the only code that knows what `sequencing` means for a change.
//
// A [Keyed] lane keeps each key's order, and its [Way] says whether a healthy key gets a
// queue and a workflow. A [Transaction] lane keeps commit order across all keys. A lane
// owns the changes that are read and not yet handed over. Shards and snapshots feed it.
//
// A ledger's mark passes a change only once that is handed over. A change whose key or
// table has a queue always goes behind it.
package lane

import (
	"context"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/tideline-cdc/tideline/internal/engine/queue"
	"github.com/tideline-cdc/tideline/internal/engine/read/checkpoint"
	"github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// DrainTimeout is how long a lane that is told to stop goes on writing what has
// been read. Anything left is read again, and may then repeat.
const DrainTimeout = 10 * time.Second

// A Lane serves any number of partitions.
type Lane interface {
	// Open returns a partition's way into the lane. The lane advances the ledger
	// over what it has handed over.
	Open(*checkpoint.Ledger) Feed
	// Close finishes what it can of what was sent, within [DrainTimeout], and
	// drops the rest. Nothing may be using a feed.
	Close()
}

// A Feed takes one partition's records, in their order, from one goroutine.
type Feed interface {
	// Reserve waits until there is room for size more bytes. This wait is what
	// pauses reading.
	Reserve(ctx context.Context, size int) error
	// Add takes a data record.
	Add(*stream.Record) error
	// Send lets what was added go. The mark is true once that is handed over.
	Send(checkpoint.Mark)
	// Flush waits until other partitions may take over the keys of all that was sent.
	Flush(context.Context) error
	// End says that nothing more will come, and waits until all is handed over.
	End(context.Context) error
}

// Bytes read and not yet handed over, for a pipeline on one worker and for one
// of its partitions. A single larger message is let through alone.
const (
	pipelineBuffer  = 16 << 20
	partitionBuffer = 4 << 20
)

// A Buffer bounds the memory of all the lanes of a pipeline on one worker.
type Buffer struct {
	index  *queue.Index
	shared *semaphore.Weighted
}

// NewBuffer returns a buffer that also keeps the pipeline within its limits.
func NewBuffer(index *queue.Index) *Buffer {
	return &Buffer{index, semaphore.NewWeighted(pipelineBuffer)}
}

// A segment is consecutive changes of one partition.
type segment struct {
	changes []*rowcodec.Change
	first   [1]*rowcodec.Change // spares most segments a second allocation
	// mark is true once this segment and all before it are handed over.
	mark checkpoint.Mark
	// own and shared are its shares of the buffers.
	own, shared int64

	// pending counts the changes that are not handed over, and feed is the
	// partition's. Both are the keyed lane's.
	pending int
	feed    *keyedFeed
}

// A gatherer makes one partition's segments.
type gatherer struct {
	buffer *Buffer
	own    *semaphore.Weighted
	next   *segment
}

func (b *Buffer) gatherer() gatherer {
	return gatherer{buffer: b, own: semaphore.NewWeighted(partitionBuffer)}
}

func (g *gatherer) segment() *segment {
	if g.next == nil {
		g.next = new(segment)
		g.next.changes = g.next.first[:0]
	}
	return g.next
}

// Reserve must be followed by Send before it is called again.
func (g *gatherer) Reserve(ctx context.Context, size int) error {
	if err := g.buffer.index.WaitForRoom(ctx); err != nil {
		return err
	}
	own, shared := int64(min(size, partitionBuffer)), int64(min(size, pipelineBuffer))
	if err := g.own.Acquire(ctx, own); err != nil {
		return err
	}
	if err := g.buffer.shared.Acquire(ctx, shared); err != nil {
		g.own.Release(own)
		return err
	}
	s := g.segment()
	s.own, s.shared = s.own+own, s.shared+shared
	return nil
}

func (g *gatherer) Add(r *stream.Record) error {
	s := g.segment()
	for i := range r.Changes {
		s.changes = append(s.changes, &r.Changes[i])
	}
	return nil
}

func (g *gatherer) take(mark checkpoint.Mark) *segment {
	s := g.segment()
	s.mark, g.next = mark, nil
	return s
}

// free drops a segment's changes and frees its room. It may be repeated.
func (g *gatherer) free(s *segment) {
	if s.shared > 0 {
		g.buffer.shared.Release(s.shared)
		g.own.Release(s.own)
	}
	s.changes, s.first[0], s.own, s.shared = nil, nil, 0, 0
}

// await waits for a channel, unless that is nil.
func await(ctx context.Context, done <-chan struct{}) error {
	if done == nil {
		return nil
	}
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
