package main

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// A watch follows the pipeline's status, and prints a line a second.
type watch struct {
	latest atomic.Pointer[protocol.Status]
	// header names the story's own columns, and columns fills them.
	header  string
	columns func(context.Context, protocol.Status) (string, error)
}

// follow queries in the background, as a query hangs while no worker runs.
func (w *watch) follow(ctx context.Context, s *stage) {
	w.latest.Store(new(protocol.Status))
	pipeline := s.pipeline
	go func() {
		for wait.Sleep(ctx, 500*time.Millisecond) == nil {
			var status protocol.Status
			value, err := s.client.QueryWorkflow(ctx, pipeline, "", protocol.QueryStatus)
			if err == nil && value.Get(&status) == nil {
				w.latest.Store(&status)
			}
		}
	}()
}

func (w *watch) status() protocol.Status { return *w.latest.Load() }

// until prints a table of at least the given seconds, and until a condition holds.
func (w *watch) until(ctx context.Context, seconds int, what string, condition func(protocol.Status) bool) error {
	fmt.Printf("  %-10s  %5s  %s\n", "watermark", "lag", w.header)
	for line := 1; ; line++ {
		if err := wait.Sleep(ctx, time.Second); err != nil {
			return fmt.Errorf("gave up waiting until %s: %w", what, err)
		}
		status := w.status()
		if status.State == protocol.Stopped {
			return fmt.Errorf("the pipeline stopped: %s", strings.Join(status.Problems, "; "))
		}
		done := line >= seconds && condition(status)
		columns, err := w.columns(ctx, status)
		if err != nil {
			return err
		}
		watermark, lag := "-", "-"
		if !status.Watermark.IsZero() {
			watermark = status.Watermark.Local().Format("15:04:05.0")
			lag = fmt.Sprintf("%.1fs", max(time.Duration(status.Lag), time.Since(status.Watermark)).Seconds())
		}
		indent(fmt.Sprintf("%-10s  %5s  %s", watermark, lag, columns))
		if done {
			return nil
		}
	}
}
