package read

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/engine/lane"
	"github.com/tideline-cdc/tideline/internal/engine/read/checkpoint"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/telemetry"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// How long a partition that is blocked, or a task that has failed, waits for its next try.
const (
	firstRetry = time.Second
	lastRetry  = 15 * time.Second
)

// A blockage stops a partition until an operator mends its cause. It has no row data.
type blockage string

func (b blockage) Error() string { return string(b) }

// A reader sends one partition's changes down its shard's lane. It implements [stream.Consumer].
type reader struct {
	stream.Follower
	shard  *shard
	row    metadata.Partition
	ledger *checkpoint.Ledger
	feed   lane.Feed

	// changes counts those that the position covers.
	changes int64
	// movesIn are the sources of the move-ins at the position's time, which still keep
	// what comes after it waiting.
	movesIn []string
	// troubled is true while the ledger may have a problem.
	troubled bool
}

func (sh *shard) newReader(p checkpoint.Partition) *reader {
	r := &reader{
		shard:    sh,
		row:      p.Partition,
		ledger:   p.Ledger,
		feed:     sh.lane.Open(p.Ledger),
		changes:  p.Changes,
		troubled: p.Hint != "",
	}
	r.Follower = stream.Follower{
		Source: countedSource{sh.Stream, sh.Metrics}, Token: p.PartitionToken.String,
		Start: p.StartTimestamp, Span: sh.pipeline.ReadSpan, Position: p.Position(),
		Heartbeat: time.Duration(sh.pipeline.Settings.Source.HeartbeatInterval),
	}
	if sh.pipeline.Emulated && p.ID != metadata.RootID {
		r.Emulator = &stream.Emulator{Now: sh.Source.Now}
		if sh.merged != nil {
			r.Emulator.Lag = stream.MergeLag
		}
	}
	return r
}

type countedSource struct {
	stream.Source
	metrics telemetry.Pipeline
}

func (s countedSource) Open(ctx context.Context, q stream.Query) (stream.Cursor, error) {
	s.metrics.Query(ctx)
	return s.Source.Open(ctx, q)
}

// read reads the partition to its end. An error ends the whole shard.
func (r *reader) read(ctx context.Context) error {
	metrics := r.shard.Metrics
	if !r.row.RunningAt.Valid && r.row.ID != metadata.RootID {
		metrics.Started(ctx, len(metadata.PartitionIDs(r.row.ParentTokens)), r.row.CreatedAt, r.row.ScheduledAt.Time)
	}
	defer metrics.Reading(ctx)()
	select {
	case <-r.shard.started:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if err := r.passStartGate(ctx); err != nil {
		return err
	}
	for setbacks := 0; ; {
		before := r.Position
		err := r.inTurn(ctx, r.readToEnd)
		hint := r.explain(err)
		switch {
		case err == nil:
			return r.ledger.Finish(r.EndedAt())
		case errors.Is(err, errTurnIsOver):
			continue
		case hint == "":
			return err
		case before.Before(r.Position):
			setbacks = 0
		}
		r.setProblem(hint)
		setbacks++
		pause := wait.Backoff(setbacks, firstRetry, lastRetry)
		if err := wait.Sleep(ctx, pause/2+rand.N(pause)); err != nil {
			return err
		}
	}
}

// readToEnd returns nil once the partition has ended and all of it is handed over.
func (r *reader) readToEnd(ctx context.Context) error {
	if err := r.Follow(ctx, r); err != nil {
		return err
	}
	if err := r.Leave(ctx); err != nil {
		return err
	}
	r.setProblem("")
	return r.feed.End(ctx)
}

// explain returns what status says of an error that only an operator can mend, or "" of any
// other. Spanner's errors of reads name tables and columns but no rows, so it may quote them.
func (r *reader) explain(err error) string {
	if refusal, ok := errors.AsType[*lane.Refusal](err); ok {
		return refusal.Error()
	}
	if blocked, ok := errors.AsType[blockage](err); ok {
		return blocked.Error()
	}
	stop, ok := errors.AsType[*stream.Stop](err)
	if !ok {
		return ""
	}
	switch at := stop.At.Format(time.RFC3339Nano); stop.Cause {
	case stream.Expired:
		return "the stream no longer has this partition's changes from " + at + ": its retention has passed, " +
			"or it was created anew. Nothing is skipped; to go on, " +
			metadata.StartOverAdvice(r.shard.pipeline.Pipeline, r.shard.IsKept) + ". Spanner says: " + stop.Says
	case stream.Denied:
		return "the worker may not read the stream; grant it access, and reading resumes by itself. Spanner says: " +
			stop.Says
	case stream.OutOfRange:
		return "Spanner refuses the query from " + at + ", which is being retried. It says: " + stop.Says
	case stream.Malformed:
		return stop.Says + ". The partition stays before that record; a later version of Tideline may read it"
	case stream.Disordered:
		return stop.Says + ". The partition stays before it"
	default:
		return "Spanner refuses the query from " + at + "; check that the stream still exists. It says: " + stop.Says
	}
}

func (r *reader) setProblem(hint string) {
	if r.troubled || hint != "" {
		r.ledger.SetProblem(metadata.Problem{Hint: hint})
		r.troubled = hint != ""
	}
}

// send lets what was read go. The position is true once that is handed over.
func (r *reader) send() {
	r.feed.Send(checkpoint.Mark{Position: r.Position, Changes: r.changes})
}

func (r *reader) Reserve(ctx context.Context, size int) error { return r.feed.Reserve(ctx, size) }

func (r *reader) Data(ctx context.Context, record *stream.Record) (err error) {
	if len(record.Changes) > 0 {
		record.Changes, err = r.shard.Shape(ctx, record.Changes)
		if err != nil {
			return blockage(sink.Classify(err).Hint)
		}
	}
	if err := r.feed.Add(record); err != nil {
		return err
	}
	r.changes += int64(len(record.Changes))
	return nil
}

func (r *reader) Announce(_ context.Context, partitions []stream.Partition, start time.Time, last bool) error {
	r.shard.Way.ObservePartitions(len(partitions), start)
	for _, p := range partitions {
		parents := slices.DeleteFunc(slices.Clone(p.Parents), func(token string) bool { return token == "" })
		r.ledger.Announce(metadata.Announcement{Token: p.Token, Parents: parents, Start: start})
	}
	if last { // the partition's own end commits them
		return nil
	}
	return r.ledger.Commit()
}

func (r *reader) Consumed(records []stream.Record) {
	r.send()
	data := 0
	for i := range records {
		switch records[i].Kind {
		case stream.Data:
			data++
		case stream.Heartbeat:
			r.shard.Metrics.Heartbeat(r.shard.ctx)
		}
	}
	if data > 0 {
		r.shard.Metrics.Records(r.shard.ctx, data)
	}
}

func (r *reader) Trouble(err error) {
	if err == nil {
		r.setProblem("")
		return
	}
	r.setProblem("change stream queries keep ending without progress, and are being retried: " + err.Error())
}
