package monitor

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

// This file is about a metadata database that this worker cannot read.

// Outage returns why this worker cannot read a pipeline's metadata, or nil.
func (m *Monitor) Outage(ref protocol.Ref) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if w := m.watches[place{ref.Metadata, ref.Pipeline}]; w != nil {
		return w.outage
	}
	return nil
}

// Check returns an error while any pipeline that is watched has an outage.
func (m *Monitor) Check() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, w := range m.watches {
		if w.outage != nil {
			return fmt.Errorf("cannot read the metadata of pipeline %q: %w", w.ref.Pipeline, w.outage)
		}
	}
	return nil
}

func (w *watch) setOutage(err error) {
	w.monitor.mu.Lock()
	defer w.monitor.mu.Unlock()
	w.outage = err
}

// hasNoDetector reports whether the pipeline is over, which in an outage only Temporal can tell.
func (w *watch) hasNoDetector(ctx context.Context) bool {
	running, err := w.Launcher.Running(ctx, []string{w.ref.Pipeline})
	if err != nil || running[w.ref.Pipeline] {
		return false
	}
	w.report(protocol.Status{Pipeline: w.ref.Pipeline, State: protocol.Stopped})
	return true
}

// reportOutage keeps the last figures, as an incident is when they are looked at.
func (w *watch) reportOutage(err error) {
	if w.monitor.ctx.Err() != nil {
		return
	}
	w.monitor.mu.Lock()
	s := w.status
	w.monitor.mu.Unlock()
	since := time.Now()
	if i := slices.IndexFunc(s.Causes, func(c protocol.Cause) bool { return c.Kind == protocol.KindMetadata }); i >= 0 {
		since = s.Causes[i].Since
	}
	s.Pipeline = w.ref.Pipeline
	s.Problems = nil
	s.Causes = nil
	s.Rate = 0
	if s.State == "" {
		s.State = protocol.Running
	} else if !s.Watermark.IsZero() {
		s.Lag = tideline.Duration(time.Since(s.Watermark))
	}
	s.Add(protocol.Cause{
		Kind:  protocol.KindMetadata,
		Since: since,
		Text:  "the metadata database cannot be read, so nothing moves; check " + w.ref.Metadata + ": " + err.Error(),
	})
	w.report(s)
}
