package replica

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

var (
	columns = []tideline.Column{
		{Name: "K", Type: "INT64"}, {Name: "A", Type: "INT64"}, {Name: "B", Type: "INT64"}, {Name: "C", Type: "INT64"},
	}
	testKey = tideline.Key{{Column: columns[0], Value: json.RawMessage(`"1"`)}}
)

// content is a row's cells, or nil for no row.
type content map[string]json.RawMessage

func (c content) values() tideline.Values {
	encoded, _ := json.Marshal(c)
	return encoded
}

// ownColumn is one that only the target has.
const ownColumn = "Own"

// after returns the row as a sink leaves it after a write that is no Delete.
func (c content) after(write Write) content {
	row := content{}
	if !write.Resets {
		maps.Copy(row, c)
	}
	for _, name := range write.Clears {
		delete(row, name)
	}
	for _, cell := range write.Cells {
		row[cell.Name] = cell.Value
	}
	return row
}

// naive applies changes one at a time, and remembers every one that it applied.
type naive struct {
	row     content
	applied []tideline.Change
	// lacking is set once a partial update has found no row.
	lacking bool
}

func (n *naive) apply(change tideline.Change) {
	for _, old := range n.applied {
		covered := old.CommitTime.Equal(change.CommitTime) && !change.Snapshot && (old.Snapshot || old.ID == change.ID)
		if covered || old.CommitTime.After(change.CommitTime) {
			return
		}
	}
	n.applied = append(n.applied, change)
	switch {
	case change.Op == tideline.Delete:
		n.row, n.lacking = nil, false
	case !change.Partial:
		own, hadOwn := n.row[ownColumn]
		n.row, n.lacking = content(maps.Collect(change.New.All())), false
		if hadOwn && (change.Op == tideline.Update || change.Snapshot) {
			n.row[ownColumn] = own
		}
	case n.row == nil:
		n.lacking = true
	default:
		maps.Insert(n.row, change.New.All())
	}
}

// target stores one row as a sink would.
type target struct {
	row     content
	version string
}

func (s *target) attempt(_ context.Context, rows []*Row) ([]*Row, error) {
	var stored Version
	if s.version != "" {
		var err error
		stored, err = ParseVersion(s.version)
		if err != nil {
			return nil, err
		}
	}
	write := rows[0].Fold(stored)
	rows[0].Missing = write.Lacks(s.row != nil)
	if rows[0].Missing {
		return rows, nil
	}
	switch write.Action {
	case Delete:
		s.row = nil
	case Replace, Patch:
		s.row = s.row.after(write)
	}
	s.version = write.Version.String()
	return nil, nil
}

// oneRow is a source that answers every read with the same change.
type oneRow struct {
	sink.Source
	row   tideline.Change
	reads int
}

func (s *oneRow) ReadRows(context.Context, string, []tideline.Key) ([]tideline.Change, error) {
	s.reads++
	return []tideline.Change{s.row}, nil
}

func changeAt(tick int, id string, op tideline.Op, cells content) tideline.Change {
	change := tideline.Change{
		ID:         id,
		Table:      "T",
		Op:         op,
		Key:        testKey,
		Columns:    columns,
		CommitTime: time.Unix(1_800_000_000, int64(tick)),
	}
	if op != tideline.Delete {
		change.New = cells.values()
	}
	return change
}

func drawHistory(t *rapid.T) []tideline.Change {
	history := make([]tideline.Change, rapid.IntRange(1, 10).Draw(t, "changes"))
	tick := 0
	for i := range history {
		tick += rapid.IntRange(0, 1).Draw(t, "gap")
		cells := content{}
		for _, column := range columns[1:] {
			value := rapid.SampledFrom([]string{"", "null", fmt.Sprintf(`"%d"`, i)}).Draw(t, column.Name)
			if value != "" {
				cells[column.Name] = json.RawMessage(value)
			}
		}
		// IDs that a careless encoding of the set would confuse.
		id := []string{"*", "a", "a b", "b", "", "a+b", "%2A", "ab", " ", "é"}[i]
		op := rapid.SampledFrom([]tideline.Op{tideline.Insert, tideline.Update, tideline.Update, tideline.Delete}).
			Draw(t, "op")
		history[i] = changeAt(tick, id, op, cells)
		history[i].Partial = op == tideline.Update && rapid.IntRange(0, 3).Draw(t, "partial") > 0
		history[i].Snapshot = op != tideline.Update && rapid.IntRange(0, 5).Draw(t, "snapshot") == 0
	}
	return history
}

func TestFoldingEqualsApplyingOneByOne(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		history := drawHistory(t)
		source := &oneRow{row: changeAt(100, "read", tideline.Insert, content{"A": json.RawMessage(`"100"`)})}
		source.row.Snapshot = true
		var model naive
		var folded target
		for range rapid.IntRange(1, 6).Draw(t, "writes") {
			var batch []tideline.Change
			for _, change := range history {
				if rapid.Bool().Draw(t, "included") {
					batch = append(batch, change)
					model.apply(change)
				}
			}
			reads := source.reads
			if model.lacking {
				model.apply(source.row)
				reads++
			}
			require.NoError(t, Rules{env: sink.Env{Source: source}}.Apply(context.Background(), batch, folded.attempt))
			require.Equal(t, model.row, folded.row)
			require.Equal(t, reads, source.reads)
			if model.row != nil {
				model.row[ownColumn], folded.row[ownColumn] = Null, Null
			}
		}
	})
}

// The PostgreSQL sink's single-statement claim depends on this.
func TestAnyVersionBeforeTheEarliestChangeFoldsAlike(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rows, err := Rules{}.Group(drawHistory(t))
		require.NoError(t, err)
		before := Version{rows[0].Earliest().Add(-time.Nanosecond), everything}
		require.Equal(t, rows[0].Fold(Version{}), rows[0].Fold(before))
	})
}

func TestASoftDeleteFoldsAsItsChangesDoOneByOne(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		history := drawHistory(t)
		rules := Rules{softDelete: true}
		// apply reports false where a sink would go to the source.
		apply := func(row content, changes []tideline.Change) (content, bool) {
			rows, err := rules.Group(changes)
			require.NoError(t, err)
			write, live := rows[0].Fold(Version{}), row != nil && IsNull(row[DeletedAt.Name])
			if write.Lacks(live) || write.Action == SoftDelete && !live {
				return row, !write.Lacks(live)
			}
			return row.after(write), true
		}
		start := rapid.SampledFrom([]content{
			nil, {"A": Null, ownColumn: Null}, {DeletedAt.Name: json.RawMessage(`"2001-01-01T00:00:00Z"`)},
		}).Draw(t, "stored")
		want := start
		for i := range history {
			history[i].Snapshot = false
			want, _ = apply(want, history[i:i+1])
		}
		if got, complete := apply(start, history); complete {
			require.Equal(t, want, got)
		}
	})
}

func TestARepairThatReadsThePastFailsInsteadOfLooping(t *testing.T) {
	update := changeAt(5, "u", tideline.Update, content{})
	update.Partial = true
	source := &oneRow{row: changeAt(4, "read", tideline.Delete, nil)}
	var empty target
	require.ErrorContains(t, Rules{env: sink.Env{Source: source}}.Apply(t.Context(),
		[]tideline.Change{update}, empty.attempt), "before its update")
	require.Equal(t, 1, source.reads)
}

func TestDamagedValuesAreRefusedAndNotCutShort(t *testing.T) {
	for _, values := range []string{`{"A":"1","B":`, `{"A":"1","B":"2"`, `{"A":"1" "B":"2"}`, `["1"]`} {
		change := changeAt(1, "damaged", tideline.Insert, nil)
		change.New = tideline.Values(values)
		_, err := Rules{}.Group([]tideline.Change{change})
		require.True(t, sink.IsBadChange(err), "%s gave %v", values, err)
	}
}

func TestSplitKeepsOrderAndLimit(t *testing.T) {
	require.Equal(t, [][]int{{9}, {1, 4}, {3}, {7}, {2, 3}},
		Split([]int{9, 1, 4, 3, 7, 2, 3}, 5, func(n int) int { return n }))
}

func TestARowThatIsDeletedAndThenRepairedKeepsNothingOfTheOldOne(t *testing.T) {
	source := &oneRow{row: changeAt(100, "read", tideline.Insert, content{"A": json.RawMessage(`"read"`)})}
	source.row.Snapshot = true
	update := changeAt(2, "after an insert that was skipped", tideline.Update, content{"A": Null})
	update.Partial = true
	folded := target{row: content{ownColumn: json.RawMessage(`"of the old row"`)}}
	batch := []tideline.Change{changeAt(1, "delete", tideline.Delete, nil), update}
	require.NoError(t, Rules{env: sink.Env{Source: source}}.Apply(t.Context(), batch, folded.attempt))
	require.Equal(t, content{"A": json.RawMessage(`"read"`)}, folded.row)
}
