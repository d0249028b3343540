package stream

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/order/position"
)

// errEnded says that a partition has nothing more to deliver.
var errEnded = errors.New("the partition has ended")

// A scan is what a partition's records have said so far, beside its position.
type scan struct {
	// endsAt is set once a child or end record has come.
	endsAt time.Time
	// from is the position where the present query began, and covers tests a record against it.
	from   position.Position
	covers func(time.Time, position.RecordID) bool
	// lastRecords is true once the present query has sent a child or end record.
	lastRecords bool
}

// begin must be called before each query's first record.
func (f *Follower) begin() {
	f.from = f.Position
	f.covers = f.Position.Covers()
	f.lastRecords = false
}

// EndedAt returns a time past which nothing can wait for a partition that was followed to its end.
func (f *Follower) EndedAt() time.Time {
	return slices.MaxFunc([]time.Time{f.endsAt, f.Position.Time}, time.Time.Compare)
}

// step takes in one record. It returns errEnded if that lies past the user's end.
func (f *Follower) step(ctx context.Context, c Consumer, r *Record) error {
	root := f.Token == RootToken
	switch {
	case r.Kind == Children, r.Kind == PartitionEnd, r.Kind == PartitionStart && root: // the root has no end record
		// These do not move the position. More may follow, and a query that starts at
		// a partition's very end is not sure to return them.
		f.lastRecords, f.endsAt = true, r.Time
		return f.announce(ctx, c, r)
	case r.Kind == Heartbeat && (f.lastRecords || root):
		return nil
	case r.Kind == Heartbeat:
		return f.reach(ctx, c, r.Time.Add(time.Nanosecond))
	case r.Time.Before(f.from.Time), r.Kind == Data && f.covers(r.Time, r.ID):
		return nil
	case r.Kind == PartitionStart:
		return f.announce(ctx, c, r)
	case r.Time.Before(f.Position.Time):
		return f.stop(Disordered, fmt.Errorf("a record at %s came after one at %s, against Spanner's order",
			r.Time.Format(time.RFC3339Nano), f.Position.Time.Format(time.RFC3339Nano)))
	}

	if err := f.reach(ctx, c, r.Time); err != nil {
		return err
	}
	if r.Kind == Move {
		return c.Move(ctx, r)
	}
	if err := c.Data(ctx, r); err != nil {
		return err
	}
	f.Position.See(r.Time, r.ID)
	if f.Emulator != nil {
		f.Emulator.quiet = 0
	}
	return nil
}

// reach moves the position to t, or to the user's end if that comes first.
func (f *Follower) reach(ctx context.Context, c Consumer, t time.Time) error {
	if !t.After(f.Position.Time) {
		return nil
	}
	if err := c.Leave(ctx); err != nil {
		return err
	}
	if f.Span.EndsBefore(t) {
		f.Position.Close(f.Span.End)
		return errEnded
	}
	f.Position.Reach(t)
	return nil
}

func (f *Follower) announce(ctx context.Context, c Consumer, r *Record) error {
	// Nothing from before the span is wanted, whatever start the record gives.
	start := slices.MaxFunc([]time.Time{r.Time, f.Span.Start}, time.Time.Compare)
	if len(r.Partitions) == 0 || f.Span.EndsBefore(start) {
		return nil
	}
	return c.Announce(ctx, r.Partitions, start, r.Kind != PartitionStart || f.Token == RootToken)
}
