package engine

import (
	"context"
	"errors"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// This file is sink.watermarks. The stored watermark has passed only what the sink has
// acknowledged, so any worker may send it, at any later time. They take turns only to send fewer.

// keepSendingWatermarks goes on after a failure, which the next turn makes up for.
func (p *pipeline) keepSendingWatermarks(interval time.Duration) {
	store, term := p.queues.Store, p.queues.Pipeline.Term
	var tried time.Time
	for wait.Sleep(p.ctx, statePoll/4) == nil {
		last := p.currentNotes().Sent.TurnAt
		if time.Since(last) < interval || time.Since(tried) < interval {
			continue
		}
		tried = time.Now()
		ctx, cancel := context.WithTimeout(p.ctx, StepTimeout+time.Duration(p.queues.Pipeline.Settings.Sink.Timeout))
		var isOwn bool
		err := store.UpdateNotes(ctx, term, func(n *metadata.Notes) {
			isOwn = !n.Sent.TurnAt.After(last) || tried.Sub(n.Sent.TurnAt) >= interval
			if isOwn {
				n.Sent.TurnAt = tried
			}
		})
		if err == nil && isOwn {
			_ = p.sendWatermark(ctx) // status has the sink's failure, and shows the store's anyway
		}
		cancel()
	}
}

func (p *pipeline) sendWatermark(ctx context.Context) error {
	store, stored := p.queues.Store, p.queues.Pipeline
	survey, err := store.Survey(ctx, stored.Pipeline)
	if err != nil {
		return err
	}
	through := survey.Watermark().Add(-time.Nanosecond)
	if survey.Done() && survey.Pipeline.ReadSpan.End.After(through) {
		through = survey.Pipeline.ReadSpan.End
	}
	if through.Before(stored.SnapshotAt) { // rows from before then are still to come
		return nil
	}
	failure := p.queues.Writer.Use(ctx, func(ctx context.Context, opened tideline.Sink) error {
		if target, ok := opened.(tideline.WatermarkSink); ok {
			return target.WriteWatermark(ctx, through)
		}
		return errors.ErrUnsupported
	})
	err = store.UpdateNotes(ctx, stored.Term, func(n *metadata.Notes) {
		n.Sent.Hint = ""
		if failure != nil {
			n.Sent.Hint = failure.Hint
		} else if through.After(n.Sent.Through) {
			n.Sent.Through = through
		}
	})
	if failure != nil { // its own words may quote a secret
		return errors.New("the sink does not take the watermark: " + failure.Hint)
	}
	return err
}

// sendLastWatermark tells the consumers of a pipeline that has reached its end.
func (e *Engine) sendLastWatermark(ctx context.Context, s step, ref protocol.Ref) error {
	stored, err := s.store.Pipeline(ctx, ref.Pipeline)
	if errors.Is(err, metadata.ErrNotFound) {
		return metadata.ErrSuperseded
	}
	if err != nil || stored.Settings.Sink.Watermarks == 0 {
		return err
	}
	p, err := e.acquire(ctx, ref)
	if errors.Is(err, errHalted) { // an earlier attempt has completed it
		return nil
	} else if err != nil {
		return err
	}
	defer p.release()
	err = p.sendWatermark(ctx)
	if stored.Term == s.term && p.hasEndedBy(err) { // what ended is the worker's term, not the detector's
		return errors.New("the worker was still serving an earlier start of the pipeline")
	}
	return err
}
