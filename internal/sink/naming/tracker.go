package naming

import (
	"context"
	"errors"
	"time"

	"github.com/tideline-cdc/tideline/internal/sink"
)

// This file passes a [sink.Tracker] through, if the replica is one.

func (s respeltReplica) Beat(ctx context.Context, least int64, through time.Time) (int64, error) {
	if tracker, ok := s.target.(sink.Tracker); ok {
		return tracker.Beat(ctx, least, through)
	}
	return 0, errors.ErrUnsupported
}

func (s respeltReplica) Storage(ctx context.Context, table string) (string, error) {
	if tracker, ok := s.target.(sink.Tracker); ok {
		return tracker.Storage(ctx, s.names.table(table))
	}
	return "", errors.ErrUnsupported
}

func (s respeltReplica) Has(ctx context.Context, table, column string) (bool, error) {
	tracker, ok := s.target.(sink.Tracker)
	if !ok {
		return false, errors.ErrUnsupported
	}
	if column != "" {
		column = s.names.column(column)
	}
	return tracker.Has(ctx, s.names.table(table), column)
}
