package simulation

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// A breach is a promise that was broken, at a line of the trace. row is zero if it is about none.
type breach struct {
	text string
	row  rowKey
	line int
}

// A changeName tells a change from all others.
type changeName struct {
	row         rowKey
	transaction string
}

func nameOf(c *tideline.Change) changeName { return changeName{rowKeyOf(c), c.Transaction.ID} }

// A checker holds a run to the promises.
type checker struct {
	plan  *plan
	trace *trace
	// store is reached with no delay and no fault.
	store *metadata.Store
	// all is in commit order, and sizes counts each transaction's.
	all    []*owed
	byName map[changeName]*owed
	sizes  map[string]int

	mu     sync.Mutex
	breach *breach
	// settled counts the leading changes of all that are.
	settled int
	// published is the last stored watermark that was seen, in its epoch.
	published time.Time
	epoch     int64
	// writing counts each worker's writes of transactions that the sink is working on.
	writing map[*worker]int
}

func newChecker(p *plan, t *trace, store *metadata.Store, all []*owed) *checker {
	c := &checker{
		plan: p, trace: t, store: store, all: all,
		byName: make(map[changeName]*owed), sizes: make(map[string]int), writing: make(map[*worker]int),
	}
	for _, o := range all {
		c.byName[changeName{o.row, o.transaction}] = o
		c.sizes[o.transaction]++
	}
	return c
}

func (c *checker) firstBreach() *breach {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.breach
}

func (c *checker) fail(row rowKey, format string, args ...any) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.failLocked(row, format, args...)
}

func (c *checker) failLocked(row rowKey, format string, args ...any) {
	if c.breach == nil {
		text := fmt.Sprintf(format, args...)
		c.breach = &breach{text: text, row: row, line: c.trace.add("checker", "%s", text)}
	}
}

// identify requires that each change is one that is owed, with its values, even in a write that fails.
func (c *checker) identify(changes []tideline.Change) (w write) {
	for i := range changes {
		change := &changes[i]
		name := nameOf(change)
		values := cellsOf(change.New)
		o := c.byName[name]
		switch {
		case o == nil:
			c.fail(name.row, "leaked: the sink was sent %s in %q, which it must not get", name.row, name.transaction)
		case o.op != change.Op, !o.at.Equal(change.CommitTime), !maps.Equal(values, o.written):
			c.fail(name.row, "altered: %s is %s %v, and not %s %v", o, change.Op, values, o.op, o.written)
		default:
			w = append(w, o)
		}
	}
	return w
}

// enter requires that the sink works on the transactions of one worker at a time. A write
// leaves once it is answered or given up, so one that lands late does not count.
func (c *checker) enter(writer *worker, w write) (leave func()) {
	if !c.plan.keepsTransactions() || len(w) == 0 || w[0].transaction == "" {
		return func() {}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for other, writes := range c.writing {
		if other != writer && writes > 0 && !other.link.isFrozen() {
			c.failLocked(w[0].row, "overlapped: %s writes %s while %s writes too", writer.name, w[0], other.name)
		}
	}
	c.writing[writer]++
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.writing[writer]--
	}
}

// take judges a write that the sink has accepted.
func (c *checker) take(who string, w write) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.trace.add(who, sinkLine+"takes%s", w)
	if c.plan.keepsTransactions() {
		c.requireWhole(w)
	}
	for _, o := range w {
		switch {
		case o.taken && c.plan.climate != stormy:
			c.failLocked(o.row, "repeated: %s came again in a %s run", o, c.plan.climate)
		case o.taken:
			c.trace.count(changeRepeated)
		case o.before != nil && !o.before.isSettled() && !c.isLettered(o.before):
			c.failLocked(o.row, "reordered: %s came before %s", o, o.before)
		}
		o.taken = true
	}
}

// requireWhole requires whole transactions, each after all that were committed before it.
func (c *checker) requireWhole(w write) {
	present := make(map[string]int)
	for _, o := range w {
		present[o.transaction]++
	}
	unchecked := c.all[c.settled:]
	for i, o := range w {
		if o.transaction == "" {
			continue
		}
		if present[o.transaction] != c.sizes[o.transaction] {
			c.failLocked(o.row, "torn: %s came without the rest of its transaction", o)
		}
		for len(unchecked) > 0 && unchecked[0].at.Before(o.at) {
			earlier := unchecked[0]
			unchecked = unchecked[1:]
			if !earlier.isSettled() && !slices.Contains(w[:i], earlier) {
				c.failLocked(earlier.row, "reordered: the transaction of %s came before that of %s", o, earlier)
			}
		}
	}
}

func (c *checker) isLettered(o *owed) bool {
	c.readLetters()
	return o.lettered
}

// noteLetters must be called before a dead letter is removed.
func (c *checker) noteLetters() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.readLetters()
}

func (c *checker) readLetters() {
	letters, err := c.store.DeadLetters(context.Background(), pipelineName)
	if err != nil {
		c.failLocked(rowKey{}, "the dead letters cannot be read: %v", err)
	}
	for _, letter := range letters {
		_, item, _ := c.store.DeadLetter(context.Background(), pipelineName, letter.ID) // it may have gone since
		change, err := item.Change()
		if err != nil {
			continue
		}
		o := c.byName[nameOf(&change)]
		if o != nil && !o.lettered {
			o.lettered = true
			c.trace.count(letterSeen)
		}
	}
}

// requireSettledBefore requires that every change before a time is in the sink or a dead letter.
func (c *checker) requireSettledBefore(t time.Time, what string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for ; c.settled < len(c.all) && c.all[c.settled].at.Before(t); c.settled++ {
		o := c.all[c.settled]
		if !o.isSettled() && !c.isLettered(o) {
			c.failLocked(o.row, "lost: %s has passed %s, which was committed %s before it", what, o, t.Sub(o.at))
			return
		}
	}
}

// judge holds a survey to the promises of the watermark.
func (c *checker) judge(survey *metadata.Survey) {
	c.requireSettledBefore(survey.Watermark(), "the watermark")
	c.mu.Lock()
	defer c.mu.Unlock()
	p := survey.Pipeline
	if p.Epoch >= c.epoch && p.Watermark.Before(c.published) {
		c.failLocked(rowKey{}, "regressed: the watermark went back by %s", c.published.Sub(p.Watermark))
	}
	if p.Epoch >= c.epoch {
		c.published = p.Watermark
	}
	if from := survey.Notes.Skip.From; !from.IsZero() {
		c.failLocked(rowKey{}, "skipped: status says that partitions were left unread from %s", from)
	}
}

// forgetWatermark lets the watermark begin anew in an epoch, after a rewind or a delete.
func (c *checker) forgetWatermark(epoch int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.epoch = epoch
	c.published = time.Time{}
}
