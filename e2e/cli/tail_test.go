package cli_test

import (
	"bufio"
	"context"
	"encoding/json"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
)

// newTailer has a stream of three changes, and no Temporal that it could reach.
func newTailer(t *testing.T) (o *operator, start, end string) {
	o = newOperator(t)
	o.env = []string{"TEMPORAL_ADDRESS=" + o.Simulator.Addr}
	notes := simulator.NewTable("notes", simulator.Key("id", simulator.Int64))
	tl := timeline("A", "B")
	tl.Commit(tl.At(1), items.Insert("B", item(1, 1)), notes.Insert("A", row{"id": 9}))
	tl.Commit(tl.At(2), items.Update("B", item(1, 2)))
	o.Simulate(tl)
	return o, tl.At(0).Format(time.RFC3339Nano), tl.At(2).Format(time.RFC3339Nano)
}

func TestTailPrintsAStreamAndExitsAtTheEnd(t *testing.T) {
	o, start, end := newTailer(t)
	require.Regexp(t, `^\S+Z ┌ insert items\(shop="north", `+
		`id=1\)  n=1\n\S+Z └ insert notes\(id=9\)\n\S+Z   update items\(shop="north", id=1\)  n=1 → 2\n$`,
		o.run(ok, "tail", o.Source, "CHANGES", "--start", start, "--end", end))

	var labels []string
	for line := range strings.Lines(
		o.run(ok, "tail", o.Source, "changes", "--start", start, "--end", "now", "--table", "items", "--json")) {
		var c tideline.Change
		require.NoError(t, json.Unmarshal([]byte(line), &c))
		require.Equal(t, string(c.AppendJSON(nil))+"\n", line)
		require.True(t, c.Transaction.Last)
		labels = append(labels, label(c))
	}
	require.Equal(t, []string{"1/1", "1/2"}, labels)
}

func TestTailEndsQuietlyOnAClosedPipeOrAnInterrupt(t *testing.T) {
	o, start, _ := newTailer(t)
	for name, stop := range map[string]func(*os.Process, io.Closer) error{
		"closed before it writes": nil,
		"closed while it is idle": func(_ *os.Process, pipe io.Closer) error { return pipe.Close() },
		"interrupted":             func(p *os.Process, _ io.Closer) error { return p.Signal(os.Interrupt) },
	} {
		ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
		defer cancel()
		var stderr strings.Builder
		command := o.command(ctx, o.binary(), "tail", o.Source, "changes", "--start", start)
		command.Stderr = &stderr
		pipe, err := command.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, command.Start())
		if stop == nil {
			require.NoError(t, pipe.Close())
		} else {
			lines := bufio.NewScanner(pipe)
			for range 3 {
				require.True(t, lines.Scan(), name)
			}
			require.NoError(t, stop(command.Process, pipe))
		}
		require.NoError(t, command.Wait(), name)
		require.Empty(t, stderr.String(), name)
	}
}

func TestTailNamesWhatIsWrongWithItsArguments(t *testing.T) {
	o, _, _ := newTailer(t)
	for want, args := range map[string][]string{
		"an argument is missing":       {o.Source},
		"should conform to pattern":    {"shop", "changes"},
		"was not found":                {o.Database("absent"), "changes"},
		"did you mean changes?":        {o.Source, "changez"},
		"has no change stream":         {o.Source, "changes(NULL); --"},
		"did you mean items?":          {o.Source, "changes", "--table", "notes,itemz"},
		"no table is named":            {o.Source, "changes", "--table", ""},
		"--start: ":                    {o.Source, "changes", "--start", "yesterday"},
		"is in the future":             {o.Source, "changes", "--start", "2999-01-01T00:00:00Z"},
		"is before the start":          {o.Source, "changes", "--end", "1h ago"},
		"within its retention period:": {o.Source, "changes", "--start", "2000-01-01T00:00:00Z"},
	} {
		require.Contains(t, o.run(badInput, append([]string{"tail"}, args...)...), want)
	}
}
