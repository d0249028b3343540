package cli

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"iter"
	"maps"
	"slices"
	"sync"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
	"github.com/tideline-cdc/tideline/stream"
)

const (
	// tailTime has all the digits of a commit time, so that --start can take it.
	tailTime = "2006-01-02T15:04:05.000000Z"
	// shownBytes is where a value is cut for a person. A cell can have 10 MiB.
	shownBytes = 200
	// Text is held until there is this much, or for this long.
	flushBytes = 256 << 10
	flushDelay = 5 * time.Millisecond
)

// A tailPrinter writes a line for each change.
type tailPrinter struct {
	to      io.Writer
	json    bool
	palette palette
	// only is the one row to print, or empty for all.
	only rowcodec.RowID

	mu    sync.Mutex
	lines bytes.Buffer
	// err is that of the first write that failed.
	err error
}

func newTailPrinter(to io.Writer, json bool, p palette) *tailPrinter {
	return &tailPrinter{to: to, json: json, palette: p}
}

// follow prints transactions until they end or fail.
func (p *tailPrinter) follow(transactions iter.Seq2[stream.Transaction, error]) (err error) {
	defer func() { err = cmp.Or(p.flush(), err) }()
	for transaction, err := range transactions {
		if err := cmp.Or(err, p.print(transaction.Changes)); err != nil {
			return err
		}
	}
	return nil
}

func (p *tailPrinter) print(changes []tideline.Change) error {
	if p.only != "" {
		changes = slices.DeleteFunc(changes, func(c tideline.Change) bool {
			return rowcodec.RowOf(c.Table, c.Key.String()) != p.only
		})
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for i := 0; i < len(changes) && p.err == nil; i++ {
		if p.lines.Len() == 0 {
			time.AfterFunc(flushDelay, func() { _ = p.flush() }) // the next call has its error
		}
		if p.json {
			p.err = p.writeJSON(&changes[i])
		} else {
			p.writeText(&changes[i], bracket(i, len(changes)))
		}
		if p.err == nil && p.lines.Len() >= flushBytes {
			_, p.err = p.lines.WriteTo(p.to)
		}
	}
	return p.err
}

func (p *tailPrinter) flush() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.err == nil {
		_, p.err = p.lines.WriteTo(p.to)
	}
	return p.err
}

func (p *tailPrinter) writeJSON(c *tideline.Change) error {
	line := c.AppendJSON(p.lines.AvailableBuffer())
	const del = 0x7f // the one ASCII control that JSON leaves as it is
	ascii := utf8.RuneCount(line) == len(line) && bytes.IndexByte(line, del) < 0
	if !ascii && bytes.ContainsFunc(line, func(r rune) bool { return !unicode.IsGraphic(r) }) {
		return writeJSON(&p.lines, c, false)
	}
	p.lines.Write(append(line, '\n'))
	return nil
}

// bracket joins the lines of a transaction.
func bracket(i, changes int) string {
	switch {
	case changes == 1:
		return " "
	case i == 0:
		return "┌"
	case i == changes-1:
		return "└"
	default:
		return "│"
	}
}

func (p *tailPrinter) writeText(c *tideline.Change, bracket string) {
	op, values := p.palette.warn(string(c.Op)), c.New
	switch c.Op {
	case tideline.Insert:
		op = p.palette.good(string(c.Op))
	case tideline.Delete:
		op, values = p.palette.bad(string(c.Op)), c.Old
	case tideline.Update:
	}
	fmt.Fprintf(&p.lines, "%s %s %s %s(",
		c.CommitTime.UTC().Format(tailTime), bracket, op, p.palette.bold(safe(c.Table)))
	for i, part := range c.Key {
		if i > 0 {
			p.lines.WriteString(", ")
		}
		p.lines.WriteString(safe(part.Name) + "=" + shown(part.Type, part.Value))
	}
	p.lines.WriteByte(')')
	after, before := columnsOf(values), columnsOf(c.Old)
	for _, column := range c.Columns {
		value, ok := after[column.Name]
		if !ok {
			continue
		}
		p.lines.WriteString("  " + safe(column.Name) + "=")
		if old, ok := before[column.Name]; ok && !slices.Equal(old, value) {
			p.lines.WriteString(shown(column.Type, old) + " → ")
		}
		p.lines.WriteString(shown(column.Type, value))
	}
	p.lines.WriteByte('\n')
}

func columnsOf(values tideline.Values) map[string]json.RawMessage {
	if values == nil {
		return nil
	}
	return maps.Collect(values.All())
}

// shown spells a value for a person. Text keeps its quotes, so that it cannot
// pass for NULL or for a further column.
func shown(of tideline.Type, value json.RawMessage) string {
	if string(value) == "null" {
		return "NULL"
	}
	switch of {
	case tideline.TypeInt64, tideline.TypeNumeric, tideline.TypePGNumeric,
		tideline.TypeEnum, tideline.TypeDate, tideline.TypeTimestamp:
		value = bytes.Trim(value, `"`)
	default:
	}
	if len(value) <= shownBytes {
		return safe(string(value))
	}
	cut := shownBytes
	for !utf8.RuneStart(value[cut]) {
		cut--
	}
	return safe(string(value[:cut])) + "…(" + quantity(len(value)-cut, "more byte") + ")"
}
