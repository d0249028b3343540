package simulation

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/wait"
)

// A service is something that a worker calls.
type service string

const (
	toStore    service = "the metadata database"
	toTemporal service = "Temporal"
	toSource   service = "the source"
	toSink     service = "the sink"
)

var services = []service{toStore, toTemporal, toSource, toSink}

var (
	errKilled  = errors.New("the worker was killed")
	errRefused = errors.New("the worker may not use the metadata database")
)

// roundTrip is the most that a healthy call takes each way.
const roundTrip = 20 * time.Millisecond

// A link is one worker's way to all that lies outside it.
type link struct {
	dice *dice

	mu sync.Mutex
	// Neither of these ends. refused is by the metadata database.
	killed, refused bool
	// frozen and cut count the faults that last. changed is closed when any begins or ends.
	frozen  int
	cut     map[service]int
	changed chan struct{}
	// heardAt is when Temporal last could hear the worker, while it cannot.
	heardAt time.Time
}

func newLink(d *dice) *link {
	return &link{dice: d, cut: make(map[service]int), changed: make(chan struct{})}
}

// pass takes a request or a reply across. While the service is cut off it waits, as
// Google's and Temporal's clients do. A frozen worker does not even see ctx end.
func (l *link) pass(ctx context.Context, to service) error {
	if err := wait.Sleep(ctx, l.dice.upTo(roundTrip)); err != nil {
		return err
	}
	for {
		l.mu.Lock()
		killed := l.killed
		refused := l.refused && to == toStore
		frozen := l.frozen > 0
		cut := l.cut[to] > 0
		changed := l.changed
		l.mu.Unlock()
		switch {
		case killed:
			return errKilled
		case frozen:
			<-changed
		case refused:
			return errRefused
		case !cut || ctx.Err() != nil:
			return ctx.Err()
		default:
			select {
			case <-changed:
			case <-ctx.Done():
			}
		}
	}
}

func (l *link) change(do func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	do()
	if !l.killed && l.frozen == 0 && l.cut[toTemporal] == 0 {
		l.heardAt = time.Time{}
	} else if l.heardAt.IsZero() {
		l.heardAt = time.Now()
	}
	close(l.changed)
	l.changed = make(chan struct{})
}

func (l *link) kill() { l.change(func() { l.killed = true }) }

func (l *link) refuse() { l.change(func() { l.refused = true }) }

func (l *link) isFrozen() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.frozen > 0
}

func (l *link) freeze() (thaw func()) {
	l.change(func() { l.frozen++ })
	return func() { l.change(func() { l.frozen-- }) }
}

func (l *link) cutOff(from service) (mend func()) {
	l.change(func() { l.cut[from]++ })
	return func() { l.change(func() { l.cut[from]-- }) }
}

// silence is how long Temporal has not heard from the worker.
func (l *link) silence() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.heardAt.IsZero() {
		return 0
	}
	return max(time.Since(l.heardAt), 1)
}
