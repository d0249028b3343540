package cli

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"
	"unicode"
	"unicode/utf8"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/order/frontier"
)

const (
	// tailTime has all the digits of a commit time, so that --start can take it.
	tailTime = "2006-01-02T15:04:05.000000Z"
	// shownBytes is where a value is cut for a person. A cell can have 10 MiB.
	shownBytes = 200
	// flushBytes bounds the text that is held of one large transaction.
	flushBytes = 256 << 10
)

// A tailPrinter writes a line for each change.
type tailPrinter struct {
	to      io.Writer
	json    bool
	palette palette
	lines   bytes.Buffer
}

func newTailPrinter(to io.Writer, json bool, p palette) *tailPrinter {
	return &tailPrinter{to: to, json: json, palette: p}
}

func (p *tailPrinter) print(batch []frontier.Transaction) (err error) {
	for _, transaction := range batch {
		for i := range transaction.Changes {
			c := &transaction.Changes[i].Change
			if p.json {
				err = p.writeJSON(c)
			} else {
				p.writeText(c, bracket(i, len(transaction.Changes)))
			}
			if err == nil && p.lines.Len() >= flushBytes {
				_, err = p.lines.WriteTo(p.to)
			}
			if err != nil {
				return err
			}
		}
	}
	_, err = p.lines.WriteTo(p.to)
	return err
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
