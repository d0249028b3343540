package checkpoint

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/order/gate"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// CommitTimeout bounds a commit with its retries. It is not cancelled with its
	// caller, who could then not tell whether it happened.
	CommitTimeout = 15 * time.Second
	// tick is how much a busy partition repeats after a crash.
	tick = time.Second
	// renewalsPerLease is how often a lease is renewed within failoverTimeout. Writes
	// stop when one of these parts is left, which gives those under way time to land.
	renewalsPerLease = 4
)

var errClosed = errors.New("the worker is shutting down")

// Config is what a committer is made with.
type Config struct {
	Store    *metadata.Store
	Pipeline *metadata.Pipeline
	// Appended is told of the queues that a commit has touched, before the board or any
	// caller learns of the commit. A gate that opened first would let a key pass its queue.
	Appended func(metadata.Touched, []metadata.Entry)
	// Board is told of the progress that is committed.
	Board *gate.Board
	// ByDetector reports whether new partitions are the detector's to schedule.
	ByDetector func() bool
	// OnUnassigned is told when a commit has left partitions for others to take.
	OnUnassigned func()
	// Permit is told until when the worker may start writes, and by when they must be
	// over, as its leases are renewed. Both are zero while it has none.
	Permit func(startBy, endBy time.Time)
}

// A Committer makes all the checkpoints of one pipeline on one worker, one commit
// at a time, so that a thousand partitions do not make a thousand transactions.
type Committer struct {
	Config
	wake    chan struct{}
	stop    context.CancelFunc
	stopped chan struct{}

	mu       sync.Mutex
	requests []*request
	shards   map[*Shard]bool
	// elsewhere counts the partitions of other workers' shards.
	elsewhere int
}

// NewCommitter returns a committer. The caller must close it.
func NewCommitter(config Config) *Committer {
	ctx, stop := context.WithCancel(context.Background())
	c := &Committer{
		Config: config, shards: make(map[*Shard]bool),
		wake: make(chan struct{}, 1), stop: stop, stopped: make(chan struct{}),
	}
	go c.run(ctx)
	return c
}

// Close stops the commits.
func (c *Committer) Close() {
	c.stop()
	<-c.stopped
}

// OpenShard starts to record a shard whose lease was asked for at a time, and returns its partitions.
func (c *Committer) OpenShard(leased metadata.LeasedShard, askedAt time.Time, owner Owner) (*Shard, []Partition) {
	s := &Shard{committer: c, lease: leased.ShardLease, owner: owner, ledgers: make(map[*Ledger]bool)}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.shards[s] = true
	if len(c.shards) == 1 {
		c.permit(askedAt)
	}
	return s, s.open(leased.Partitions)
}

// CountElsewhere says how many partitions other workers' shards have.
func (c *Committer) CountElsewhere(partitions int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.elsewhere = partitions
}

func (s *Shard) submit(r *request) error {
	c := s.committer
	r.shard, r.done = s, make(chan error, 1)
	c.mu.Lock()
	c.requests = append(c.requests, r)
	c.mu.Unlock()
	wait.Nudge(c.wake)
	select {
	case err := <-r.done:
		return err
	case <-c.stopped:
		return errClosed
	}
}

func (c *Committer) leaseTime() time.Duration {
	return time.Duration(c.Pipeline.Settings.FailoverTimeout)
}

// permit needs the lock. renewedAt is no later than the time that the store has of any lease.
func (c *Committer) permit(renewedAt time.Time) {
	if len(c.shards) == 0 {
		c.Permit(time.Time{}, time.Time{})
		return
	}
	end := renewedAt.Add(c.leaseTime())
	c.Permit(end.Add(-c.leaseTime()/renewalsPerLease), end)
}

func (c *Committer) run(ctx context.Context) {
	defer close(c.stopped)
	renewal := min(c.leaseTime()/renewalsPerLease, 2*tick)
	ticker := time.NewTicker(min(tick, renewal))
	defer ticker.Stop()
	var last time.Time
	for {
		ticked := false
		select {
		case <-ticker.C:
			ticked = true
		case <-c.wake:
		case <-ctx.Done():
			return
		}
		for ctx.Err() == nil {
			b := c.gather(ticked, ticked && time.Since(last) >= renewal-tick/2)
			if b == nil {
				break
			}
			last = time.Now()
			c.commit(b, last)
			if !b.more {
				break
			}
		}
	}
}

func (c *Committer) commit(b *batch, began time.Time) {
	var partitions []metadata.Checkpoint
	for _, e := range b.entries {
		partitions = append(partitions, e.Checkpoint)
	}
	shards := slices.Collect(maps.Keys(b.shards))
	checkpoints := make([]metadata.ShardCheckpoint, len(shards))
	for i, s := range shards {
		checkpoints[i] = *b.shards[s]
	}
	ctx, cancel := context.WithTimeout(context.Background(), CommitTimeout)
	defer cancel()
	list, err := c.Store.Checkpoint(ctx, c.Pipeline, partitions, checkpoints...)

	receipts := make(map[*Shard]metadata.Receipt)
	for i, s := range shards {
		if err != nil {
			receipts[s] = metadata.Receipt{Err: err}
		} else {
			receipts[s] = list[i]
		}
		// Before writes are permitted again, so that none of them is a lost shard's.
		if lost := receipts[s].Err; lost != nil {
			s.owner.Lost(lost)
		} else if entries := b.shards[s].Append; len(entries) > 0 {
			c.Appended(receipts[s].Touched, entries)
		}
	}
	// The ledgers of what shards have gained exist before the next commit, whose floors must count them.
	for s, partitions := range c.settle(b, receipts, began) {
		s.owner.Gained(partitions)
	}
	for _, r := range b.requests {
		r.done <- receipts[r.shard].Err
	}
	if slices.ContainsFunc(list, func(r metadata.Receipt) bool { return r.Unassigned }) {
		c.OnUnassigned()
	}
}

// settle acts on a commit's receipts, and returns the partitions that shards have gained.
func (c *Committer) settle(b *batch, receipts map[*Shard]metadata.Receipt, began time.Time) map[*Shard][]Partition {
	c.mu.Lock()
	defer c.mu.Unlock()
	for l, e := range b.entries {
		if receipts[l.shard].Err != nil || e.partly {
			continue
		}
		l.Advance(Mark{e.Position, e.Changes})
		c.Board.Publish(l.id, gate.Progress{Finished: e.Finish, Position: e.Position})
		if e.Finish || e.Release {
			l.shard.drop(l)
		}
	}
	gained := make(map[*Shard][]Partition)
	for s, receipt := range receipts {
		s.lease.Lease, s.err = receipt.Lease, receipt.Err
		if len(receipt.Taken) > 0 {
			gained[s] = s.open(receipt.Taken)
		}
		if s.err != nil || b.shards[s].Release {
			delete(c.shards, s)
			for l := range s.ledgers {
				c.Board.Closed(l.id)
			}
		}
	}
	c.permit(began)
	return gained
}
