package production_test

import (
	"bytes"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

const maskKey = "a long and random key"

// A journey is a pipeline on three workers that gets a held table, and then a mask
// and a later end.
type journey struct {
	*testbed.Bed
	timeline *simulator.Timeline
	// want has each row's changes as they must arrive.
	want map[string][]string
}

func TestEveryChangeArrivesInOrderAndMaskedThroughAHeldTableAMaskAndALaterEnd(t *testing.T) {
	t.Parallel()
	t.Run("the README's pipeline", func(t *testing.T) {
		t.Parallel()
		j := newJourney(t, "")
		j.Settings.Sink = tideline.SinkConfig{Type: "jsonl", Path: "orders.jsonl"}
		// A file refuses nothing, so it is a condition that fails on every row.
		j.Settings.Source.Where = map[string]string{"customers": "row.id / (row.id - row.id) == 1"}
		j.travel(func() { j.Settings.Source.Where = nil }, func() {})
		j.requireArrived(j.readFile())
	})
	for _, sequencing := range []tideline.Sequencing{tideline.SequencingExpress, tideline.SequencingWorkflow} {
		t.Run("a webhook under "+string(sequencing), func(t *testing.T) {
			testbed.LongIf(t, true)
			t.Parallel()
			j := newJourney(t, sequencing)
			j.Sink.Refuse(http.StatusUnprocessableEntity, func(c tideline.Change) bool {
				return c.Table == "customers"
			})
			j.travel(func() {}, func() {
				j.UntilStatus("the table is still held", isTableHeld)
				j.Sink.SetRule(nil)
				succeed(j.Bed, "keys", "retry", j.Name, "--table", "customers")
			})
			j.requireArrived(j.Sink.Changes())
		})
	}
}

func isTableHeld(s protocol.Status) bool { return len(s.HeldTables) == 1 }

func newJourney(t *testing.T, sequencing tideline.Sequencing) *journey {
	// The first round has enough customers to hold their table.
	const partitions, manyRows, fewRows = 12, 100, 12
	columns := []simulator.Column{
		simulator.Key("id", simulator.Int64), simulator.Col("n", simulator.Int64),
		simulator.Col("token", simulator.String),
	}
	customers := simulator.NewTable("customers", columns...)
	orders := simulator.NewTable("orders", columns...)
	var tokens []string
	for i := range partitions {
		tokens = append(tokens, fmt.Sprint("P", i))
	}
	j := &journey{Bed: testbed.New(t, sequencing), want: make(map[string][]string)}
	j.timeline = simulator.New(simulator.Config{Tables: []*simulator.Table{customers, orders}}, tokens...)
	commit := func(second float64, table *simulator.Table, rows int) {
		for id := range rows {
			row := fmt.Sprintf(`%s{"id":"%d"}`, table.Name, id)
			n := len(j.want[row]) + 1
			write := table.Update
			if n == 1 {
				write = table.Insert
			}
			// A plain token looks like a hash.
			token := fmt.Sprintf("%x", sha256.Sum256([]byte(row+strconv.Itoa(n))))
			j.timeline.Commit(j.timeline.At(second),
				write(tokens[id%partitions], simulator.Row{"id": id, "n": n, "token": token}))
			if table == customers {
				mac := hmac.New(sha256.New, []byte(maskKey))
				mac.Write([]byte(token))
				token = fmt.Sprintf("%x", mac.Sum(nil))
			}
			j.want[row] = append(j.want[row], fmt.Sprintf(`{"n":"%d","token":"%s"}`, n, token))
		}
	}
	commit(10, customers, manyRows)
	for _, second := range []float64{20, 90, 150} {
		commit(second, customers, fewRows)
		commit(second+1, orders, fewRows)
	}
	return j
}

// travel calls edit before the file is applied again, and mend afterwards.
func (j *journey) travel(edit, mend func()) {
	tl := j.timeline
	goOn := j.Simulate(tl).Hold(simulator.AnyPartition, tl.At(50))
	j.Settings.Source.HeartbeatInterval, j.Settings.ResumeDuration = 0, 0
	front := j.ThroughFrontEnd()
	for range 3 {
		j.StartWorker("TIDELINE_SECRET_MASK_KEY=" + maskKey)
	}
	j.EndAt(tl.At(100))
	succeed(j.Bed, "apply", j.File())
	j.UntilStatus("the table is held", isTableHeld)

	edit()
	j.Settings.Source.Mask = map[string]map[string]tideline.Mask{"customers": {"token": tideline.MaskHash}}
	j.EndAt(tl.At(200))
	succeed(j.Bed, "apply", j.File())
	goOn()
	mend()

	require.Equal(j.T, tl.At(200).Add(1).UTC(), j.Complete().Watermark)
	require.Empty(j.T, refusals(front))
	succeed(j.Bed, "status", j.Name)
}

func (j *journey) readFile() (changes []tideline.Change) {
	text, err := os.ReadFile(filepath.Join(j.Dir, j.Settings.Sink.Path))
	require.NoError(j.T, err)
	for line := range bytes.Lines(text) {
		var change tideline.Change
		require.NoError(j.T, json.Unmarshal(line, &change))
		changes = append(changes, change)
	}
	return changes
}

// requireArrived allows no repeat, as no worker has failed.
func (j *journey) requireArrived(changes []tideline.Change) {
	got := make(map[string][]string)
	for _, change := range changes {
		row := change.Table + change.Key.String()
		got[row] = append(got[row], string(change.New))
	}
	require.Equal(j.T, j.want, got)
}
