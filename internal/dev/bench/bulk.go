package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"time"

	"go.temporal.io/sdk/temporal"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// An update is one transaction over many rows of items, and a change of one
// row of orders that comes behind it in the stream.
type update struct {
	at    time.Time
	rows  []arrival
	other arrival
}

// commitUpdate returns at the update's commit time. That is set ahead, so that
// a pipeline gets no head start while the simulator encodes the rows.
func (l *live) commitUpdate(ctx context.Context, rows int) (update, error) {
	const rowsARecord, leadARow = 100, 40 * time.Microsecond
	var records []simulator.Record
	for first := 0; first < rows; first += rowsARecord {
		var values []simulator.Row
		for id := first; id < min(first+rowsARecord, rows); id++ {
			values = append(values, simulator.Row{"id": id, "a": liveValue})
		}
		records = append(records, items.Update(l.tokens[first*len(l.tokens)/rows], values...))
	}
	other := orders.Insert(l.tokens[0], simulator.Row{"id": rows, "a": liveValue})
	at := time.Now().Add(200*time.Millisecond + time.Duration(rows)*leadARow).Truncate(time.Microsecond)
	l.timeline.Transact(at, simulator.Transaction{Records: records},
		simulator.Transaction{Records: []simulator.Record{other}})
	u := update{at: at, other: arrival{key: int64(rows), commit: at.UnixNano()}}
	for id := range rows {
		u.rows = append(u.rows, arrival{key: int64(id), commit: at.UnixNano()})
	}
	return u, wait.Sleep(ctx, time.Until(at))
}

// refuse has the webhook answer 422 to each request with a matching change.
func (l *live) refuse(matches func(tideline.Change) bool) {
	l.setMood(func(_ context.Context, changes []tideline.Change) int {
		if slices.ContainsFunc(changes, matches) {
			return http.StatusUnprocessableEntity
		}
		return http.StatusOK
	})
}

func (l *live) cli(ctx context.Context, args ...string) *exec.Cmd {
	command := exec.CommandContext(ctx, l.rig.cliPath, args...)
	command.Env = slices.Concat(os.Environ(), l.rig.env(), []string{"TIDELINE_TASK_QUEUE=" + l.name})
	return command
}

// release mends the sink, gives `tideline keys retry` its arguments, and
// returns the time until the last of the changes arrives.
func (l *live) release(ctx context.Context, changes []arrival, args ...string) (time.Duration, error) {
	began := time.Now()
	l.setMood(nil)
	if output, err := l.cli(ctx, append([]string{"keys", "retry", l.name}, args...)...).CombinedOutput(); err != nil {
		return 0, fmt.Errorf("tideline keys retry: %w\n%.1000s", err, output)
	}
	last, err := l.awaitAll(ctx, changes)
	return last.Sub(began), err
}

// counts are from `tideline status`.
type counts struct{ HeldKeys, DeadLetters, QueuedChanges int }

// untilStatus returns the time of the first look that meets the condition.
func (l *live) untilStatus(ctx context.Context, what string, condition func(counts) bool) (at time.Time, err error) {
	const pause = 250 * time.Millisecond // each look starts a process
	var status struct {
		counts
		At time.Time
	}
	err = l.until(ctx, what, func() bool {
		output, _ := l.cli(ctx, "status", l.name, "--json").Output() // it exits with 3 while anything is held
		if json.Unmarshal(output, &status) == nil && condition(status.counts) {
			return true
		}
		time.Sleep(pause)
		return false
	})
	if err != nil {
		return at, fmt.Errorf("with %+v: %w", status.counts, err)
	}
	return status.At, nil
}

// restartInExpress is what status advises when workflow cannot keep up.
func (l *live) restartInExpress(ctx context.Context) error {
	if err := l.rig.client.CancelWorkflow(ctx, l.name, ""); err != nil {
		return err
	}
	if err := l.rig.client.GetWorkflow(ctx, l.name, "").Get(ctx, nil); !temporal.IsCanceledError(err) {
		return l.worker.explain(fmt.Errorf("the pipeline did not stop as asked: %w", err))
	}
	l.settings.Sequencing = tideline.SequencingExpress
	return l.startWorkflow(ctx)
}

func (r *rig) refusedTableExpress(ctx context.Context) error {
	return r.refusedTable(ctx, tideline.SequencingExpress)
}

func (r *rig) refusedTableWorkflow(ctx context.Context) error {
	return r.refusedTable(ctx, tideline.SequencingWorkflow)
}

func (r *rig) refusedTable(ctx context.Context, sequencing tideline.Sequencing) error {
	rows := r.scaled(50_000, 300)
	label := fmt.Sprintf("`%s`, %s rows of a refused table: ", sequencing, number(float64(rows)))
	l, err := r.startLive(ctx, sequencing, 1)
	if err != nil {
		return err
	}
	l.refuse(func(c tideline.Change) bool { return c.Table == items.Name })
	u, err := l.commitUpdate(ctx, rows)
	if err != nil {
		return err
	}
	arrived, err := l.await(ctx, u.other)
	if err != nil {
		return err
	}
	r.atMost(label+"until another table's change behind them arrives", arrived.Sub(u.at).Seconds(), 5, "s")
	_, err = l.untilStatus(ctx, "the rows are queued", func(c counts) bool {
		return c.QueuedChanges == rows
	})
	if err != nil {
		return err
	}
	check := tally.exactly
	if sequencing == tideline.SequencingWorkflow { // a workflow for each row would take half an hour
		if err := l.restartInExpress(ctx); err != nil {
			return err
		}
		if _, err := l.await(ctx, l.commitTo(orders, l.tokens[0], rows+1)); err != nil {
			return err
		}
		check = tally.inOrder
	}
	took, err := l.release(ctx, u.rows, "--table", items.Name)
	if err != nil {
		return err
	}
	if sequencing == tideline.SequencingExpress {
		r.note(label+"from their release until all have arrived", took.Seconds(), "s")
	}
	return l.end(ctx, check)
}

const (
	// sickEvery spreads the refused keys evenly, which makes them hardest to find.
	sickEvery = 20
	// keysASecond is the target for holding, releasing and burying.
	keysASecond = 500
)

// refuseKeys has every twentieth row of an update refused. It returns those
// rows, and how long it took to set them aside and to deliver the others.
func (r *rig) refuseKeys(
	ctx context.Context, policy tideline.BadChangePolicy,
) (l *live, sick []arrival, took time.Duration, err error) {
	l, err = r.newLive(ctx, tideline.SequencingExpress, 8)
	if err != nil {
		return nil, nil, 0, err
	}
	rows := r.scaled(2000, 20) * sickEvery
	l.settings.OnBadChange, l.settings.Limits.HeldKeys = policy, 2*rows/sickEvery
	l.refuse(func(c tideline.Change) bool { return c.Table == items.Name && idOf(c)%sickEvery == 0 })
	if err := l.open(ctx); err != nil {
		return nil, nil, 0, err
	}
	u, err := l.commitUpdate(ctx, rows)
	if err != nil {
		return nil, nil, 0, err
	}
	healthy := []arrival{u.other}
	for _, a := range u.rows {
		if a.key%sickEvery == 0 {
			sick = append(sick, a)
		} else {
			healthy = append(healthy, a)
		}
	}
	if _, err := l.awaitAll(ctx, healthy); err != nil {
		return nil, nil, 0, err
	}
	at, err := l.untilStatus(ctx, "the refused rows are set aside", func(c counts) bool {
		return policy == tideline.Hold && c.HeldKeys == len(sick) ||
			policy == tideline.DeadLetter && c.DeadLetters == len(sick)
	})
	fmt.Printf("  %d requests\n", l.receiver.Requests())
	return l, sick, at.Sub(u.at), err
}

func sickLabel(sick []arrival) string {
	return fmt.Sprintf("%s refused keys among %s: ", number(float64(len(sick))), number(float64(len(sick)*sickEvery)))
}

func (r *rig) heldKeys(ctx context.Context) error {
	l, sick, took, err := r.refuseKeys(ctx, tideline.Hold)
	if err != nil {
		return err
	}
	r.atLeast(sickLabel(sick)+"found and held", float64(len(sick))/took.Seconds(), keysASecond, "keys a second")
	took, err = l.release(ctx, sick, "--all")
	if err != nil {
		return err
	}
	r.atLeast(sickLabel(sick)+"released", float64(len(sick))/took.Seconds(), keysASecond, "keys a second")
	return l.end(ctx, tally.exactly)
}

func (r *rig) deadLetters(ctx context.Context) error {
	l, sick, took, err := r.refuseKeys(ctx, tideline.DeadLetter)
	if err != nil {
		return err
	}
	r.atLeast(sickLabel(sick)+"found and made dead letters",
		float64(len(sick))/took.Seconds(), keysASecond, "keys a second")
	return l.end(ctx, func(t tally, all int) error { return t.exactly(all - len(sick)) })
}

func (r *rig) switchToExpress(ctx context.Context) error {
	rows := r.scaled(5000, 300)
	label := fmt.Sprintf("`workflow`, an update of %s rows: ", number(float64(rows)))
	l, err := r.startLive(ctx, tideline.SequencingWorkflow, 1)
	if err != nil {
		return err
	}
	u, err := l.commitUpdate(ctx, rows)
	if err != nil {
		return err
	}
	arrived, err := l.await(ctx, u.other)
	if err != nil {
		return err
	}
	r.note(label+"until another table's change behind it arrives", arrived.Sub(u.at).Seconds(), "s")
	switched := time.Now()
	if err := l.restartInExpress(ctx); err != nil {
		return err
	}
	last, err := l.awaitAll(ctx, u.rows)
	if err != nil {
		return err
	}
	if last.Before(switched) {
		return fmt.Errorf("all %d rows had arrived before the switch, so the other table had no turn", rows)
	}
	r.atMost(label+"from the order to stop until `express` has delivered it", last.Sub(switched).Seconds(), 15, "s")
	return l.end(ctx, tally.inOrder)
}
