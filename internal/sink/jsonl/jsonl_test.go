package jsonl

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

const name = "out.jsonl"

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func changes(valueBytes int, ids ...string) []tideline.Change {
	key := tideline.Column{Name: "Id", Type: tideline.TypeInt64}
	note := tideline.Column{Name: "Note", Type: tideline.TypeString}
	var out []tideline.Change
	for _, id := range ids {
		out = append(out, tideline.Change{
			ID: id, Table: "Orders", Op: tideline.Insert, CommitTime: time.Unix(1_800_000_000, 1000),
			Key:     tideline.Key{{Column: key, Value: []byte(`"1"`)}},
			New:     tideline.Values(`{"Note":"` + strings.Repeat("x", valueBytes) + `"}`),
			Columns: []tideline.Column{key, note},
		})
	}
	return out
}

func open(t testing.TB, root, path string) *Sink {
	t.Helper()
	s, err := Open(t.Context(), sink.Env{FileRoot: root}, tideline.SinkConfig{Path: path})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	return s
}

func write(t *testing.T, s *Sink, ids ...string) {
	t.Helper()
	require.NoError(t, s.Write(t.Context(), changes(10, ids...)))
}

// readIDs fails unless every line of the file is a whole change.
func readIDs(t *testing.T, path ...string) []string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(path...))
	require.NoError(t, err)
	var ids []string
	for line := range bytes.Lines(data) {
		var change tideline.Change
		require.NoError(t, json.Unmarshal(line, &change))
		require.True(t, bytes.HasSuffix(line, []byte("\n")))
		ids = append(ids, change.ID)
	}
	return ids
}

// otherProcess opens the file anew. Locks belong to an open file, so to the
// sink this is no different from another process.
func otherProcess(t *testing.T, root string) *os.File {
	t.Helper()
	f, err := os.OpenFile(filepath.Join(root, name), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	require.NoError(t, err)
	t.Cleanup(func() { f.Close() })
	return f
}

func TestSinksThatShareAFileKeepEachWritersOrder(t *testing.T) {
	const writers, writes = 8, 40
	root := t.TempDir()
	sinks := []*Sink{open(t, root, "a/b/"+name), open(t, root, filepath.Join(root, "a/b", name))}
	var group errgroup.Group
	for w := range writers {
		group.Go(func() error {
			for i := range writes {
				if err := sinks[w%2].Write(t.Context(), changes(20_000, fmt.Sprintf("%d/%d", w, i))); err != nil {
					return err
				}
			}
			return nil
		})
	}
	require.NoError(t, group.Wait())
	ids, next := readIDs(t, root, "a/b", name), map[string]int{}
	require.Len(t, ids, writers*writes)
	for _, id := range ids {
		writer, i, _ := strings.Cut(id, "/")
		require.Equal(t, strconv.Itoa(next[writer]), i)
		next[writer]++
	}
}

func TestATornLineIsCutOnOpenAndBeforeAnyAppend(t *testing.T) {
	for _, torn := range []string{"{", `{"id":"x"}`, `{"id":"` + strings.Repeat("x", 3*scanBytes)} {
		root := t.TempDir()
		killed := otherProcess(t, root)
		_, err := killed.WriteString(torn)
		require.NoError(t, err)
		s := open(t, root, name)
		require.Empty(t, readIDs(t, root, name))

		write(t, s, "a")
		_, err = killed.WriteString(torn)
		require.NoError(t, err)
		write(t, s, "b")
		require.Equal(t, []string{"a", "b"}, readIDs(t, root, name))
	}
}

func TestAWriteWaitsForTheLockOnlyUntilItsContextEnds(t *testing.T) {
	root := t.TempDir()
	s, frozen := open(t, root, name), otherProcess(t, root)
	require.NoError(t, syscall.Flock(int(frozen.Fd()), syscall.LOCK_EX|syscall.LOCK_NB), "an idle sink holds no lock")
	_, err := frozen.WriteString(`{"id":`)
	require.NoError(t, err)

	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	err = s.Write(ctx, changes(10, "abandoned"))
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.Equal(t, tideline.Transient, sink.Classify(err).Class)

	_, err = frozen.WriteString("\"theirs\"}\n")
	require.NoError(t, err)
	require.NoError(t, frozen.Close())
	write(t, s, "ours")
	require.Equal(t, []string{"theirs", "ours"}, readIDs(t, root, name))
}

func TestAFailedWriteLeavesNoTornLine(t *testing.T) {
	root := t.TempDir()
	s := open(t, root, name)
	write(t, s, "a")

	var limit syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_FSIZE, &limit))
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: 1 << 20, Max: limit.Max}))
	err := s.Write(t.Context(), changes(700_000, "fits", "does not"))
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &limit))

	require.ErrorContains(t, err, "no room")
	require.Equal(t, tideline.NeedsOperator, sink.Classify(err).Class)
	require.Equal(t, []string{"a"}, readIDs(t, root, name))
	write(t, s, "b")
	require.Equal(t, []string{"a", "b"}, readIDs(t, root, name))
}

func TestWritesFollowRotationAndRemoval(t *testing.T) {
	root := t.TempDir()
	s, path := open(t, root, "d/"+name), filepath.Join(root, "d", name)
	write(t, s, "a")
	require.NoError(t, os.Rename(path, path+".1"))
	write(t, s, "b")
	require.Equal(t, []string{"a"}, readIDs(t, path+".1"))
	require.Equal(t, []string{"b"}, readIDs(t, path))

	require.NoError(t, os.Truncate(path, 0))
	write(t, s, "c")
	require.Equal(t, []string{"c"}, readIDs(t, path))

	require.NoError(t, os.RemoveAll(filepath.Dir(path)))
	write(t, s, "d")
	require.Equal(t, []string{"d"}, readIDs(t, path))
}

func TestOnlyAFileOfChangesUnderTheRootIsWritten(t *testing.T) {
	root, outside := t.TempDir(), t.TempDir()
	require.NoError(t, os.Symlink(outside, filepath.Join(root, "link")))
	require.NoError(t, os.Symlink(filepath.Join(outside, name), filepath.Join(root, "file-link")))
	require.NoError(t, syscall.Mkfifo(filepath.Join(root, "pipe"), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(root, "notes"), []byte("no line end"), 0o600))
	for _, path := range []string{
		"", ".", "../" + filepath.Base(outside) + "/" + name, filepath.Join(outside, name),
		"link/" + name, "link/d/" + name, "file-link", "pipe", "notes",
	} {
		_, err := Open(t.Context(), sink.Env{FileRoot: root}, tideline.SinkConfig{Path: path})
		require.Error(t, err, path)
		require.Equal(t, tideline.NeedsOperator, sink.Classify(err).Class, path)
	}
	escaped, err := os.ReadDir(outside)
	require.NoError(t, err)
	require.Empty(t, escaped)
	notes, err := os.ReadFile(filepath.Join(root, "notes"))
	require.NoError(t, err)
	require.Equal(t, "no line end", string(notes))
}

func TestAClosedSinkRefusesWrites(t *testing.T) {
	s := open(t, t.TempDir(), name)
	require.NoError(t, s.Close())
	require.ErrorIs(t, s.Write(t.Context(), changes(10, "a")), os.ErrClosed)
}

func BenchmarkWrite(b *testing.B) {
	for _, size := range []int{1, 500} {
		b.Run(fmt.Sprintf("batch=%d", size), func(b *testing.B) {
			s, batch := open(b, b.TempDir(), name), changes(200, make([]string, size)...)
			b.SetParallelism(4)
			b.ResetTimer()
			b.RunParallel(func(pb *testing.PB) {
				for pb.Next() {
					if err := s.Write(b.Context(), batch); err != nil {
						b.Error(err)
					}
				}
			})
			b.ReportMetric(float64(b.N*size)/b.Elapsed().Seconds(), "changes/s")
		})
	}
}

func TestNoCrashLeavesHalfATransaction(t *testing.T) {
	// Each case is a kill after so many bytes of an append of three lines.
	line := int64(len(changes(10, "b")[0].AppendJSON(nil)) + 1)
	for kept, want := range map[int64][]string{
		3: {"a", "z"}, line: {"a", "z"}, 2*line + 3: {"a", "z"}, 3 * line: {"a", "b", "c", "d", "z"},
	} {
		root := t.TempDir()
		write(t, open(t, root, name), "a")
		s, err := Open(t.Context(), sink.Env{FileRoot: root, Transactional: true}, tideline.SinkConfig{Path: name})
		require.NoError(t, err)
		write(t, s, "b", "c", "d")
		require.NoError(t, s.Close())
		require.FileExists(t, filepath.Join(root, "."+name+".intent"))

		// A closed handle stops appendWhole just after its intent.
		whole, err := os.ReadFile(filepath.Join(root, name))
		require.NoError(t, err)
		killed := &file{root: root, name: name}
		require.NoError(t, killed.open())
		require.NoError(t, killed.handle.Close())
		require.ErrorIs(t, killed.appendWhole(line, whole[line:]), os.ErrClosed)
		killed.close()
		require.NoError(t, os.Truncate(filepath.Join(root, name), line+kept))

		write(t, open(t, root, name), "z")
		write(t, open(t, root, name))
		require.Equal(t, want, readIDs(t, root, name), "%d bytes", kept)
	}
}
