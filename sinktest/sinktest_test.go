package sinktest

import (
	"bytes"
	"context"
	"maps"
	"math/big"
	"slices"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/decode"
)

// A log keeps what its fault leaves of each write.
type log struct {
	fault   func(context.Context, []tideline.Change) []tideline.Change
	mu      sync.Mutex
	changes []tideline.Change
}

func (l *log) Write(ctx context.Context, changes []tideline.Change) error {
	if l.fault != nil {
		changes = l.fault(ctx, changes)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.changes = append(l.changes, changes...)
	return nil
}

func (l *log) target(keepsRows bool) Target {
	return Target{Sink: l, KeepsRows: keepsRows, Read: func(string) []tideline.Change {
		if !keepsRows {
			return l.changes
		}
		rows := make(map[string]tideline.Change)
		for _, c := range l.changes {
			rows[c.Key.String()] = c
		}
		maps.DeleteFunc(rows, func(_ string, c tideline.Change) bool { return c.New == nil })
		return slices.Collect(maps.Values(rows))
	}}
}

func TestARightSinkPasses(t *testing.T) {
	Run(t, func(*testing.T) Target { return new(log).target(false) })
	Run(t, func(*testing.T) Target { return new(log).target(true) })
}

func TestEachFaultIsCaught(t *testing.T) {
	type changes = []tideline.Change
	for name, c := range map[string]struct {
		caughtBy string
		fault    func(context.Context, changes) changes
	}{
		"reverses a write": {"order", func(_ context.Context, write changes) changes {
			write = slices.Clone(write)
			slices.Reverse(write)
			return write
		}},
		"drops deletes": {"repeats", func(_ context.Context, write changes) changes {
			return slices.DeleteFunc(slices.Clone(write), func(c tideline.Change) bool { return c.New == nil })
		}},
		"modifies": {"concurrent keys", func(_ context.Context, write changes) changes {
			write[0].Table = "other"
			return write
		}},
		"claims a cancelled write": {"a cancelled write", func(ctx context.Context, write changes) changes {
			if ctx.Err() != nil {
				return nil
			}
			return write
		}},
		"ignores its context": {"a cancelled write", func(_ context.Context, write changes) changes {
			<-t.Context().Done()
			return write
		}},
		"rounds": {"every type", func(_ context.Context, write changes) changes {
			write = slices.Clone(write)
			write[2].New = bytes.ReplaceAll(write[2].New, []byte("9007199254740993"), []byte("9007199254740992"))
			return write
		}},
	} {
		i := slices.IndexFunc(cases, func(known testCase) bool { return known.name == c.caughtBy })
		for _, keepsRows := range []bool{false, true} {
			faulty := &log{fault: c.fault}
			require.Error(t, cases[i].try(t.Context(), faulty.target(keepsRows), 20*time.Millisecond), name)
		}
	}
}

func TestAChangeDecodesToItsStruct(t *testing.T) {
	type audited struct{ At time.Time }
	type item struct {
		audited
		Order int64 `spanner:"OrderId"`
		Line  string
		Price big.Rat
		Note  spanner.NullString
		Tags  []string
	}
	before := item{audited{time.Unix(5, 7).UTC()}, 1, "a", *big.NewRat(3, 2), spanner.NullString{}, []string{"x"}}
	after := before
	after.Note = spanner.NullString{StringVal: "é", Valid: true}
	change := Update("Items", before, &after, "orderid", "Line")
	require.Equal(t, `{"OrderId":"1","Line":"a"}`, change.Key.String())
	require.Contains(t, string(change.New), `"Price":"1.5"`, "as a stream spells it")
	var oldRow, newRow item
	_, err := decode.Old(change, &oldRow)
	require.NoError(t, err)
	_, err = decode.New(change, &newRow)
	require.NoError(t, err)
	require.Equal(t, []item{before, after}, []item{oldRow, newRow})
	require.PanicsWithValue(t, `sinktest: Items: sinktest.item lacks one of the key columns ["Id"]`,
		func() { Insert("Items", before, "Id") })
}
