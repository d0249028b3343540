package simulation

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/stream"
)

// The ways in which a query ends before its partition does. io.EOF is a clean close.
var (
	errCut        = errors.New("the query was cut")
	errCancelled  = errors.New("the server cancelled the query")
	errSilent     = errors.New("the query sent nothing, not even heartbeats")
	errOutOfRange = errors.New("the start is outside the partition's life")
	errBadToken   = errors.New("the partition token is not valid")
)

// The weather is the faults of the stream at one moment. It is replaced, and never changed.
type weather struct {
	// upsets counts the faults under which new queries end early or are slow.
	upsets int
	// Each interruption ends every query that is open. interruptedBy is how the last one did.
	interruptions int
	interruptedBy error
	standstills   []standstill
	// changed is closed when other weather has come.
	changed chan struct{}
}

// A standstill keeps a partition from sending anything later than a time.
type standstill struct {
	token string
	at    time.Time
}

// A modelStream serves a timeline's records as the clock reaches them.
type modelStream struct {
	*timeline

	mu      sync.Mutex
	weather weather
}

func newModelStream(t *timeline) *modelStream {
	return &modelStream{timeline: t, weather: weather{changed: make(chan struct{})}}
}

func (s *modelStream) look() weather {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.weather
}

func (s *modelStream) change(do func(*weather)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	do(&s.weather)
	close(s.weather.changed)
	s.weather.changed = make(chan struct{})
}

// upset ends the open queries in one way, and later ones in any.
func (s *modelStream) upset(by error) (settle func()) {
	s.change(func(w *weather) {
		w.upsets++
		w.interruptions++
		w.interruptedBy = by
	})
	return func() { s.change(func(w *weather) { w.upsets-- }) }
}

func (s *modelStream) standStill(token string) (goOn func()) {
	still := standstill{token, time.Now().UTC().Truncate(tick)}
	s.change(func(w *weather) { w.standstills = append(slices.Clip(w.standstills), still) })
	isThis := func(other standstill) bool { return other == still }
	return func() {
		s.change(func(w *weather) { w.standstills = slices.DeleteFunc(slices.Clone(w.standstills), isThis) })
	}
}

// A distantStream is the stream as one worker reaches it. It implements [stream.Source].
type distantStream struct{ *worker }

func (s distantStream) Open(ctx context.Context, q stream.Query) (stream.Cursor, error) {
	model := s.world.stream
	p := model.find(q.Token, q.Start)
	switch {
	case p == nil:
		return nil, errBadToken
	case q.Start.Before(p.start), !p.end.IsZero() && q.Start.After(p.end):
		return nil, errOutOfRange
	}
	if model.mutable {
		q.End, _ = q.Window(time.Now(), false)
	}
	return newCursor(ctx, s.worker, p, q), nil
}

func (distantStream) Diagnose(err error) stream.Diagnosis {
	d := stream.Diagnosis{Says: err.Error()}
	switch {
	case errors.Is(err, errSilent):
		d.Cause = stream.Silent
	case errors.Is(err, errOutOfRange):
		d.Cause = stream.OutOfRange
	case errors.Is(err, errBadToken):
		d.Cause = stream.Refused
	}
	return d
}

func (distantStream) Close() error { return nil }

// A fate is what is to go wrong with one query.
type fate struct {
	// ending, if not nil, comes once the query has sent so many records.
	ending error
	after  int
	// delay comes before each message.
	delay time.Duration
}

func drawFate(d *dice) fate {
	ending := pick(d, errCut, errCut, io.EOF, io.EOF, errCancelled, errSilent, nil, nil, nil)
	f := fate{ending: ending, after: d.below(8)}
	if d.oneIn(5) {
		f.delay = d.upTo(2 * time.Second)
	}
	return f
}
