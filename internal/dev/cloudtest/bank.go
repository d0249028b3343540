package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"time"

	"cloud.google.com/go/spanner"
	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/audit"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/spannerdb"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	accountsTable, transfersTable = "accounts", "transfers"
	// archiveTable is filled before the stream exists, so only a snapshot can deliver it.
	archiveTable = "archive"
	streamName   = "changes"
)

var (
	allTables  = []string{accountsTable, transfersTable, archiveTable}
	bankTables = []string{
		"CREATE TABLE accounts (id INT64 NOT NULL, balance INT64) PRIMARY KEY (id)",
		`CREATE TABLE transfers (id INT64 NOT NULL, payee INT64, amount INT64,
			FOREIGN KEY (payee) REFERENCES accounts (id)) PRIMARY KEY (id)`,
		`CREATE TABLE archive (id INT64 NOT NULL, note STRING(MAX), amount NUMERIC, rate FLOAT64, settled BOOL,
			booked TIMESTAMP, scan BYTES(MAX), tags ARRAY<STRING(MAX)>) PRIMARY KEY (id)`,
	}
	// BigQuery's changelog needs whole rows.
	bankStream = []string{"CREATE CHANGE STREAM " + streamName + " FOR ALL OPTIONS (value_capture_type = 'NEW_ROW')"}
)

const (
	// accounts are few, so that each changes often and has an order to lose.
	accounts    = 10
	archiveRows = 500
	// One transfer in forgetEvery is deleted by the next.
	forgetEvery = 4
	// rushTransfers are made without a pause.
	rushTransfers = 15
	// While something is awaited, the pause between transfers grows from the first
	// of these to the second. A wait of minutes then costs little.
	firstPause, lastPause = 100 * time.Millisecond, 2 * time.Second
)

// A bank moves money between accounts in the source, one transaction at a time,
// and remembers each change with its commit time.
type bank struct {
	db *spanner.Client
	// opened is the time of the first change in the stream.
	opened    time.Time
	balances  [accounts]int
	transfers int

	mu      sync.Mutex
	written []audit.Event
}

func openBank(ctx context.Context, db *spanner.Client) (*bank, error) {
	var archive []*spanner.Mutation
	for id := range archiveRows {
		archive = append(archive, spanner.InsertMap(archiveTable, map[string]any{
			"id": id, "note": fmt.Sprintf("caf\u00e9 \"%d\"\n", id), "amount": fmt.Sprintf("%d.000000001", id),
			"rate": float64(id) / 7, "settled": id%2 == 0, "booked": time.Unix(int64(id), 123456789),
			"scan": []byte{0, 0xff, byte(id)}, "tags": []string{"", strconv.Itoa(id)},
		}))
	}
	if _, err := db.Apply(ctx, archive); err != nil {
		return nil, fmt.Errorf("write to the bank: %w", err)
	}
	if err := spannerdb.UpdateDDL(ctx, db.DatabaseName(), bankStream); err != nil {
		return nil, fmt.Errorf("create the bank's change stream: %w", err)
	}
	b := &bank{db: db}
	var opening []audit.Event
	for id := range accounts {
		opening = append(opening, b.credit(tideline.Insert, id, simulator.BankTotal/accounts))
	}
	if err := b.commit(ctx, opening); err != nil {
		return nil, err
	}
	b.opened = b.lastCommit()
	return b, nil
}

func (b *bank) credit(op tideline.Op, account, amount int) audit.Event {
	b.balances[account] += amount
	return audit.Event{
		RowID: audit.RowID{Table: accountsTable, ID: account}, Op: op,
		Values: map[string]string{"balance": strconv.Itoa(b.balances[account])},
	}
}

// transfer changes three or four rows in two tables. Any part of it alone breaks the books.
func (b *bank) transfer(ctx context.Context) error {
	pair, amount := rand.Perm(accounts), 1+rand.IntN(100)
	payer, payee := pair[0], pair[1]
	b.transfers++
	events := []audit.Event{b.credit(tideline.Update, payer, -amount), b.credit(tideline.Update, payee, amount), {
		RowID: audit.RowID{Table: transfersTable, ID: b.transfers}, Op: tideline.Insert,
		Values: map[string]string{"payee": strconv.Itoa(payee), "amount": strconv.Itoa(amount)},
	}}
	if previous := b.transfers - 1; previous > 0 && previous%forgetEvery == 0 {
		events = append(events,
			audit.Event{RowID: audit.RowID{Table: transfersTable, ID: previous}, Op: tideline.Delete})
	}
	return b.commit(ctx, events)
}

func (b *bank) commit(ctx context.Context, events []audit.Event) error {
	var mutations []*spanner.Mutation
	for _, event := range events {
		mutations = append(mutations, event.Mutation())
	}
	// A commit that is cut short has an unknown outcome, which would spoil the later checks.
	ctx, cancel := uninterrupted(ctx)
	defer cancel()
	at, err := b.db.Apply(ctx, mutations)
	if err != nil {
		return fmt.Errorf("write to the bank: %w", err)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, event := range events {
		event.Commit = at
		b.written = append(b.written, event)
	}
	return nil
}

// rush makes transfers as fast as Spanner takes them.
func (b *bank) rush(ctx context.Context) error {
	for range rushTransfers {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err := b.transfer(ctx); err != nil {
			return err
		}
	}
	return nil
}

// tradeDuring makes transfers until the work is done.
func (b *bank) tradeDuring(ctx context.Context, work func(context.Context) error) error {
	group, ctx := errgroup.WithContext(ctx)
	open, closeDoors := context.WithCancel(ctx)
	group.Go(func() error {
		defer closeDoors()
		return work(ctx)
	})
	group.Go(func() error {
		for pause := firstPause; open.Err() == nil; pause = min(pause+pause/3, lastPause) {
			if err := b.transfer(ctx); err != nil {
				return err
			}
			_ = wait.Sleep(open, pause) // the loop's condition sees why it ended
		}
		return nil
	})
	return group.Wait()
}

// ledger returns every change since the opening, in commit order.
func (b *bank) ledger() []audit.Event {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clip(b.written)
}

func (b *bank) lastCommit() time.Time {
	written := b.ledger()
	return written[len(written)-1].Commit
}
