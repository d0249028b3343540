package delivery

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/tideline-cdc/tideline/internal/protocol"
)

// admissionRecheck is how long a reader waits for keys to leave before it asks
// the metadata database about those that other workers are applying.
const admissionRecheck = 400 * time.Millisecond

// admission caps the healthy key workflows that a worker's readers have open.
// Past about twenty, a Temporal server gains nothing and some keys starve. A
// key leaves when its queue is empty or it is held.
type admission struct {
	hub *Hub
	// turn is held from enqueueing until the keys are admitted, so that no
	// reader can keep its hot keys in flight while another waits for room.
	turn *semaphore.Weighted
	left chan struct{}

	mu       sync.Mutex
	inFlight map[string]bool
}

func newAdmission(h *Hub) *admission {
	return &admission{hub: h, turn: semaphore.NewWeighted(1), left: make(chan struct{}, 1), inFlight: make(map[string]bool)}
}

// admitAll admits the keys as room allows. The caller holds the turn.
func (a *admission) admitAll(ctx context.Context, keys []protocol.Key, admit Admit) error {
	for len(keys) > 0 {
		if err := a.hub.pressure.waitForHeld(ctx); err != nil {
			return err
		}
		n, err := a.waitForRoom(ctx, len(keys))
		if err != nil {
			return err
		}
		a.mu.Lock()
		for _, key := range keys[:n] {
			a.inFlight[key.Hash] = true
		}
		a.mu.Unlock()
		if err := admit(ctx, keys[:n]); err != nil {
			for _, key := range keys[:n] {
				a.leave(key.Hash)
			}
			return err
		}
		keys = keys[n:]
	}
	return nil
}

// waitForRoom prefers to wait for half the cap, since each admission costs the
// reader's workflow a signal and two tasks however many keys it carries.
func (a *admission) waitForRoom(ctx context.Context, want int) (int, error) {
	limit := a.hub.pipeline.Settings.Limits.KeysInFlight
	enough := min(want, (limit+1)/2)
	recheck := time.NewTicker(admissionRecheck)
	defer recheck.Stop()
	for {
		a.mu.Lock()
		room := limit - len(a.inFlight)
		a.mu.Unlock()
		if room >= enough {
			return min(room, want), nil
		}
		select {
		case <-a.left:
		case <-recheck.C:
			if err := a.recheck(ctx); err != nil {
				return 0, err
			}
			enough = 1
		case <-ctx.Done():
			return 0, context.Cause(ctx)
		}
	}
}

func (a *admission) recheck(ctx context.Context) error {
	a.mu.Lock()
	hashes := slices.Collect(maps.Keys(a.inFlight))
	a.mu.Unlock()
	queued, err := a.hub.store.KeyStatuses(ctx, a.hub.pipeline.Pipeline, hashes)
	if err != nil {
		return err
	}
	for _, hash := range hashes {
		if key, ok := queued[hash]; !ok || key.Held {
			a.leave(hash)
		}
	}
	return nil
}

// KeysInFlight counts the healthy keys that this worker has admitted, and not seen leave.
func (h *Hub) KeysInFlight() int {
	h.admission.mu.Lock()
	defer h.admission.mu.Unlock()
	return len(h.admission.inFlight)
}

func (a *admission) has(hash string) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.inFlight[hash]
}

func (a *admission) leave(hash string) {
	a.mu.Lock()
	delete(a.inFlight, hash)
	a.mu.Unlock()
	select {
	case a.left <- struct{}{}:
	default:
	}
}
