package simulation

import (
	"fmt"
	"strings"
	"sync"
	"time"
)

// An event is something that few runs come to. A long run must reach each.
type event string

const (
	commitAborted  event = "a commit was aborted"
	replyLost      event = "a commit lost its reply"
	commitLate     event = "a commit landed after its caller gave up"
	writeLate      event = "a write landed after its caller gave up"
	attemptTimeout event = "an activity timed out"
	attemptEnded   event = "a worker ended a silent one's attempt"
	keyHeld        event = "a key was held"
	tableHeld      event = "a table was held"
	limitReached   event = "a limit paused reading"
	letterSeen     event = "a change became a dead letter"
	letterRedriven event = "a dead letter was redriven"
	spanBegun      event = "a later end began a new span"
	rewound        event = "the pipeline was rewound"
	rowsPruned     event = "finished partitions were pruned"
	changeRepeated event = "a change was repeated"
	deleted        event = "the pipeline was deleted"
	storeStalled   event = "the metadata database stalled for all"
	workerRefused  event = "the metadata database refused a worker for good"
	excuseNoted    event = "a worker's excuse was stored"
	watermarkSent  event = "a watermark was sent"
	flushed        event = "a sink stored what it had accepted"
	wentInBulk     event = "`auto` went in bulk"
	turnedCalm     event = "`auto` turned calm again"
)

var rareEvents = []event{
	commitAborted, replyLost, commitLate, writeLate, attemptTimeout, attemptEnded, keyHeld, tableHeld,
	limitReached, letterSeen, letterRedriven, spanBegun, rewound, rowsPruned, changeRepeated,
	deleted, storeStalled, workerRefused, excuseNoted, wentInBulk, turnedCalm, watermarkSent, flushed,
}

// A trace is what happened in a run, a line each, by the fake clock.
type trace struct {
	began  time.Time
	mu     sync.Mutex
	lines  []string
	counts map[event]int
}

func newTrace() *trace { return &trace{began: time.Now(), counts: make(map[event]int)} }

// add returns how many lines there are.
func (t *trace) add(who, format string, args ...any) int {
	line := fmt.Sprintf("%9.3f %-9s %s", time.Since(t.began).Seconds(), who, fmt.Sprintf(format, args...))
	t.mu.Lock()
	defer t.mu.Unlock()
	t.lines = append(t.lines, line)
	return len(t.lines)
}

func (t *trace) count(e event) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.counts[e]++
}

// note counts an event, and gives it a line.
func (t *trace) note(who string, e event) {
	t.count(e)
	t.add(who, "%s", e)
}

// sinkLine begins the lines of writes, which name their changes as TABLE/ID#NUMBER.
const sinkLine = "sink: "

// about returns the first n lines, without the writes that do not have the row.
func (t *trace) about(row rowKey, n int) (lines []string) {
	for _, line := range t.lines[:n] {
		if !strings.Contains(line, sinkLine) || strings.Contains(line, " "+row.String()+"#") {
			lines = append(lines, line)
		}
	}
	return lines
}

// A workerLog adds a worker's log to the trace.
type workerLog struct {
	trace *trace
	name  string
}

func (l workerLog) Write(line []byte) (int, error) {
	_, text, _ := strings.Cut(strings.TrimSpace(string(line)), " ") // after the time
	l.trace.add(l.name, "%s", text)
	return len(line), nil
}
