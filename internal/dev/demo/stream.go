package main

import (
	"context"
	"fmt"
	"net/http/httptest"
	"time"

	"github.com/tideline-cdc/tideline/internal/dev/audit"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

const streamFile = `source:
  database: %s
  stream: Everything
  start: %s
  heartbeatInterval: 1s
sink:
  type: webhook
  url: %s
resumeDuration: 1s
`

// streamPace is well within what a local Temporal server does with a workflow
// for each changed row.
const streamPace = 400 * time.Millisecond

type streamStory struct {
	*stage
	watch
	shop *shop
	sink receiver
}

func tellStream(ctx context.Context, stage *stage) (err error) {
	s := &streamStory{stage: stage}
	s.shop, err = openShop(ctx, stage)
	if err != nil {
		return err
	}
	if err := s.shop.stock(ctx, 0); err != nil {
		return err
	}
	webhook := httptest.NewServer(&s.sink)
	s.atEnd(func() {
		s.worker.Kill() // or Close waits for its requests
		webhook.Close()
	})
	heading("Starting a pipeline from a shop's database to a webhook")
	start := s.shop.lastCommit().UTC().Format(time.RFC3339Nano)
	err = s.startPipeline(ctx, "orders", fmt.Sprintf(streamFile, s.shop.db.DatabaseName(), start, webhook.URL))
	if err != nil {
		return err
	}
	s.header, s.columns = "written  delivered  held  latest delivery", s.progress
	s.follow(ctx, stage)
	closeShop := s.shop.trade(ctx, streamPace)
	defer closeShop()

	heading("Changes flow, while the stream's partitions split and merge")
	indent("Each sale changes one of three hot rows. " +
		"Everything committed before the\nwatermark has been delivered.\n\n")
	err = s.until(ctx, 6, "changes flow", func(status protocol.Status) bool {
		return status.Watermark.After(s.firstSale())
	})
	if err != nil {
		return err
	}
	if err := s.holdOneRow(ctx); err != nil {
		return err
	}

	heading("The webhook takes the row again, and the shop closes")
	closeShop()
	err = s.until(ctx, 1, "the watermark passes the last write", func(status protocol.Status) bool {
		return status.Watermark.After(s.shop.lastCommit())
	})
	if err != nil {
		return err
	}
	return s.conclude()
}

// firstSale is the present until there has been a sale.
func (s *streamStory) firstSale() time.Time {
	if written, _ := s.shop.ledger(); len(written) > len(products) { // progress reports the error
		return written[len(products)].Commit
	}
	return time.Now()
}

func (s *streamStory) holdOneRow(ctx context.Context) error {
	sick := audit.RowID{Table: "Products", ID: 1}
	heading("The webhook refuses one row, " + sick.String())
	indent("Its changes wait in order, and so does the watermark. Other rows pass.\n\n")
	s.sink.refuse(sick)
	var held protocol.HeldKey
	err := s.until(ctx, 6, "the row is held while later changes pass", func(status protocol.Status) bool {
		delivered := s.sink.delivered()
		if len(status.Held) == 0 || len(delivered) == 0 {
			return false
		}
		held = status.Held[0]
		return held.Queued > 1 && delivered[len(delivered)-1].Commit.After(held.Oldest)
	})
	if err != nil {
		return err
	}
	fmt.Println()
	if err := s.tideline(ctx, "keys", s.pipeline); err != nil {
		return err
	}
	s.sink.refuse(audit.RowID{})
	// This only cuts the back-off short, and the workflow may have closed by now.
	_ = s.client.SignalWorkflow(ctx, held.WorkflowID, "", protocol.SignalRetry, nil)
	return nil
}

func (s *streamStory) progress(_ context.Context, status protocol.Status) (string, error) {
	written, err := s.shop.ledger()
	delivered, latest := s.sink.delivered(), ""
	if len(delivered) > 0 {
		latest = delivered[len(delivered)-1].String()
	}
	var held int64
	for _, key := range status.Held {
		held += key.Queued
	}
	return fmt.Sprintf("%7d  %9d  %4d  %s", len(written), len(delivered), held, latest), err
}

func (s *streamStory) conclude() error {
	written, err := s.shop.ledger()
	if err != nil {
		return err
	}
	v := audit.CheckEvents(written, s.sink.delivered())
	heading("Checking what the webhook got against what the shop wrote")
	partitions := s.status().Partitions
	fmt.Printf("  written    %d changes, read from %d partitions\n",
		len(written), partitions.Finished+int64(partitions.Running))
	fmt.Printf("  lost       %d\n  reordered  %d\n  repeated   %d\n", len(v.Lost), len(v.Reordered), v.Repeats)
	if err := v.Err(); err != nil {
		return fmt.Errorf("FAILED: %w", err)
	}
	fmt.Println("\nPASSED: every change arrived, and each row's in commit order.")
	return nil
}
