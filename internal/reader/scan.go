package reader

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tideline-cdc/tideline/internal/changestream"
	"github.com/tideline-cdc/tideline/internal/delivery"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/position"
	"github.com/tideline-cdc/tideline/internal/rowcodec"
)

// segmentChanges is where a message is cut, between records, into segments.
// Positions move by segments, so this is also their grain.
const segmentChanges = 250

var errClosedEarly = errors.New("the query closed before the partition ended")

// A scan is the records of one query.
type scan struct {
	*follower
	// from and covers are the position where the query began.
	from   time.Time
	covers func(time.Time, position.RecordID) bool
	// lastRecords is true once this query has sent a child or end record.
	lastRecords bool
	// changes are those of the message in hand that are not sent yet.
	changes []*rowcodec.Change
	message *shares
}

// closed decides what a clean close means.
func (s *scan) closed(ctx context.Context, q changestream.Query) error {
	if s.lastRecords {
		return errEnded
	}
	if s.emulator != nil {
		if err := s.consume(ctx, []changestream.Record{s.emulator.closeWindow(q)}, func() {}); err != nil {
			return err
		}
	}
	return &streamError{errClosedEarly}
}

// consume sends on a message's records. release is called once their changes
// are handed over.
func (s *scan) consume(ctx context.Context, records []changestream.Record, release func()) error {
	if len(records) > 0 {
		s.ledger.SetProblem(metadata.Problem{})
	}
	var err error
	data := 0
	s.message = newShares(release)
	defer s.message.done()
	for i := 0; i < len(records) && err == nil; i++ {
		if records[i].Kind == changestream.Data {
			data++
		}
		if err = s.record(ctx, &records[i]); err == nil && len(s.changes) >= segmentChanges {
			err = s.send(ctx)
		}
	}
	s.Metrics.Records(ctx, data)
	if data > 0 {
		s.emulator.sawData()
	}
	if sent := s.send(ctx); sent != nil {
		return sent
	}
	return err
}

func (s *scan) send(ctx context.Context) error {
	changes := s.changes
	s.changes = nil
	s.message.left.Add(1)
	return s.push(ctx, &delivery.Segment{Changes: changes, Release: s.message.done})
}

// shares frees a message's room in the buffer once all its segments are done.
type shares struct {
	left    atomic.Int32
	release func()
}

func newShares(release func()) *shares {
	s := &shares{release: release}
	s.left.Store(1)
	return s
}

func (s *shares) done() {
	if s.left.Add(-1) == 0 {
		s.release()
	}
}

func (s *scan) record(ctx context.Context, r *changestream.Record) error {
	switch r.Kind {
	case changestream.Children, changestream.PartitionEnd:
		// These do not move the position. More may follow, and a query that
		// starts at a partition's very end is not sure to return them.
		s.lastRecords = true
		s.announce(r)
		return nil
	case changestream.PartitionStart:
		return s.partitionStart(ctx, r)
	case changestream.Heartbeat:
		return s.heartbeat(ctx, r.Time)
	}
	if r.Time.Before(s.from) || r.Kind == changestream.Data && s.covers(r.Time, r.ID) {
		return nil
	}
	if r.Time.Before(s.mark.Position.Time) {
		return blocked("a record at %s came after one at %s, against Spanner's order. The partition stays before it",
			r.Time.Format(time.RFC3339Nano), s.mark.Position.Time.Format(time.RFC3339Nano))
	}
	if err := s.reach(ctx, r.Time); err != nil {
		return err
	}
	if r.Kind == changestream.Move {
		return s.move(ctx, r)
	}
	s.mark.Position.See(r.Time, r.ID)
	if s.changes == nil && len(r.Changes) > 0 {
		s.changes = make([]*rowcodec.Change, 0, min(cap(r.Changes), segmentChanges))
	}
	for i := range r.Changes {
		s.changes = append(s.changes, &r.Changes[i])
	}
	return nil
}

// reach moves the position to t, through any gate before it. It returns
// errEnded if that passes the user's end.
func (s *scan) reach(ctx context.Context, t time.Time) error {
	if len(s.moveIns) > 0 && t.After(s.mark.Position.Time) {
		if err := s.send(ctx); err != nil {
			return err
		}
		if err := s.passMoveIns(ctx); err != nil {
			return err
		}
	}
	if s.Leg.EndsBefore(t) {
		s.mark.Position.Close(s.Leg.End)
		return errEnded
	}
	s.mark.Position.Reach(t)
	return nil
}

func (s *scan) heartbeat(ctx context.Context, t time.Time) error {
	if s.emulator == nil {
		s.Metrics.Heartbeat(ctx)
	}
	if s.lastRecords {
		return nil
	}
	return s.reach(ctx, t.Add(time.Nanosecond))
}

// announce reports whether the record has partitions that are to be read.
func (s *scan) announce(r *changestream.Record) bool {
	if s.Leg.EndsBefore(r.Time) {
		return false
	}
	// Nothing from before the leg is wanted, whatever start the record gives.
	start := slices.MaxFunc([]time.Time{r.Time, s.Leg.Start}, time.Time.Compare)
	for _, p := range r.Partitions {
		parents := slices.DeleteFunc(p.Parents, func(token string) bool { return token == "" })
		s.ledger.Announce(metadata.Announcement{Token: p.Token, Parents: parents, Start: start})
	}
	return true
}

func (s *scan) partitionStart(ctx context.Context, r *changestream.Record) error {
	if s.partition.ID == metadata.RootID { // it has no end record
		s.lastRecords = true
		s.announce(r)
		return nil
	}
	// The position passed this record only after inserting its partitions.
	if r.Time.Before(s.from) || !s.announce(r) {
		return nil
	}
	if err := s.ledger.Commit(delivery.KeepLease); err != nil {
		return err
	}
	s.host.WakeDetector(ctx)
	return nil
}
