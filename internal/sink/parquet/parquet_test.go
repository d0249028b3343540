package parquet

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"sync"
	"testing"
	"time"

	"github.com/parquet-go/parquet-go"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

var notes = schema.Table{
	Name:       "Notes",
	PrimaryKey: []string{"Id"},
	Columns:    []tideline.Column{{Name: "Id", Type: "INT64"}, {Name: "Lines", Type: "ARRAY<STRING>"}},
}

type source struct{ sink.Source }

func (source) Tables(context.Context) ([]schema.Table, error) { return []schema.Table{notes}, nil }

// A countingStore keeps the number of rows of each file.
type countingStore struct {
	store
	mu     sync.Mutex
	isDown bool
	rows   []int64
}

func (s *countingStore) create(_ context.Context, _ string, content func(io.Writer) error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.isDown {
		return errors.New("down")
	}
	var file bytes.Buffer
	err := content(&file)
	s.rows = append(s.rows, parquet.NewReader(bytes.NewReader(file.Bytes())).NumRows())
	return err
}

func TestAFileClosesAtItsSizeAndWritesWaitOnceTheDiskIsFull(t *testing.T) {
	s, err := Open(t.Context(), sink.Env{Source: source{}}, tideline.SinkConfig{Path: "unused"})
	require.NoError(t, err)
	defer s.Close()
	stored := &countingStore{isDown: true}
	s.store, s.full, s.most = stored, 1000, 10_000
	var accepted int64
	for ; err == nil && accepted < 1000; accepted++ {
		err = s.Write(t.Context(), []tideline.Change{{
			Table: notes.Name, Columns: notes.Columns, CommitTime: time.Now(),
			Key: tideline.Key{{Column: notes.Columns[0], Value: []byte(`"1"`)}},
			New: fmt.Appendf(nil, `{"Lines":[%q]}`, rand.Text()),
		}})
	}
	require.True(t, sink.Classify(err).SlowDown, "%v", err)

	stored.mu.Lock()
	stored.isDown = false
	stored.mu.Unlock()
	require.NoError(t, s.Flush(t.Context()))
	var rows int64
	for _, n := range stored.rows {
		rows += n
	}
	require.Equal(t, accepted-1, rows)
	require.InDelta(t, 10, len(stored.rows), 1)
}

type nowhere struct{}

func (nowhere) WriteRows(rows []parquet.Row) (int, error) { return len(rows), nil }

func FuzzASpoolsRows(f *testing.F) {
	form, err := newForm(notes)
	require.NoError(f, err)
	f.Add([]byte(`["a",null]`))
	f.Add([]byte{9, 1, 0, 0, 0, 0, 0, 0, 0, 3, 0})
	f.Fuzz(func(t *testing.T, data []byte) {
		if err := form.writeRows(nowhere{}, data, make([]parquet.Row, 2)); err != nil {
			require.ErrorIs(t, err, errDamaged)
		}
		change := tideline.Change{New: fmt.Appendf(nil, `{"Lines":%s}`, data)}
		if row, err := new(encoder).appendRow(nil, form, &change); err == nil {
			require.NoError(t, form.writeRows(nowhere{}, row, make([]parquet.Row, 2)))
		}
	})
}
