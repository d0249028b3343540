// Package session keeps, for each pipeline that a worker serves, the clients
// and the state that its activities share, for as long as the pipeline runs.
package session

import (
	"context"
	"errors"
	"log/slog"
	"sync"

	"golang.org/x/sync/singleflight"

	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/supervisor"
	"github.com/tideline-cdc/tideline/internal/telemetry"
)

// ErrHalted reports that the pipeline is paused, stopped, or not this
// namespace's to run.
var ErrHalted = errors.New("the pipeline is not running")

// Config is what sessions are made with.
type Config struct {
	Workflows supervisor.Launcher
	// Worker is this worker's identity in Temporal.
	Worker    string
	OpenStore OpenStore
	// Connect is called as each session opens. Its error keeps the worker out of the pipeline.
	Connect func(context.Context, Call) (Connection, error)
	Metrics *telemetry.Metrics
	Logger  *slog.Logger
}

// A Pool is a worker's sessions and metadata clients.
type Pool struct {
	Config
	Stores *Stores

	ctx      context.Context
	cancel   context.CancelFunc
	watchers sync.WaitGroup
	opening  singleflight.Group

	mu       sync.Mutex
	sessions map[name]*Session
}

type name struct{ metadata, pipeline string }

// NewPool returns an empty pool.
func NewPool(config Config) *Pool {
	ctx, cancel := context.WithCancel(context.Background())
	return &Pool{
		Config: config, Stores: newStores(ctx, config.OpenStore, config.Logger),
		ctx: ctx, cancel: cancel, sessions: make(map[name]*Session),
	}
}

// Close ends all sessions, and waits until they are released.
func (p *Pool) Close() {
	p.cancel()
	p.watchers.Wait()
	p.Stores.close()
}

// once lets callers that arrive together share one call of open.
func (p *Pool) once(ctx context.Context, key string, open func() error) error {
	select {
	case result := <-p.opening.DoChan(key, func() (any, error) { return nil, open() }):
		return result.Err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Acquire returns the pipeline's session, or [ErrHalted]. The caller must release it.
func (p *Pool) Acquire(ctx context.Context, ref protocol.Ref) (*Session, error) {
	key := name{ref.Metadata, ref.Pipeline}
	for p.ctx.Err() == nil {
		if s := p.live(key); s != nil && s.retain() {
			return s, nil
		}
		err := p.once(ctx, ref.Metadata+"/"+ref.Pipeline, func() error {
			if p.live(key) != nil {
				return nil
			}
			return p.open(ctx, key)
		})
		if err != nil {
			return nil, err
		}
	}
	return nil, errors.New("the worker is shutting down")
}

func (p *Pool) live(key name) *Session {
	p.mu.Lock()
	defer p.mu.Unlock()
	if s := p.sessions[key]; s != nil && s.ctx.Err() == nil {
		return s
	}
	return nil
}

// End ends this worker's session of a pipeline now. Other workers find out
// that its state has changed within [statePoll].
func (p *Pool) End(ref protocol.Ref) {
	if s := p.live(name{ref.Metadata, ref.Pipeline}); s != nil {
		s.End()
	}
}

// Trouble says how this worker's writes for a pipeline fail. Its Hint is empty if they do not.
func (p *Pool) Trouble(ref protocol.Ref) metadata.Trouble {
	if s := p.live(name{ref.Metadata, ref.Pipeline}); s != nil {
		return s.Writer.Trouble()
	}
	return metadata.Trouble{}
}
