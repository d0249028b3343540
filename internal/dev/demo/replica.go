package main

import (
	"context"
	"fmt"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/tideline-cdc/tideline/internal/protocol"
)

const replicaFile = `source:
  database: %s
  stream: Everything
  snapshot: true
  heartbeatInterval: 1s
sink:
  type: spanner
  database: %s
sequencing: express
resumeDuration: 1s
failoverTimeout: 5s
`

const (
	existingOrders = 2000
	replicaPace    = 100 * time.Millisecond
)

type replicaStory struct {
	*stage
	watch
	shop    *shop
	replica *spanner.Client
}

func tellReplica(ctx context.Context, stage *stage) (err error) {
	s := &replicaStory{stage: stage}
	s.shop, err = openShop(ctx, stage)
	if err != nil {
		return err
	}
	s.replica, err = s.createDatabase(ctx, "replica")
	if err != nil {
		return err
	}
	if err := s.shop.stock(ctx, existingOrders); err != nil {
		return err
	}
	closeShop := s.shop.trade(ctx, replicaPace)
	defer closeShop()
	heading(fmt.Sprintf("Copying a shop with %d orders into an empty database", existingOrders))
	err = s.startPipeline(ctx, "orders", fmt.Sprintf(replicaFile, s.shop.db.DatabaseName(), s.replica.DatabaseName()))
	if err != nil {
		return err
	}
	s.header, s.columns = "shop orders  replica orders", s.progress
	s.follow(ctx, stage)

	heading("The snapshot is copied and the stream follows, while the shop sells")
	if err := s.untilCaughtUp(ctx, 5); err != nil {
		return err
	}
	heading("The only worker is killed with SIGKILL")
	s.worker.Kill()
	if err := s.until(ctx, 3, "some seconds have passed", func(protocol.Status) bool { return true }); err != nil {
		return err
	}
	heading("A new worker takes over, from the stored position")
	if err := s.startWorker(); err != nil {
		return err
	}
	if err := s.untilCaughtUp(ctx, 3); err != nil {
		return err
	}

	heading("Comparing the two databases row by row, while the shop still sells")
	if err := s.tideline(ctx, "verify", s.pipeline); err != nil {
		return fmt.Errorf("FAILED: %w", err)
	}
	if _, err := s.shop.ledger(); err != nil {
		return err
	}
	fmt.Println("\nPASSED: the replica matches the shop.")
	return nil
}

// untilCaughtUp waits for the replica to have all that is written by now.
func (s *replicaStory) untilCaughtUp(ctx context.Context, seconds int) error {
	target := s.shop.lastCommit()
	return s.until(ctx, seconds, "the replica catches up", func(status protocol.Status) bool {
		return len(status.Snapshot) == 0 && status.Watermark.After(target)
	})
}

func (s *replicaStory) progress(ctx context.Context, status protocol.Status) (string, error) {
	if _, err := s.shop.ledger(); err != nil {
		return "", err
	}
	// The replica is read first, so that it does not seem to be ahead.
	copied := countOrders(ctx, s.replica)
	line := fmt.Sprintf("%11s  %14s", countOrders(ctx, s.shop.db), copied)
	if len(status.Snapshot) > 0 {
		line += "  copying the snapshot"
	}
	return line, nil
}

// countOrders gives a dash for a database that does not have the table yet.
func countOrders(ctx context.Context, db *spanner.Client) string {
	var n int64
	rows := db.Single().Query(ctx, spanner.NewStatement("SELECT COUNT(*) FROM Orders"))
	if err := rows.Do(func(r *spanner.Row) error { return r.Columns(&n) }); err != nil {
		return "-"
	}
	return fmt.Sprint(n)
}
