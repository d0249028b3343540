// Package postgres keeps a replica in a PostgreSQL database.
package postgres

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/semaphore"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
)

const (
	// defaultConnections leaves room for several workers under PostgreSQL's default of 100.
	defaultConnections    = 8
	defaultConnectTimeout = 10 * time.Second
)

// A Sink writes to one database.
type Sink struct {
	env     sink.Env
	rename  replica.Rename
	pool    *pgxpool.Pool
	writers *semaphore.Weighted
	catalog *catalog.Catalog
	sweeper replica.Sweeper
	// collided is when rows that were taken for new last were not.
	collided atomic.Pointer[time.Time]
}

// Open returns a sink that connects when it is first used.
func Open(ctx context.Context, env sink.Env, config tideline.SinkConfig) (*Sink, error) {
	settings, err := poolConfig(config)
	if err != nil {
		return nil, err
	}
	pool, err := pgxpool.NewWithConfig(context.WithoutCancel(ctx), settings)
	if err != nil {
		return nil, sink.NeedsOperator(err, "the pool settings in sink.url are not valid")
	}
	return &Sink{
		env: env, rename: config.Rename, pool: pool, writers: semaphore.NewWeighted(int64(settings.MaxConns)),
		catalog: catalog.New(database{pool}, env.Source, config),
	}, nil
}

func poolConfig(config tideline.SinkConfig) (*pgxpool.Config, error) {
	address, err := parseURL(config.URL)
	if err != nil {
		return nil, err
	}
	settings, err := pgxpool.ParseConfig(config.URL)
	if err != nil {
		return nil, sink.NeedsOperator(err, "sink.url is not a valid PostgreSQL URL")
	}
	// PGPASSWORD and ~/.pgpass belong to the worker's host, and must not be
	// sent to whichever server a pipeline names.
	settings.ConnConfig.Password = ""
	if config.PasswordSecret != "" {
		if settings.ConnConfig.Password, err = sink.Secret(config.PasswordSecret); err != nil {
			return nil, err
		}
	}
	if !address.Query().Has("pool_max_conns") {
		settings.MaxConns = defaultConnections
	}
	if settings.ConnConfig.ConnectTimeout == 0 {
		settings.ConnConfig.ConnectTimeout = defaultConnectTimeout
	}
	if settings.ConnConfig.RuntimeParams["application_name"] == "" {
		settings.ConnConfig.RuntimeParams["application_name"] = "tideline"
	}
	settings.ConnConfig.RuntimeParams["client_encoding"] = "UTF8"
	return settings, nil
}

// Close implements [io.Closer].
func (s *Sink) Close() error {
	s.sweeper.Stop()
	s.catalog.Close()
	s.pool.Close()
	return nil
}

// Check implements [sink.Checker].
func (s *Sink) Check(ctx context.Context) error {
	var readOnly string
	if err := s.pool.QueryRow(ctx, "SHOW transaction_read_only").Scan(&readOnly); err != nil {
		return classify(err)
	}
	if readOnly == "on" {
		return sink.NeedsOperator(nil, "the PostgreSQL database is read-only; point sink.url at the primary")
	}
	return s.catalog.Check(ctx, database{s.pool}.probe)
}

// SQLSTATE codes, from the appendix "PostgreSQL Error Codes".
const (
	undefinedTable  = "42P01"
	undefinedColumn = "42703"
	duplicateKey    = "23505"
	nulInJSON       = "22P05"
	tooLarge        = "54000"
)

func hasCode(err error, codes ...string) bool {
	failure, ok := errors.AsType[*pgconn.PgError](err)
	return ok && slices.Contains(codes, failure.Code)
}

func classify(err error) error {
	if _, classed := errors.AsType[*tideline.SinkError](err); classed || err == nil {
		return err
	}
	failure, ok := errors.AsType[*pgconn.PgError](err)
	if !ok {
		return sink.Transient(err, "PostgreSQL is unreachable; delivery resumes by itself")
	}
	code := failure.Code
	inClass := func(classes ...string) bool {
		return slices.ContainsFunc(classes, func(class string) bool { return strings.HasPrefix(code, class) })
	}
	switch {
	case code == nulInJSON:
		return sink.BadChange(err, "PostgreSQL cannot hold a character of a value, such as NUL in jsonb")
	case code == tooLarge:
		return sink.BadChange(err, "a key or row is too large for PostgreSQL, whose index entries stop at 2,704 bytes")
	case inClass("23"):
		return sink.BadChange(err, "the change breaks constraint %q of target table %q (SQLSTATE %s)",
			failure.ConstraintName+failure.ColumnName, failure.TableName, code)
	case inClass("22", "21", "54", "P0", "44"):
		return sink.BadChange(err, "PostgreSQL refuses a value of the change (SQLSTATE %s)", code)
	case inClass("28"):
		return sink.NeedsOperator(err, "PostgreSQL refuses the login; check the user in sink.url, and sink.passwordSecret")
	case inClass("3D"):
		return sink.NeedsOperator(err, "the database in sink.url does not exist; create it")
	case inClass("42501"):
		return sink.NeedsOperator(err, "the PostgreSQL user lacks a privilege; `tideline check` names it")
	case inClass("25006", "53100"):
		return sink.NeedsOperator(err, "the PostgreSQL database is read-only or its disk is full (SQLSTATE %s)", code)
	case inClass("42", "3F", "0A"):
		return sink.NeedsOperator(err, "the target's schema does not fit the change (SQLSTATE %s)", code)
	default:
		return sink.Transient(err, "PostgreSQL is busy or restarting (SQLSTATE %s); delivery resumes by itself", code)
	}
}
