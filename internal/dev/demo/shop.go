package main

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/audit"
	"github.com/tideline-cdc/tideline/internal/wait"
)

var shopSchema = []string{
	"CREATE TABLE Products (Id INT64 NOT NULL, Name STRING(MAX), Sold INT64) PRIMARY KEY (Id)",
	"CREATE TABLE Orders (Id INT64 NOT NULL, Product INT64, Status STRING(MAX)) PRIMARY KEY (Id)",
	"CREATE CHANGE STREAM Everything FOR ALL",
}

// products are the hot rows: every order changes one of them.
var products = []string{"kettle", "teapot", "mug"}

const (
	// An order is shipped or cancelled this many orders after it was placed.
	shippingDelay = 3
	// One order in this many is cancelled, which deletes its row.
	cancelEvery = 5
)

// A shop writes to the source, and remembers what it wrote.
type shop struct {
	db     *spanner.Client
	orders int
	sold   map[int]int

	mu      sync.Mutex
	written []audit.Event
	err     error
}

func openShop(ctx context.Context, s *stage) (*shop, error) {
	db, err := s.createDatabase(ctx, "shop", shopSchema...)
	return &shop{db: db, sold: make(map[int]int)}, err
}

// stock writes the products, and a history of shipped orders.
func (s *shop) stock(ctx context.Context, orders int) error {
	var events []audit.Event
	for s.orders < orders {
		events = append(events, s.placeOrder("shipped"))
	}
	for i, name := range products {
		events = append(events, audit.Event{RowID: audit.RowID{Table: "Products", ID: i + 1}, Op: tideline.Insert,
			Values: map[string]string{"Name": name, "Sold": strconv.Itoa(s.sold[i+1])}})
	}
	const perCommit = 500 // the emulator is slow at larger ones
	for batch := range slices.Chunk(events, perCommit) {
		if err := s.commit(ctx, batch); err != nil {
			return err
		}
	}
	return nil
}

func (s *shop) product() int { return s.orders%len(products) + 1 }

func (s *shop) placeOrder(status string) audit.Event {
	s.orders++
	s.sold[s.product()]++
	return audit.Event{RowID: audit.RowID{Table: "Orders", ID: s.orders}, Op: tideline.Insert,
		Values: map[string]string{"Product": strconv.Itoa(s.product()), "Status": status}}
}

// sale is one transaction: a new order, its product's count, and the fate of
// an earlier order.
func (s *shop) sale() []audit.Event {
	events := []audit.Event{s.placeOrder("placed")}
	events = append(events, audit.Event{RowID: audit.RowID{Table: "Products", ID: s.product()}, Op: tideline.Update,
		Values: map[string]string{"Sold": strconv.Itoa(s.sold[s.product()])}})
	switch earlier := (audit.RowID{Table: "Orders", ID: s.orders - shippingDelay}); {
	case earlier.ID < 1:
		return events
	case earlier.ID%cancelEvery == 0:
		return append(events, audit.Event{RowID: earlier, Op: tideline.Delete})
	default:
		return append(events,
			audit.Event{RowID: earlier, Op: tideline.Update, Values: map[string]string{"Status": "shipped"}})
	}
}

// trade makes a sale at each interval, until closeShop is called.
func (s *shop) trade(ctx context.Context, interval time.Duration) (closeShop func()) {
	// Closing does not cancel a commit, whose outcome would then be unknown.
	open, closeDoors := context.WithCancel(ctx)
	var selling sync.WaitGroup
	selling.Go(func() {
		for wait.Sleep(open, interval) == nil && s.commit(ctx, s.sale()) == nil {
		}
	})
	return func() {
		closeDoors()
		selling.Wait()
	}
}

func (s *shop) commit(ctx context.Context, events []audit.Event) error {
	var mutations []*spanner.Mutation
	for _, e := range events {
		mutations = append(mutations, e.Mutation())
	}
	at, err := s.db.Apply(ctx, mutations)
	s.mu.Lock()
	defer s.mu.Unlock()
	if err != nil {
		s.err = fmt.Errorf("write to the shop: %w", err)
		return s.err
	}
	for _, e := range events {
		e.Commit = at
		s.written = append(s.written, e)
	}
	return nil
}

// ledger returns what was written, in commit order, and the error if a write failed.
func (s *shop) ledger() ([]audit.Event, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clip(s.written), s.err
}

// lastCommit needs the shop to be stocked.
func (s *shop) lastCommit() time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.written[len(s.written)-1].Commit
}
