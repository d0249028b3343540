package sinktest

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// A trial is one case's target, and what it has been sent.
type trial struct {
	Target
	patience time.Duration

	mu sync.Mutex
	// sent has each change once, and all are of one table.
	sent []tideline.Change
}

// write sends changes as a worker does: again after a transient error, in a slice that is then used again.
func (t *trial) write(ctx context.Context, changes []tideline.Change) error {
	before := jsonOf(changes)
	for began := time.Now(); ; {
		lent := slices.Clone(changes)
		err := t.Sink.Write(ctx, lent)
		if !bytes.Equal(before, jsonOf(lent)) {
			return errors.New("the write has modified its changes")
		}
		clear(lent)
		if err == nil {
			t.note(changes)
			return nil
		}
		if sink.Classify(err).Class != tideline.Transient || !t.pause(ctx, began) {
			return fmt.Errorf("the write has failed: %w", err)
		}
	}
}

// pause reports whether there is time for another try.
func (t *trial) pause(ctx context.Context, began time.Time) bool {
	return time.Since(began) < t.patience && wait.Sleep(ctx, t.patience/100) == nil
}

func jsonOf(changes []tideline.Change) (text []byte) {
	for i := range changes {
		text = changes[i].AppendJSON(text)
	}
	return text
}

func (t *trial) note(changes []tideline.Change) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, c := range changes {
		if !slices.ContainsFunc(t.sent, func(other tideline.Change) bool { return other.ID == c.ID }) {
			t.sent = append(t.sent, c)
		}
	}
}

// requireAll requires the destination to have what was sent.
func (t *trial) requireAll(ctx context.Context) error {
	if buffered, ok := t.Sink.(tideline.BufferedSink); ok {
		if err := buffered.Flush(ctx); err != nil {
			return fmt.Errorf("the flush has failed: %w", err)
		}
	}
	for began := time.Now(); ; {
		err := t.compare(byRow(t.sent), byRow(t.Read(t.sent[0].Table)))
		if err == nil || !t.pause(ctx, began) {
			return err
		}
	}
}

func byRow(changes []tideline.Change) map[string][]tideline.Change {
	rows := make(map[string][]tideline.Change)
	for _, c := range changes {
		rows[c.Key.String()] = append(rows[c.Key.String()], c)
	}
	return rows
}

func (t *trial) compare(sent, stored map[string][]tideline.Change) error {
	for key := range stored {
		if sent[key] == nil {
			return fmt.Errorf("the destination has a row %s, which was not sent", key)
		}
	}
	compareRow := t.compareEvents
	if t.KeepsRows {
		compareRow = t.compareState
	}
	for key := range sent {
		if err := compareRow(sent[key], stored[key]); err != nil {
			return fmt.Errorf("row %s: %w", key, err)
		}
	}
	return nil
}

func (t *trial) compareState(sent, stored []tideline.Change) error {
	switch last := sent[len(sent)-1]; {
	case last.Op == tideline.Delete && len(stored) > 0:
		return errors.New("it was deleted, and is there")
	case last.Op == tideline.Delete:
		return nil
	case len(stored) != 1:
		return fmt.Errorf("it is there %d times", len(stored))
	default:
		return t.compareValues(last, stored[0])
	}
}

// compareEvents lets a change come again at any time after its first arrival.
func (t *trial) compareEvents(sent, stored []tideline.Change) error {
	next := 0
	for _, got := range stored {
		isSame := func(c tideline.Change) bool { return t.compareValues(c, got) == nil }
		switch {
		case next < len(sent) && isSame(sent[next]):
			next++
		case slices.ContainsFunc(sent[:next], isSame):
		case next < len(sent):
			return fmt.Errorf("change %d is lost, changed or overtaken: %w", next+1, t.compareValues(sent[next], got))
		default:
			return fmt.Errorf("it has a change that was not sent: %s", got.New)
		}
	}
	if next < len(sent) {
		return fmt.Errorf("%d of its %d changes have arrived", next, len(sent))
	}
	return nil
}

// compareValues takes a column that is absent for NULL.
func (t *trial) compareValues(sent, stored tideline.Change) error {
	if (sent.New == nil) != (stored.New == nil) {
		return fmt.Errorf("sent %s, and found %s", jsonText(sent.New), jsonText(stored.New))
	}
	for _, column := range sent.Columns {
		want, wasSent := sent.New.Get(column.Name)
		got, _ := stored.New.Get(column.Name)
		if got = jsonText(got); wasSent && !t.isEqual(column.Type, want, got) {
			return fmt.Errorf("sent %s in column %s, and found %s", want, column.Name, got)
		}
	}
	return nil
}

func jsonText(value []byte) []byte {
	if value == nil {
		return []byte("null")
	}
	return value
}

func (t *trial) isEqual(of tideline.Type, sent, stored json.RawMessage) bool {
	if t.Equal != nil {
		return t.Equal(of, sent, stored)
	}
	var a, b any
	return json.Unmarshal(sent, &a) == nil && json.Unmarshal(stored, &b) == nil && reflect.DeepEqual(a, b)
}
