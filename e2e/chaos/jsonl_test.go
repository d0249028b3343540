package chaos_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/gofrs/flock"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/audit"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

// fileFeels has a file's two moods: another program holds its lock, or it is
// rotated and cannot be made anew.
func fileFeels(m mood) bool {
	return m.scope == allWrites && !m.limited && !m.slow && !m.once && !m.accepts
}

// A jsonl is a file, and those that it was rotated to.
type jsonl struct {
	run  *run
	path string

	mu      sync.Mutex
	rotated []string
	lines   int
}

func openJSONL(r *run) target {
	r.Settings.Sink = tideline.SinkConfig{Type: "jsonl", Path: "changes.jsonl"}
	return &jsonl{run: r, path: filepath.Join(r.Dir, r.Settings.Sink.Path)}
}

func (f *jsonl) begin(m mood) (met func() bool, lift func() error, err error) {
	// The file cannot tell who tried to write it, but an overdue change shows that someone should have.
	met = func() bool {
		got, err := f.contents()
		return err == nil && len(got.lacks(f.run.truth(), time.Now().Add(-streamLead))) > 0
	}
	lock := flock.New(f.path)
	if err := lock.Lock(); err != nil || m.stalls {
		return met, lock.Close, err
	}
	defer lock.Close()
	f.mu.Lock()
	defer f.mu.Unlock()
	// A worker may make the file anew before the directory is in its place.
	for err = fs.ErrExist; errors.Is(err, fs.ErrExist); {
		f.rotated = append(f.rotated, fmt.Sprint(f.path, ".", len(f.rotated)))
		err = os.Rename(f.path, f.rotated[len(f.rotated)-1])
		if err == nil {
			err = os.Mkdir(f.path, 0o700)
		}
	}
	return met, func() error { return os.Remove(f.path) }, err
}

// contents leaves out a line that is half written. A file does not show where writes
// end, so one is taken to end with each transaction: after a crash the same may follow.
func (f *jsonl) contents() (contents, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	var got deliveries
	f.lines = 0
	for _, path := range append(f.rotated, f.path) {
		text, err := os.ReadFile(path)
		if err != nil && path != f.path { // that one may be missing, or a directory
			return nil, err
		}
		var changes []tideline.Change
		for line := range bytes.Lines(text[:bytes.LastIndexByte(text, '\n')+1]) {
			var c tideline.Change
			if err := json.Unmarshal(line, &c); err != nil {
				return nil, fmt.Errorf("%s: %w", path, err)
			}
			changes, f.lines = append(changes, c), f.lines+1
			if c.Transaction.Last {
				got, changes = append(got, changes), nil
			}
		}
		got = append(got, changes)
	}
	return got, nil
}

func (f *jsonl) writes() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.lines
}

func TestAFileMayRepeatATransactionButNotTearOne(t *testing.T) {
	items := simulator.NewTable("items", simulator.Key("id", simulator.Int64))
	tl := simulator.New(simulator.Config{}, "A")
	tl.Commit(tl.At(1), items.Insert("A", simulator.Row{"id": 1}), items.Insert("A", simulator.Row{"id": 2}))
	tl.Commit(tl.At(2), items.Insert("A", simulator.Row{"id": 3}))
	faults := func(order ...int) []string {
		var text []byte
		for i, c := range slices.Concat(deliver(t, tl.Changes(), order...)...) {
			c.Transaction.Last = order[i] > 1
			text = append(c.AppendJSON(text), '\n')
		}
		file := &jsonl{path: filepath.Join(t.TempDir(), "changes.jsonl")}
		require.NoError(t, os.WriteFile(file.path, text, 0o600))
		got, err := file.contents()
		require.NoError(t, err)
		return audit.CheckTransactions(tl.Changes(), got.(deliveries))
	}
	require.Empty(t, faults(1, 2, 1, 2, 3, 3))
	for _, torn := range [][]int{{1, 1, 2, 3}, {1, 2, 2, 3}, {1, 3, 2}, {1, 2, 3, 1}, {3, 1, 2}} {
		require.NotEmpty(t, faults(torn...), "%v", torn)
	}
}
