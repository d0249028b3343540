package cli

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"github.com/fatih/color"
	"golang.org/x/term"
)

// isTerminal reports whether a person is at the other end of f.
func isTerminal(f *os.File) bool { return term.IsTerminal(int(f.Fd())) }

// canRedraw reports whether f takes escape sequences.
func canRedraw(f *os.File) bool { return isTerminal(f) && os.Getenv("TERM") != "dumb" }

// A palette colours text if it is true.
type palette bool

func paletteOf(f *os.File) palette { return palette(canRedraw(f) && os.Getenv("NO_COLOR") == "") }

func (p palette) paint(text string, attributes ...color.Attribute) string {
	if !p {
		return text
	}
	pen := color.New(attributes...)
	pen.EnableColor() // the library looks only at standard output, and errors are coloured too
	return pen.Sprint(text)
}

func (p palette) bold(text string) string { return p.paint(text, color.Bold) }
func (p palette) bad(text string) string  { return p.paint(text, color.Bold, color.FgRed) }
func (p palette) good(text string) string { return p.paint(text, color.Bold, color.FgGreen) }
func (p palette) warn(text string) string { return p.paint(text, color.Bold, color.FgYellow) }

// safe escapes what could steer a terminal or forge a line: control characters,
// direction marks and invalid UTF-8. All text from outside goes through it.
func safe(text string) string {
	var b strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if unicode.IsGraphic(r) && (r != utf8.RuneError || size > 1) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteToASCII(text[:size]), `"`))
		}
		text = text[size:]
	}
	return b.String()
}

// safeLines is safe for text of several lines. It indents all but the first.
func safeLines(text string) string {
	lines := strings.Split(strings.TrimRight(text, "\n"), "\n")
	for i, line := range lines {
		lines[i] = safe(strings.ReplaceAll(line, "\t", "  "))
	}
	return strings.Join(lines, "\n  ")
}

// printJSON writes a value to standard output: indented for a person, and on
// one line for a program.
func (a *app) printJSON(value any) error { return writeJSON(a.stdout, value, isTerminal(a.stdout)) }

// writeJSON also escapes the unprintable characters that JSON allows in strings.
func writeJSON(w io.Writer, value any, indent bool) error {
	var encoded, escaped bytes.Buffer
	encoder := json.NewEncoder(&encoded)
	encoder.SetEscapeHTML(false)
	if indent {
		encoder.SetIndent("", "  ")
	}
	if err := encoder.Encode(value); err != nil {
		return err
	}
	for _, r := range encoded.String() {
		if r == '\n' || unicode.IsGraphic(r) {
			escaped.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&escaped, `\u%04x`, unit)
		}
	}
	_, err := escaped.WriteTo(w)
	return err
}

// print writes a command's result: value with --json, and otherwise text, which
// the caller has made safe.
func (a *app) print(value any, text string) error {
	if a.json {
		return a.printJSON(value)
	}
	_, err := fmt.Fprintln(a.stdout, strings.TrimRight(text, "\n"))
	return err
}

// notef tells a person what is going on, apart from the result.
func (a *app) notef(format string, args ...any) {
	fmt.Fprintln(a.stderr, safeLines(fmt.Sprintf(format, args...)))
}

// columns aligns rows of cells, and makes each cell safe.
func columns(rows ...[]string) string {
	var b strings.Builder
	w := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = safe(cell)
		}
		fmt.Fprintln(w, strings.Join(cells, "\t"))
	}
	_ = w.Flush() // a strings.Builder does not fail
	return b.String()
}

// formatTime writes a time in a form that `rewind --to` reads.
func formatTime(t time.Time) string { return t.UTC().Format("2006-01-02T15:04:05.000Z") }

// formatDuration writes a duration in its two largest units.
func formatDuration(d time.Duration) string {
	const day = 24 * time.Hour
	d = max(d, 0)
	switch {
	case d < time.Minute:
		return d.Truncate(100 * time.Millisecond).String()
	case d < time.Hour:
		return fmt.Sprintf("%dm%02ds", d/time.Minute, d%time.Minute/time.Second)
	case d < day:
		return fmt.Sprintf("%dh%02dm", d/time.Hour, d%time.Hour/time.Minute)
	default:
		return fmt.Sprintf("%dd%02dh", d/day, d%day/time.Hour)
	}
}

// number writes a count with its thousands apart.
func number[N int | int64](n N) string { return humanize.Comma(int64(n)) }

// quantity writes a count with its noun.
func quantity[N int | int64](n N, noun string) string {
	return number(n) + " " + english.PluralWord(int(n), noun, "")
}
