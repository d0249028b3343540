package simulation

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// An owed is a change that the sink must get. It comes from the timeline, and from
// nothing that Tideline computes.
type owed struct {
	row    string
	number int
	// transaction is empty for a row of the snapshot.
	transaction string
	at          time.Time
	values      simulator.Row
	// before is the row's change before this one, if there is one.
	before *owed

	taken, lettered bool
}

func (o *owed) String() string { return fmt.Sprintf("%s#%d", o.row, o.number) }

func (o *owed) isSettled() bool { return o.taken || o.lettered }

// A write is the changes of one call of the sink.
type write []*owed

func (w write) String() string {
	var b strings.Builder
	for _, o := range w {
		b.WriteString(" " + o.String())
	}
	return b.String()
}

// A breach is a promise that was broken, at a line of the trace.
type breach struct {
	text, row string
	line      int
}

// A checker holds a run to the promises.
type checker struct {
	plan  *plan
	trace *trace
	// store is reached with no delay and no fault.
	store *metadata.Store
	// all is in commit order. byName has it by row and transaction, and sizes counts each transaction's.
	all    []*owed
	byName map[string]*owed
	sizes  map[string]int

	mu     sync.Mutex
	breach *breach
	// settled counts the leading changes of all that are.
	settled int
	// published is the last stored watermark that was seen, in its epoch.
	published time.Time
	epoch     int64
	// mayRepeat is true once something has happened that excuses a repeat.
	mayRepeat bool
}

func newChecker(p *plan, t *trace, store *metadata.Store, changes []simulator.Change, start time.Time) *checker {
	c := &checker{plan: p, trace: t, store: store, byName: make(map[string]*owed), sizes: make(map[string]int), mayRepeat: !p.calm}
	last := make(map[string]*owed)
	owe := func(table string, id int, o *owed) {
		if shaped := p.settings.Source.Mask[table] != nil; shaped && id%filterModulus == 1 {
			return
		} else if _, has := o.values[maskedColumn]; shaped && has {
			o.values = maps.Clone(o.values)
			o.values[maskedColumn] = nil
		}
		o.row = fmt.Sprint(table, "/", id)
		o.before, last[o.row] = last[o.row], o
		c.all = append(c.all, o)
		c.byName[o.row+" in "+o.transaction] = o
		c.sizes[o.transaction]++
	}
	snapshot := p.settings.Source.Snapshot
	for _, table := range tables {
		for id, row := range rowsAt(changes, table.Name, start) {
			if snapshot {
				owe(table.Name, id, &owed{at: start, values: row})
			}
		}
	}
	for _, change := range changes {
		if change.Commit.After(start) || change.Commit.Equal(start) && !snapshot {
			o := &owed{number: change.Counter, transaction: change.Transaction, at: change.Commit, values: change.New}
			owe(change.Table, number(change.Keys["id"]), o)
		}
	}
	return c
}

func (c *checker) firstBreach() *breach {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.breach
}

func (c *checker) fail(row, format string, args ...any) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.failLocked(row, format, args...)
}

func (c *checker) failLocked(row, format string, args ...any) {
	if c.breach == nil {
		text := fmt.Sprintf(format, args...)
		c.breach = &breach{text: text, row: row, line: c.trace.add("checker", "%s", text)}
	}
}

func nameOf(change tideline.Change) (row, name string) {
	row = fmt.Sprint(change.Table, "/", idOf(change.Key))
	return row, row + " in " + change.Transaction.ID
}

// identify requires that each change is one that is owed, with its values, even in a write that fails.
func (c *checker) identify(changes []tideline.Change) (w write) {
	for _, change := range changes {
		row, name := nameOf(change)
		var values simulator.Row
		_ = json.Unmarshal(change.New, &values) // a delete has none
		switch o := c.byName[name]; {
		case o == nil:
			c.fail(row, "leaked: the sink was sent %s, which it must not get", name)
		case !o.at.Equal(change.CommitTime), len(values)+len(o.values) > 0 && !reflect.DeepEqual(values, o.values):
			c.fail(row, "altered: %s has %v, and not %v", o, values, o.values)
		default:
			w = append(w, o)
		}
	}
	return w
}

// take judges a write that the sink has accepted.
func (c *checker) take(who string, w write) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.trace.add(who, sinkLine+"takes%s", w)
	if c.plan.steady && c.plan.settings.Sequencing == tideline.SequencingTransaction {
		c.requireWhole(w)
	}
	for _, o := range w {
		switch {
		case o.taken && !c.mayRepeat:
			c.failLocked(o.row, "repeated: %s came again in a run without faults", o)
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
	for _, o := range w {
		if o.transaction == "" {
			continue
		}
		if present[o.transaction] != c.sizes[o.transaction] {
			c.failLocked(o.row, "torn: %s came without the rest of its transaction", o)
		}
		for _, earlier := range c.all[c.settled:] {
			if !earlier.at.Before(o.at) {
				break
			}
			if !earlier.isSettled() && !slices.Contains(w, earlier) {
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
		c.failLocked("", "the dead letters cannot be read: %v", err)
	}
	for _, letter := range letters {
		_, item, _ := c.store.DeadLetter(context.Background(), pipelineName, letter.ID) // it may have gone since
		change, err := item.Change()
		if err != nil {
			continue
		}
		if _, name := nameOf(change); c.byName[name] != nil && !c.byName[name].lettered {
			c.byName[name].lettered = true
			c.trace.count(letterSeen)
		}
	}
}

// requireSettledBefore requires that every change before a time is in the sink or a dead letter.
func (c *checker) requireSettledBefore(t time.Time, what string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for ; c.settled < len(c.all) && c.all[c.settled].at.Before(t); c.settled++ {
		if o := c.all[c.settled]; !o.isSettled() && !c.isLettered(o) {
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
		c.failLocked("", "the watermark went back by %s", c.published.Sub(p.Watermark))
	}
	if p.Epoch >= c.epoch {
		c.published = p.Watermark
	}
	if from := survey.Notes.Skip.From; !from.IsZero() {
		c.failLocked("", "status says that partitions were left unread from %s", from)
	}
}

// expectRewind excuses what a rewind out of an epoch does.
func (c *checker) expectRewind(from int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.epoch, c.published, c.mayRepeat = from+1, time.Time{}, true
}
