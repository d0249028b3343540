package lane

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/engine/queue"
	"github.com/tideline-cdc/tideline/internal/engine/write"
	"github.com/tideline-cdc/tideline/internal/order/frontier"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// This file has whole transactions written, and stops at one that cannot go.

const (
	// queuePoll is how often transactions that wait for queues, or for an operator, look again.
	queuePoll = 100 * time.Millisecond
	// namedRows is how many of a refused transaction's rows status shows.
	namedRows = 5
)

var errDraining = errors.New("the lane is closing")

// A line has transactions written in their order. The writer paces it, and finds the one at fault.
type line struct {
	queues *queue.Queues
	notes  func() metadata.Notes
	// advance is told of a time before which every transaction is written.
	advance  func(time.Time)
	draining <-chan struct{}

	// stoppedAt is when the present trouble began, or zero.
	stoppedAt time.Time
}

func (l *line) write(ctx context.Context, batch []frontier.Transaction) error {
	for len(batch) > 0 {
		n, err := l.writeSome(ctx, batch)
		if err != nil {
			return err
		}
		batch = batch[n:]
		if n > 0 && len(batch) > 0 {
			l.advance(batch[0].CommitTime)
		}
	}
	return nil
}

// writeSome returns how many of the leading transactions are done.
func (l *line) writeSome(ctx context.Context, batch []frontier.Transaction) (int, error) {
	first, ruling := &batch[0], l.notes().Ruling
	miscounted := l.check(first)
	switch {
	case l.queues.Any(): // what is queued is older, or a repair that a later change must not overtake
		return 0, l.pause(ctx)
	case ruling.Transaction == first.ID && ruling.Split:
		return 1, l.writeInParts(ctx, first)
	case ruling.Transaction == first.ID:
		return 1, l.skip(ctx, first.Changes)
	case miscounted != nil:
		refusal := &tideline.SinkError{Class: tideline.NeedsOperator, Hint: miscounted.Error(), Err: sink.ErrTooLarge}
		l.report(first, &write.Failure{SinkError: refusal}, 1)
		return 0, l.pause(ctx)
	}

	run := &write.Run{Origin: write.FromTransactions}
	n := 0
	for ; n < len(batch) && l.check(&batch[n]) == nil && (n == 0 || batch[n].ID != ruling.Transaction); n++ {
		run.Changes = appendChanges(run.Changes, batch[n].Changes)
	}
	err := l.send(ctx, run, ruling, func() *frontier.Transaction { return first })
	done := 0
	for sent := run.Sent; err == nil && done < n && sent >= len(batch[done].Changes); done++ {
		sent -= len(batch[done].Changes)
	}
	return done, err
}

// send returns once some more of the run is in the sink, or an operator has ruled anew.
// culprit returns what a failure is about.
func (l *line) send(
	ctx context.Context, run *write.Run, ruling metadata.Ruling, culprit func() *frontier.Transaction,
) error {
	for run.Sent < len(run.Changes) && l.notes().Ruling == ruling {
		if err := l.queues.Writer.Write(ctx, run); err != nil {
			return err
		}
		if run.Failure == nil {
			l.resume()
			break
		}
		l.report(culprit(), run.Failure, run.Failures)
		// The writer has its own pause, during which an order or a stop must be heard.
		for paused := true; paused && l.notes().Ruling == ruling; paused = l.queues.Writer.IsPaused() {
			if err := l.pause(ctx); err != nil {
				return err
			}
		}
	}
	return nil
}

func (l *line) pause(ctx context.Context) error {
	select {
	case <-time.After(queuePoll):
		return nil
	case <-l.draining:
		return errDraining
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func appendChanges(to []*rowcodec.Change, changes []rowcodec.Change) []*rowcodec.Change {
	for i := range changes {
		to = append(to, &changes[i])
	}
	return to
}

// check compares a transaction with Spanner's counts, where those can be relied on.
func (l *line) check(tx *frontier.Transaction) error {
	err := tx.Check()
	if p := l.queues.Pipeline; err == nil || p.Emulated || p.Omits || !tx.CommitTime.After(l.notes().ReadAhead) {
		return nil
	}
	return err
}

// report has status say why all transactions wait, unless one more try may well mend that.
func (l *line) report(tx *frontier.Transaction, f *write.Failure, failures int) {
	l.stoppedAt = cmp.Or(l.stoppedAt, time.Now())
	trouble := metadata.Trouble{
		Problem:     write.Describe("writes to the sink fail", f),
		Since:       l.stoppedAt,
		Transaction: tx.ID,
	}
	if f.Class != tideline.Transient {
		trouble.Problem = l.describeRefusal(tx, f)
	}
	if f.Class != tideline.Transient || failures > 1 || f.TimedOut || f.RetryAfter > write.BriefRetryAfter {
		l.queues.Writer.SetTrouble(trouble)
	}
}

func (l *line) resume() {
	if !l.stoppedAt.IsZero() {
		l.stoppedAt = time.Time{}
		l.queues.Writer.SetTrouble(metadata.Trouble{})
	}
}

// describeRefusal has the row by its hash in the hint, and by its key in the error.
func (l *line) describeRefusal(tx *frontier.Transaction, f *write.Failure) metadata.Problem {
	p, rows := l.queues.Pipeline, tx.Changes
	culprit := ""
	if i := slices.IndexFunc(rows, func(c rowcodec.Change) bool { return f.Names(c.ID) || len(rows) == 1 }); i >= 0 {
		rows = rows[i : i+1]
		culprit = fmt.Sprintf(", at row %.12s of %s", p.KeyHash(rows[0].Row), rows[0].Table)
	}
	var keys []string
	for _, c := range rows[:min(len(rows), namedRows)] {
		keys = append(keys, c.Table+" "+c.Key.String())
	}
	if more := len(rows) - len(keys); more > 0 {
		keys = append(keys, fmt.Sprintf("%d more", more))
	}
	way := "mend the cause and it goes on by itself"
	switch {
	case errors.Is(f, sink.ErrTooLarge):
		way = fmt.Sprintf("`tideline transaction split %s %s` applies it in parts", p.Pipeline, tx.ID)
	case f.Class == tideline.BadChange: // otherwise the fault is the sink's, and the next would meet it too
		way += fmt.Sprintf(", or `tideline transaction skip %s %s` moves it to the dead letters", p.Pipeline, tx.ID)
	}
	return metadata.Problem{
		Hint: fmt.Sprintf("the line is stopped at transaction %s of %s%s: %s; %s",
			tx.ID, tx.CommitTime.UTC().Format(time.RFC3339Nano), culprit, f.Hint, way),
		Error: fmt.Sprintf("%s: %s", strings.Join(keys, ", "), f.Error()),
	}
}

// writeInParts tears a transaction, on an operator's order.
func (l *line) writeInParts(ctx context.Context, tx *frontier.Transaction) error {
	if err := l.queues.Store.NoteReadAhead(ctx, l.queues.Pipeline.Term, tx.CommitTime); err != nil {
		return err
	}
	run := &write.Run{Origin: write.FromSplitTransaction, Changes: appendChanges(nil, tx.Changes)}
	rest := func() *frontier.Transaction {
		part := *tx
		part.Changes = tx.Changes[run.Sent:]
		return &part
	}
	for run.Sent < len(run.Changes) {
		ruling := l.notes().Ruling
		if !ruling.Split {
			return l.skip(ctx, tx.Changes[run.Sent:])
		}
		if err := l.send(ctx, run, ruling, rest); err != nil {
			return err
		}
	}
	return nil
}

// skip moves changes to the dead letters, on an operator's order.
func (l *line) skip(ctx context.Context, changes []rowcodec.Change) error {
	letters := make([]metadata.Letter, len(changes))
	for i := range changes {
		item := metadata.ItemOf(&changes[i].Change)
		letters[i] = metadata.Letter{Item: item, Reason: metadata.Skipped, Cause: "its transaction was skipped"}
	}
	l.resume()
	return l.queues.SetAside(ctx, letters)
}
