package simulation

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline"
)

// A bufferedSink acknowledges later. What it has accepted is lost with its worker.
type bufferedSink struct {
	distantSink
	mu       sync.Mutex
	accepted []write
}

func (s *bufferedSink) Write(ctx context.Context, changes []tideline.Change) error {
	if err := s.link.pass(ctx, toSink); err != nil {
		return err
	}
	write := s.world.checker.identify(changes)
	if err := s.answer(ctx, changes); err != nil {
		s.world.trace.add(s.name, sinkLine+"fails (%v):%s", err, write)
		return err
	}
	s.world.trace.add(s.name, sinkLine+"accepts%s", write)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.accepted = append(s.accepted, write)
	return nil
}

func (s *bufferedSink) Flush(ctx context.Context) error {
	s.mu.Lock()
	due := slices.Clone(s.accepted)
	s.mu.Unlock()
	if err := s.link.pass(ctx, toSink); err != nil {
		return err
	}
	limited, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	err := s.answer(limited, nil)
	if err != nil && !errors.Is(err, errTaken) {
		return err
	}
	for _, write := range due {
		s.world.checker.take(s.name, write)
	}
	s.world.trace.count(flushed)
	s.mu.Lock()
	s.accepted = s.accepted[len(due):]
	s.mu.Unlock()
	return cmp.Or(s.link.pass(ctx, toSink), err)
}

// requestTimeout is the sink's own, since the engine gives a flush a long time.
const requestTimeout = 10 * time.Second
