package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/gate"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// CommitTimeout bounds a commit. It is not cancelled with its caller, who
	// could then not tell whether it happened.
	CommitTimeout = 15 * time.Second
	// tick is how much a busy partition repeats after a crash.
	tick = time.Second
	// beatsPerFailover is how often a shard shows that it lives, within the time
	// after which another worker takes it.
	beatsPerFailover = 4
)

var errClosed = errors.New("the worker is shutting down")

// A request is a commit that someone waits for.
type request struct {
	ledger          *Ledger
	finish, release bool
	endedAt         time.Time

	shard *Shard
	take  []string

	receipt Receipt
	done    chan error
}

// A Committer makes all the checkpoints of one pipeline on one worker, one commit
// at a time, so that a thousand partitions do not make a thousand transactions.
type Committer struct {
	store    *metadata.Store
	pipeline *metadata.Pipeline
	board    *gate.Board
	// onLoose is told when a commit has left partitions for others to take.
	onLoose func()

	wake    chan struct{}
	stop    context.CancelFunc
	stopped chan struct{}

	mu       sync.Mutex
	requests []*request
	// own are the ledgers with leases of their own.
	own    map[*Ledger]bool
	shards map[*Shard]bool
	// elsewhere counts the partitions of other workers' shards.
	elsewhere int
}

// NewCommitter returns a committer, which tells the board of what it commits.
// The caller must close it.
func NewCommitter(store *metadata.Store, pipeline *metadata.Pipeline, board *gate.Board, onLoose func()) *Committer {
	ctx, stop := context.WithCancel(context.Background())
	c := &Committer{
		store: store, pipeline: pipeline, board: board, onLoose: onLoose,
		wake: make(chan struct{}, 1), stop: stop, stopped: make(chan struct{}),
		own: make(map[*Ledger]bool), shards: make(map[*Shard]bool),
	}
	go c.run(ctx)
	return c
}

// Close stops the commits.
func (c *Committer) Close() {
	c.stop()
	<-c.stopped
}

// Open returns the ledger of a partition that has just been given a lease of its
// own. lost is called if a commit fails. The caller must finish, release or drop it.
func (c *Committer) Open(p metadata.Partition, lease int64, lost func(error)) *Ledger {
	c.mu.Lock()
	defer c.mu.Unlock()
	l := c.newLedger(p)
	l.lease, l.lost, c.own[l] = lease, lost, true
	return l
}

func (c *Committer) newLedger(p metadata.Partition) *Ledger {
	c.board.Opened(p.ID, p.Position())
	return &Ledger{committer: c, id: p.ID, mark: Mark{p.Position(), p.Changes}, writtenAt: time.Now()}
}

// Drop forgets a ledger with a lease of its own. It may be repeated.
func (c *Committer) Drop(l *Ledger) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.drop(l)
}

func (c *Committer) drop(l *Ledger) {
	if c.own[l] || l.shard != nil && l.shard.ledgers[l] {
		c.board.Closed(l.id)
	}
	if delete(c.own, l); l.shard != nil {
		delete(l.shard.ledgers, l)
	}
}

// CountElsewhere says how many partitions other workers' shards have.
func (c *Committer) CountElsewhere(partitions int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.elsewhere = partitions
}

func (c *Committer) request(r *request) (Receipt, error) {
	r.done = make(chan error, 1)
	c.mu.Lock()
	c.requests = append(c.requests, r)
	c.mu.Unlock()
	wait.Nudge(c.wake)
	select {
	case err := <-r.done:
		return r.receipt, err
	case <-c.stopped:
		return Receipt{}, errClosed
	}
}

func (c *Committer) run(ctx context.Context) {
	defer close(c.stopped)
	beat := min(time.Duration(c.pipeline.Settings.FailoverTimeout)/beatsPerFailover, 2*tick)
	ticker := time.NewTicker(min(tick, cmp.Or(beat, tick)))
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
		for more := true; more && ctx.Err() == nil; {
			b := c.gather(ticked, ticked && time.Since(last) >= beat-tick/2)
			if more = b.more; len(b.checkpoints)+len(b.shards) > 0 {
				last = time.Now()
				committing, cancel := context.WithTimeout(context.Background(), CommitTimeout)
				receipts, err := c.store.Checkpoint(committing, c.pipeline, b.checkpoints, b.shardCheckpoints...)
				cancel()
				c.settle(b, receipts, err)
			}
		}
	}
}

// settle acts on a commit's receipts. The ledgers of the partitions that shards
// have gained exist before the next commit, whose floors must count them.
func (c *Committer) settle(b *batch, receipts metadata.Receipts, err error) {
	receiptOf := func(receipts []metadata.Receipt, i int) metadata.Receipt {
		if err != nil {
			return metadata.Receipt{Err: err}
		}
		return receipts[i]
	}
	var then []func()
	loose, first := false, true
	c.mu.Lock()
	for i, s := range b.shards {
		receipt := receiptOf(receipts.Shards, i)
		if gained := s.open(receipt.Taken); len(gained) > 0 {
			then = append(then, func() { s.holder.Gained(gained) })
		}
		if receipt.Err != nil {
			s.err, then = receipt.Err, append(then, func() { s.holder.Lost(receipt.Err) })
		}
	}
	for i, e := range b.entries {
		receipt, checkpoint, l := receiptOf(receipts.Partitions, i), b.checkpoints[i], e.ledger
		loose = loose || len(receipt.Loose) > 0
		switch {
		case receipt.Err != nil && l.lost != nil:
			l.undo(checkpoint)
			then = append(then, func() { l.lost(receipt.Err) })
		case receipt.Err == nil && !e.partly:
			c.board.Publish(l.id, gate.Progress{Finished: checkpoint.Finish, Position: checkpoint.Position})
		}
		if receipt.Err == nil && (checkpoint.Finish || checkpoint.Release) {
			c.drop(l)
		}
		for _, r := range e.requests {
			r.receipt = Receipt{append(r.receipt.Existing, receipt.Existing...), append(r.receipt.Loose, receipt.Loose...), first}
			if receipt.Err == nil && e.partly {
				c.requests = append(c.requests, r)
			} else {
				then = append(then, func() { r.done <- receipt.Err })
			}
		}
		first = first && (!checkpoint.Finish || receipt.Err != nil)
	}
	for i, s := range b.shards {
		if s.err != nil || b.shardCheckpoints[i].Release {
			c.retire(s)
		}
	}
	for _, r := range b.shardRequests {
		failure := r.shard.err
		then = append(then, func() { r.done <- failure })
	}
	c.mu.Unlock()
	for _, act := range then {
		act()
	}
	if loose {
		c.onLoose()
	}
}

func (c *Committer) retire(s *Shard) {
	delete(c.shards, s)
	for l := range s.ledgers {
		c.board.Closed(l.id)
	}
}

// undo puts back the announcements of a commit that failed, which a release may still make.
func (l *Ledger) undo(failed metadata.Checkpoint) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.announce = append(failed.Announce[:len(failed.Announce):len(failed.Announce)], l.announce...)
}
