// Package delivery hands changes over, in each key's order: to the sink, or to
// the key's stored queue and from there to the sink.
package delivery

import (
	"context"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/position"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/rowcodec"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/telemetry"
)

const (
	// Bytes read and not yet handed over, for a pipeline on one worker and for
	// one of its partitions. A single larger message is let through alone.
	pipelineBuffer  = 16 << 20
	partitionBuffer = 4 << 20
	// Bytes taken from queues and not yet in the sink.
	applyBuffer = 32 << 20

	// What one write to the sink carries, unless a single change is larger.
	maxWriteChanges = 1000
	maxWriteBytes   = 4 << 20

	// What one commit appends to queues, unless a single change is larger. A
	// change with a new key costs 24 of Spanner's 80,000 mutations.
	maxEnqueueChanges = 500
	maxEnqueueBytes   = 4 << 20

	// A commit is not cancelled with its caller, who could then not tell
	// whether it happened.
	commitTimeout = 15 * time.Second
)

// A Hub is what one worker's readers and key workflows share of one pipeline.
type Hub struct {
	pipeline *metadata.Pipeline
	store    *metadata.Store
	source   sink.Source
	// selection may have narrowed since a change was queued.
	selection schema.Selection

	outlet    *outlet
	pressure  *pressure
	admission *admission
	committer *committer
	rush      rush
	// reading and applying bound the bytes in memory on each side of the queues.
	reading, applying *semaphore.Weighted
}

// NewHub returns a hub. The sink is opened when it is first needed.
func NewHub(p *metadata.Pipeline, store *metadata.Store, source sink.Source, open func(context.Context) (tideline.Sink, error), metrics telemetry.Pipeline) *Hub {
	h := &Hub{
		pipeline: p, store: store, source: source, selection: schema.Select(p.Settings.Source),
		outlet:    newOutlet(open, time.Duration(p.Settings.Sink.Timeout), metrics),
		pressure:  &pressure{store: store, pipeline: p.Pipeline, limits: p.Settings.Limits},
		committer: &committer{store: store, pipeline: p},
		reading:   semaphore.NewWeighted(pipelineBuffer),
		applying:  semaphore.NewWeighted(applyBuffer),
	}
	h.admission = newAdmission(h)
	return h
}

// Close closes the sink. Nothing may be using the hub.
func (h *Hub) Close() error { return h.outlet.close() }

// A Mark is how far a partition has come.
type Mark struct {
	Position position.Position
	Changes  int64
}

// A Segment is consecutive changes of one partition.
type Segment struct {
	Changes []*rowcodec.Change
	// Mark holds once this segment and all before it are handed over.
	Mark Mark
	// Release frees the segment's share of the buffer. It may be nil.
	Release func()
	// Reload says that other partitions may have queued changes of the keys
	// that follow.
	Reload bool
	// Handed, if not nil, is closed once Mark holds.
	Handed chan struct{}
}

// Free drops the changes and frees their room. It may be repeated.
func (s *Segment) Free() {
	if s.Release != nil {
		s.Release()
	}
	s.Changes, s.Release = nil, nil
}

// Admit has a workflow started for each key. The keys' queues are stored already.
type Admit func(context.Context, []protocol.Key) error

// A Buffer bounds the memory of one partition's segments.
type Buffer struct {
	hub *Hub
	own *semaphore.Weighted
}

// NewBuffer returns a partition's share of the hub's buffer.
func (h *Hub) NewBuffer() *Buffer { return &Buffer{h, semaphore.NewWeighted(partitionBuffer)} }

// Reserve waits until there is room for size bytes, and until the pipeline is
// within its limits. This wait is what pauses reading.
func (b *Buffer) Reserve(ctx context.Context, size int) (release func(), err error) {
	if err := b.hub.pressure.wait(ctx); err != nil {
		return nil, err
	}
	own, shared := int64(min(size, partitionBuffer)), int64(min(size, pipelineBuffer))
	if err := b.own.Acquire(ctx, own); err != nil {
		return nil, err
	}
	if err := b.hub.reading.Acquire(ctx, shared); err != nil {
		b.own.Release(own)
		return nil, err
	}
	return func() {
		b.hub.reading.Release(shared)
		b.own.Release(own)
	}, nil
}
