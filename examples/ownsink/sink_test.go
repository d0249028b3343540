package main

import (
	"encoding/json"
	"strings"
	"sync"
	"testing"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/sinktest"
)

// An output keeps the lines that are printed.
type output struct {
	mu    sync.Mutex
	lines []string
}

func (o *output) Write(line []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.lines = append(o.lines, strings.TrimSpace(string(line)))
	return len(line), nil
}

// changes reads the lines back. The suite's keys have one column, and no space.
func (o *output) changes(string) (changes []tideline.Change) {
	for _, line := range o.lines {
		words := strings.SplitN(line, " ", 4)
		var c tideline.Change
		if json.Unmarshal([]byte(`{"key":`+words[2]+`}`), &c) == nil && len(words) == 4 {
			c.New = tideline.Values(words[3])
		}
		changes = append(changes, c)
	}
	return changes
}

func TestThePrinter(t *testing.T) {
	sinktest.Run(t, func(*testing.T) sinktest.Target {
		var out output
		return sinktest.Target{Sink: printer{to: &out}, Read: out.changes}
	})
}

func TestAnUpdateIsOneLine(t *testing.T) {
	type Order struct {
		ID    int64
		State string
	}
	paid := sinktest.Update("Orders", Order{7, "NEW"}, Order{7, "PAID"})
	var out strings.Builder
	if err := (printer{to: &out, prefix: ">"}).Write(t.Context(), []tideline.Change{paid}); err != nil {
		t.Fatal(err)
	}
	if want := `> update Orders {"ID":"7"} {"State":"PAID"}` + "\n"; out.String() != want {
		t.Errorf("printed %q, and not %q", out.String(), want)
	}
}
