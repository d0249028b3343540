// Package bigquery writes through the Storage Write API. It appends each change to a
// changelog table, and keeps a view of each row's latest state; or it keeps a replica, by
// upserts and deletes.
package bigquery

import (
	"cmp"
	"context"
	"errors"
	"os"
	"slices"
	"time"

	storage "cloud.google.com/go/bigquery/storage/apiv1"
	"github.com/jackc/puddle/v2"
	rest "google.golang.org/api/bigquery/v2"
	"google.golang.org/api/option"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/layout"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/cloud"
)

const (
	// maxRequestBytes is the limit of AppendRows. Over gRPC a row has none of its own.
	maxRequestBytes = 20_000_000
	// envelopeBytes covers all of a request but its schema and its row: mostly the table's name.
	envelopeBytes = 4 << 10
	// batchBytes is how much of several rows goes in one request. A larger row goes alone.
	batchBytes = maxRequestBytes / 2
	// framingBytes covers a row's tag and length in a request.
	framingBytes = 5
	// maxConnections is for one worker. A project may have 5,000 in a region.
	maxConnections = 32
	// slabBytes is how much memory the rows of a write take at a time.
	slabBytes = 64 << 10
)

// A Sink writes to one dataset.
type Sink struct {
	source             sink.Source
	dataset            cloud.Resource
	project, datasetID string
	pattern            string
	rename             replica.Rename
	fixedSchema        bool
	isReplica          bool
	maxStaleness       time.Duration

	api          *rest.Service
	client       *storage.BigQueryWriteClient
	connections  *puddle.Pool[*connection]
	targets      *layout.Cache[*target]
	refusalTimes refusalTimes
}

// Open returns a sink that connects when it is first used.
func Open(ctx context.Context, env sink.Env, config tideline.SinkConfig) (*Sink, error) {
	ids, err := cloud.ParseName("dataset", config.Dataset, "projects/P/datasets/D")
	if err != nil {
		return nil, err
	}
	s := &Sink{
		source:  env.Source,
		dataset: cloud.Resource{Kind: "BigQuery dataset", Name: config.Dataset, Role: "roles/bigquery.dataEditor"},
		project: ids[0], datasetID: ids[1], pattern: changelogPattern(config),
		rename: config.Rename, fixedSchema: config.FixedSchema,
		isReplica: isReplica(config), maxStaleness: cmp.Or(time.Duration(config.MaxStaleness), defaultStaleness),
	}
	s.targets = layout.NewCache(env.Source, s.setUp)
	var options []option.ClientOption
	if host := os.Getenv("BIGQUERY_EMULATOR_HOST"); host != "" {
		options = append(options, option.WithEndpoint("http://"+host+"/bigquery/v2/"), option.WithoutAuthentication())
	}
	ctx = context.WithoutCancel(ctx)
	s.api, err = rest.NewService(ctx, options...)
	if err != nil {
		return nil, s.dataset.NoClient(err)
	}
	s.client, err = storage.NewBigQueryWriteClient(ctx,
		append(cloud.Emulator("BIGQUERY_STORAGE_EMULATOR_HOST"), cloud.KeepAlive())...)
	if err != nil {
		return nil, s.dataset.NoClient(err)
	}
	s.connections, err = puddle.NewPool(&puddle.Config[*connection]{
		MaxSize:     maxConnections,
		Constructor: newConnection,
		Destructor:  func(c *connection) { c.close() },
	})
	return s, err
}

// Close implements [io.Closer].
func (s *Sink) Close() error {
	err := s.client.Close()
	s.connections.Close()
	return err
}

// Write implements [tideline.Sink]. It appends nothing if it can tell that a row
// or a table is unfit.
func (s *Sink) Write(ctx context.Context, changes []tideline.Change) error {
	changes, err := s.complete(ctx, changes)
	if err != nil {
		return err
	}
	tables, err := s.encode(ctx, changes)
	if err != nil || len(tables) == 0 {
		return err
	}
	var requests []appendBatch
	for _, table := range tables {
		for _, rows := range replica.Split(table.rows, batchBytes, func(r row) int {
			return len(r.bytes) + framingBytes
		}) {
			requests = append(requests, appendBatch{table.target, rows})
		}
	}
	var refusals sink.Refusals
	for len(requests) > 0 {
		n := sharingAConnection(requests)
		if err := refusals.Add(s.send(ctx, requests[:n])); err != nil {
			return err
		}
		requests = requests[n:]
	}
	return refusals.Err()
}

// encode returns the rows for each target, and names all the changes that it refuses.
func (s *Sink) encode(ctx context.Context, changes []tideline.Change) ([]*appendBatch, error) {
	var (
		tables   []*appendBatch
		byTarget = make(map[*target]*appendBatch)
		refusals []error
		unfit    = make(map[string]bool)
		slab     []byte
		now      = time.Now()
	)
	for i := range changes {
		change := &changes[i]
		to, err := s.targets.For(ctx, change)
		if err != nil {
			return nil, err
		}
		const metadataBytes = 256
		if size := metadataBytes + len(change.New); cap(slab) < size {
			slab = make([]byte, 0, max(size, min(slabBytes, size*len(changes))))
		}
		encoded, err := to.appendRow(slab, change, now)
		if err == nil && len(encoded) > to.maxRowBytes {
			err = sink.BadChange(nil, "a row of table %q is over BigQuery's 20 MB for a request; "+
				"exclude its large columns", change.Table)
		}
		if err != nil {
			refusals = append(refusals, sink.InChange(change.ID, err))
			if errors.Is(err, errNullElement) || errors.Is(err, errInexact) {
				unfit[change.Table] = true
			}
			continue
		}
		slab = encoded[len(encoded):]
		if byTarget[to] == nil {
			byTarget[to] = &appendBatch{target: to}
			tables = append(tables, byTarget[to])
		}
		byTarget[to].rows = append(byTarget[to].rows, row{change, encoded})
	}
	for table := range unfit {
		s.targets.Forget(table) // so that the retry sees a column that has been mended
	}
	return tables, errors.Join(refusals...)
}

// complete replaces each update that lacks its row as of its commit with the row as the
// source has it now, which it marks as read. The view would otherwise have NULL for all
// that it did not write, or a later row under the commit's time. A replica's old
// changes are replaced too: see [trustedAge].
func (s *Sink) complete(ctx context.Context, changes []tideline.Change) ([]tideline.Change, error) {
	trustedFrom := time.Now().Add(-trustedAge)
	needsRead := func(c tideline.Change) bool {
		return c.Partial || !c.FilledAt.IsZero() || s.isReplica && c.CommitTime.Before(trustedFrom)
	}
	if !slices.ContainsFunc(changes, needsRead) {
		return changes, nil
	}
	byTable, seen := make(map[string][]tideline.Change), make(map[replica.Digest]bool)
	for _, change := range changes {
		if id := replica.DigestOf(change.Table, change.Key.String()); needsRead(change) && !seen[id] {
			byTable[change.Table], seen[id] = append(byTable[change.Table], change), true
		}
	}
	whole := slices.DeleteFunc(slices.Clone(changes), needsRead)
	for table, updates := range byTable {
		keys := make([]tideline.Key, len(updates))
		for i := range updates {
			keys[i] = updates[i].Key
		}
		rows, err := s.source.ReadRows(ctx, table, keys)
		if err != nil {
			return nil, layout.Unreadable(err)
		}
		for i, row := range rows {
			row.ID = updates[i].ID // so that a refusal names a change of the write
			whole = append(whole, row)
		}
	}
	return whole, nil
}
