package cli

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/rivo/uniseg"
	"golang.org/x/term"
)

// logInterval spaces out the lines of a status whose verdict stays the same.
const logInterval = 10 * time.Second

// A screen shows one status after another: in place on a terminal, and as a log
// anywhere else.
type screen struct {
	out *os.File
	// rows is the height of the frame on the terminal.
	rows int
	// gist and logged are what the log said last, and when.
	gist   string
	logged time.Time
}

func newScreen(out *os.File) *screen { return &screen{out: out} }

func (s *screen) show(r *statusReport) {
	s.draw(renderStatus(r, styleOf(s.out)), renderLine(r), fmt.Sprint(r.State, r.Healthy, len(r.Problems), r.HeldKeys))
}

// draw shows a frame on a terminal. Elsewhere it logs a line, at once if the gist is new.
func (s *screen) draw(frame, line, gist string) {
	columns, rows, err := term.GetSize(int(s.out.Fd()))
	if canRedraw(s.out) && err == nil && columns > 0 && rows > 0 {
		frame, height := fit(frame, columns, rows-1)
		fmt.Fprint(s.out, s.eraser()+frame)
		s.rows = height
		return
	}
	if gist != s.gist || time.Since(s.logged) >= logInterval {
		s.gist, s.logged = gist, time.Now()
		fmt.Fprint(s.out, line)
	}
}

func (s *screen) erase() {
	fmt.Fprint(s.out, s.eraser())
	s.rows = 0
}

// eraser moves up to the frame's first row, and clears from there.
func (s *screen) eraser() string {
	if s.rows == 0 {
		return ""
	}
	return fmt.Sprintf("\r\x1b[%dA\x1b[J", s.rows)
}

var colourCode = regexp.MustCompile("\x1b\\[[0-9;]*m")

// fit cuts a frame to a terminal, since rows that scroll off cannot be erased.
// It returns the rows that the frame takes once its long lines have wrapped.
func fit(frame string, columns, rows int) (fitted string, height int) {
	var b strings.Builder
	for line := range strings.Lines(frame) {
		cells := uniseg.StringWidth(colourCode.ReplaceAllString(line, ""))
		wrapped := max(1, (cells+columns-1)/columns)
		if height+wrapped >= rows {
			return b.String() + "…\n", height + 1
		}
		b.WriteString(line)
		height += wrapped
	}
	return b.String(), height
}
