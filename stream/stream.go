// Package stream reads a Cloud Spanner change stream in your own program, as whole
// transactions in commit order. It needs no Temporal server and no metadata database.
//
//	for txn, err := range stream.Read(ctx, stream.Config{Database: db, Stream: "Everything", From: saved}) {
//		if err != nil {
//			return err
//		}
//		handle(txn.Changes)
//		saved = txn.Position
//	}
//
// It reads both dialects and both partition modes. Package decode fills a struct from
// a change, and package shaping filters and masks changes.
package stream

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"time"

	"google.golang.org/api/option"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/source"
	follow "github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/stream/wire"
)

// ErrExpired is wrapped by the error for a position that the stream does not have: one from
// before its creation, or beyond its retention period.
var ErrExpired = errors.New("the stream does not have those changes")

// Config says what to read. Only Database and Stream are required.
type Config struct {
	// Database is projects/P/instances/I/databases/D.
	Database string
	// Stream is the change stream's name.
	Stream string
	// From is where to go on. The empty Position is now.
	From Position
	// End is the last commit time to read. Without one, reading goes on until the context ends.
	End time.Time
	// Tables leaves out the changes of all others, unless it is empty.
	Tables []string
	// Role is a database role, for fine-grained access control.
	Role string
	// Options are for Google's clients: credentials, an endpoint and so on. Without them, reading uses
	// Application Default Credentials, or the emulator in SPANNER_EMULATOR_HOST.
	Options []option.ClientOption
	// Warn is told of trouble that does not end the reading, such as an outage. The
	// default logs it with slog. It may be called on any goroutine.
	Warn func(message string)

	// bufferBytes is zero except in tests.
	bufferBytes int
}

// A Transaction is all that the stream has of one commit.
//
// While nothing is committed, one with only a Position comes about once a second, so that
// the position that you store does not expire. The last one before Config.End is such too.
type Transaction struct {
	ID         string
	CommitTime time.Time
	// Changes are the caller's to keep.
	Changes []tideline.Change
	// Position is just behind this transaction.
	Position Position
}

// Read yields each transaction once, in commit order. It retries what can pass by itself. Any
// other error is yielded last, as is the context's when that ends.
//
// It reads up to 8 MiB ahead of the loop, or one transaction if that is larger. Leaving the
// loop closes its connections.
func Read(ctx context.Context, config Config) iter.Seq2[Transaction, error] {
	return func(yield func(Transaction, error) bool) {
		if err := read(ctx, config, func(t Transaction) bool { return yield(t, nil) }); err != nil {
			yield(Transaction{}, fmt.Errorf("change stream %s: %w", config.Stream, err))
		}
	}
}

// read returns nil at the end, and once yield has returned false.
func read(ctx context.Context, config Config, yield func(Transaction) bool) error {
	from, err := parsePosition(config.From)
	if err != nil {
		return err
	}
	settings := tideline.Source{
		Database: config.Database,
		Stream:   config.Stream,
		Tables:   tideline.Filter{Include: config.Tables},
		Role:     config.Role,
	}
	db, err := source.Open(ctx, settings, config.Options...)
	if err != nil {
		return err
	}
	defer db.Close()
	described, now, err := describe(ctx, db, config)
	switch {
	case err != nil:
		return err
	case config.From == "":
		from.time = now
	case !config.End.IsZero() && from.time.After(config.End):
		return nil
	case from.time.After(now):
		return fmt.Errorf("the position is in the future; Spanner's clock says %s", now.Format(time.RFC3339Nano))
	}
	if !config.End.IsZero() && config.End.Before(from.time) {
		return errors.New("the end has passed; give an earlier position to start from")
	}
	settings.Stream = described.Name // only the schema's own spelling reaches SQL
	client := wire.NewClient(settings, described.Form, config.Options...)
	defer client.Close()

	m := newMerger(client, db.Now, follow.Span{Start: from.time, End: config.End}, config.bufferBytes)
	m.trustsCounts, m.warn = len(described.Omits) == 0, config.Warn
	if m.warn == nil {
		m.warn = func(message string) { slog.Warn(message, "stream", config.Stream) }
	}
	err = m.run(ctx, from, yield)
	if err != nil && client.Diagnose(err).Cause == follow.Expired {
		return fmt.Errorf("%w: %w", ErrExpired, err)
	}
	return err
}

// describe also returns the time on Spanner's clock.
func describe(ctx context.Context, db *source.Database, config Config) (source.Stream, time.Time, error) {
	described, err := db.Stream(ctx)
	switch {
	case errors.Is(err, source.ErrNoStream):
		err = fmt.Errorf("%w in %s, which has %q", err, config.Database, described.Others)
	case err == nil && described.PerPlacement:
		err = errors.New("it has per_placement_tvf set, and Tideline cannot read such a stream")
	case err == nil:
		err = db.RequireWatched(ctx, config.Tables)
	}
	if err != nil {
		return described, time.Time{}, err
	}
	now, err := db.Now(ctx)
	return described, now, err
}
