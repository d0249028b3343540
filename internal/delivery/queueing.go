package delivery

import (
	"context"
	"slices"

	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/rowcodec"
)

// QueueAll is `sequencing: workflow`: it moves every change to its key's queue,
// in the commit that moves the position past it, and has the keys' workflows
// started. It returns when in is closed and drained, or ctx ends. What it has
// not committed by then it has not delivered either, so stopping repeats nothing.
func (l *Ledger) QueueAll(ctx context.Context, in <-chan *Segment, admit Admit) error {
	if err := l.adopt(ctx, admit); err != nil {
		return err
	}
	for {
		select {
		case first, ok := <-in:
			if !ok {
				return nil
			}
			if err := l.queueSegments(ctx, gather(first, in), admit); err != nil {
				return err
			}
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// adopt admits the keys that an earlier lease queued and may not have admitted.
func (l *Ledger) adopt(ctx context.Context, admit Admit) error {
	if l.Mark().Changes == 0 {
		return nil
	}
	queued, err := l.hub.pressure.recount(ctx)
	if err != nil {
		return err
	}
	slices.SortFunc(queued, func(a, b metadata.Key) int { return a.Oldest.Compare(b.Oldest) })
	var keys []protocol.Key
	for _, key := range queued {
		if key.PartitionID == l.partitionID && !key.Held && !l.hub.admission.has(key.Hash) {
			keys = append(keys, protocol.Key{Table: key.Table, Hash: key.Hash})
		}
	}
	if len(keys) == 0 {
		return nil
	}
	if err := l.hub.admission.turn.Acquire(ctx, 1); err != nil {
		return err
	}
	defer l.hub.admission.turn.Release(1)
	return l.hub.admission.admitAll(ctx, keys, admit)
}

// gather adds the segments that are waiting already, up to a commit's worth.
func gather(first *Segment, in <-chan *Segment) []*Segment {
	segments := []*Segment{first}
	for n := len(first.Changes); n < maxEnqueueChanges; {
		select {
		case next, ok := <-in:
			if !ok {
				return segments
			}
			segments, n = append(segments, next), n+len(next.Changes)
		default:
			return segments
		}
	}
	return segments
}

func (l *Ledger) queueSegments(ctx context.Context, segments []*Segment, admit Admit) error {
	var changes []*rowcodec.Change
	for _, s := range segments {
		defer s.Free()
		changes = append(changes, s.Changes...)
	}
	mark := segments[len(segments)-1].Mark
	if len(changes) == 0 {
		l.advance(mark)
	} else if err := l.queueChanges(ctx, changes, mark, admit); err != nil {
		return err
	}
	for _, s := range segments {
		if s.Handed != nil {
			close(s.Handed)
		}
	}
	return nil
}

func (l *Ledger) queueChanges(ctx context.Context, changes []*rowcodec.Change, mark Mark, admit Admit) error {
	if err := l.hub.admission.turn.Acquire(ctx, 1); err != nil {
		return err
	}
	defer l.hub.admission.turn.Release(1)
	if err := l.hub.pressure.wait(ctx); err != nil {
		return err
	}
	// A key that has a queue needs no signal: its workflow cannot find the
	// queue empty without seeing this commit.
	keys, err := l.enqueueAll(ctx, changes, nil, &mark)
	if err != nil {
		return err
	}
	return l.hub.admission.admitAll(ctx, keys, admit)
}

// enqueueAll appends changes to their keys' queues, in as many commits as that
// takes, the last of which moves the position to mark. A key without a queue
// gets the failure given for it. It returns the keys that had no queue.
func (l *Ledger) enqueueAll(ctx context.Context, changes []*rowcodec.Change, failures map[rowcodec.RowID]metadata.Failure, mark *Mark) (keys []protocol.Key, err error) {
	for len(changes) > 0 {
		var entries []metadata.Entry
		index := make(map[rowcodec.RowID]int)
		for n, bytes := 0, 0; len(changes) > 0 && n < maxEnqueueChanges && bytes < maxEnqueueBytes; n, changes = n+1, changes[1:] {
			c := changes[0]
			i, ok := index[c.Row]
			if !ok {
				i, index[c.Row] = len(entries), len(entries)
				entries = append(entries, metadata.Entry{
					Hash: l.hub.pipeline.KeyHash(c.Row), Table: c.Table, KeyJSON: c.Key.String(), Failure: failures[c.Row],
				})
			}
			entries[i].Items = append(entries[i].Items, metadata.ItemOf(&c.Change))
			bytes += c.Size()
		}
		var final *Mark
		if len(changes) == 0 {
			final = mark
		}
		created, err := l.enqueue(ctx, entries, final)
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			if key := (protocol.Key{Table: entry.Table, Hash: entry.Hash}); slices.Contains(created, key.Hash) && !slices.Contains(keys, key) {
				keys = append(keys, key)
			}
		}
	}
	return keys, nil
}
