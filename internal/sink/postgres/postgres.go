// Package postgres keeps a replica in a PostgreSQL database.
package postgres

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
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
	env         sink.Env
	rules       replica.Rules
	rename      replica.Rename
	softDelete  bool
	fixedSchema bool
	pool        *pgxpool.Pool
	writers     *semaphore.Weighted
	database    *database
	catalog     *catalog.Catalog
	sweeper     replica.Sweeper

	// These are when versions and rows that were taken for new last were not, and
	// when a refused value last made the sink read the target's schema again.
	versionExisted, rowExisted, reread lastTime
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
	target := &database{
		pool: pool, allowedTriggers: config.AllowTriggers,
		judgesCascades: env.Transactional && !config.AllowConstraints,
	}
	return &Sink{
		env: env, rules: replica.NewRules(env, config), rename: config.Rename, softDelete: config.SoftDelete,
		fixedSchema: config.FixedSchema, pool: pool, writers: semaphore.NewWeighted(int64(settings.MaxConns)),
		database: target, catalog: catalog.New(target, env, config),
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
		// Each connection reads the secret anew, and so follows its rotation.
		settings.BeforeConnect = func(_ context.Context, conn *pgx.ConnConfig) (err error) {
			conn.Password, err = sink.Secret(config.PasswordSecret)
			return err
		}
		if _, err := sink.Secret(config.PasswordSecret); err != nil {
			return nil, err
		}
	}
	if !address.Query().Has("pool_max_conns") {
		settings.MaxConns = defaultConnections
	}
	if hasSeveralHosts(&settings.ConnConfig.Config) && !address.Query().Has("target_session_attrs") {
		// Or every connection would go to the first that answers, though it be a standby.
		settings.ConnConfig.ValidateConnect = pgconn.ValidateConnectTargetSessionAttrsReadWrite
	}
	if settings.ConnConfig.ConnectTimeout == 0 {
		settings.ConnConfig.ConnectTimeout = defaultConnectTimeout
	}
	if settings.ConnConfig.RuntimeParams["application_name"] == "" {
		settings.ConnConfig.RuntimeParams["application_name"] = "tideline"
	}
	settings.ConnConfig.RuntimeParams["client_encoding"] = "UTF8"
	// Behind a pooler, the next transaction may get a session without this one's named statements.
	settings.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeExec
	return settings, nil
}

func hasSeveralHosts(config *pgconn.Config) bool {
	return slices.ContainsFunc(config.Fallbacks, func(other *pgconn.FallbackConfig) bool {
		return other.Host != config.Host || other.Port != config.Port
	})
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
	var setting string
	if err := s.pool.QueryRow(ctx, "SHOW transaction_read_only").Scan(&setting); err != nil {
		return classify(err)
	}
	if setting == "on" {
		return sink.NeedsOperator(nil, isReadOnly)
	}
	return s.catalog.Check(ctx, s.database.probe)
}

// Prepare implements [sink.Preparer].
func (s *Sink) Prepare(ctx context.Context) error { return s.catalog.Prepare(ctx) }
