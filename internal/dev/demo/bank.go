package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"cloud.google.com/go/spanner"
	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const bankFile = `source:
  database: %s
  stream: Everything
  start: %s
  heartbeatInterval: 1s
sink:
  type: spanner
  database: %s
sequencing: transaction
resumeDuration: 1s
`

// The replica has the same tables as the bank, foreign keys included.
var bankTables = []string{
	"CREATE TABLE Accounts (Id INT64 NOT NULL, Balance INT64) PRIMARY KEY (Id)",
	`CREATE TABLE Transfers (Id INT64 NOT NULL, Payer INT64, Payee INT64, Amount INT64,
		FOREIGN KEY (Payer) REFERENCES Accounts (Id), FOREIGN KEY (Payee) REFERENCES Accounts (Id)) PRIMARY KEY (Id)`,
}

const (
	accounts, openingBalance = 10, 1000
	transferPace, auditPace  = 50 * time.Millisecond, 30 * time.Millisecond
)

// A look is what one query sees of the replica.
type look struct {
	Accounts, Total, Transfers int64
	// Unexplained counts the accounts whose balance is not what their transfers add up to.
	Unexplained int64
}

var lookQuery = fmt.Sprintf(
	`SELECT COUNT(*) AS Accounts, IFNULL(SUM(Balance), 0) AS Total, (SELECT COUNT(*) FROM Transfers) AS Transfers,
	COUNTIF(Balance != %d + (SELECT IFNULL(SUM(IF(Payee = a.Id, Amount, 0) - IF(Payer = a.Id, Amount, 0)), 0)
		FROM Transfers)) AS Unexplained
	FROM Accounts a`, openingBalance)

func lookAt(ctx context.Context, db *spanner.Client) (l look, err error) {
	err = db.Single().Query(ctx, spanner.NewStatement(lookQuery)).Do(func(row *spanner.Row) error {
		return row.ToStruct(&l)
	})
	return l, err
}

// whole reports whether the bank ever looked like this. It began empty.
func (l look) whole() bool {
	return l == look{} || l.Accounts == accounts && l.Total == accounts*openingBalance && l.Unexplained == 0
}

type bankStory struct {
	*stage
	watch
	bank, replica *spanner.Client
	transfers     atomic.Int64

	mu          sync.Mutex
	seen        look
	looks, torn int
}

func tellBank(ctx context.Context, stage *stage) error {
	s := &bankStory{stage: stage}
	heading("Now whole transactions: a bank's replica must never show half a transfer")
	if err := s.open(ctx); err != nil {
		return err
	}
	s.header, s.columns = "transfers  in replica  its total  looks  torn", s.progress
	s.follow(ctx, stage)
	heading("Money moves between accounts, while an auditor adds up the replica")
	indent("A transfer changes three rows in two tables. " +
		"A look is torn if the total is off,\nor a balance does not match its transfers.\n\n")

	group, ctx := errgroup.WithContext(ctx)
	auditing, stopAuditing := context.WithCancel(ctx)
	defer stopAuditing()
	trading, stopTrading := context.WithCancel(ctx)
	defer stopTrading()
	group.Go(func() error { return s.audit(ctx, auditing) })
	group.Go(func() error {
		defer stopTrading()
		return s.until(ctx, 8, "transfers arrive", func(protocol.Status) bool { return s.latestLook().Transfers > 0 })
	})
	group.Go(func() error {
		defer stopAuditing()
		if err := s.trade(ctx, trading); err != nil {
			return err
		}
		heading("The bank closes")
		return s.until(ctx, 1, "the replica has every transfer", func(protocol.Status) bool {
			return s.latestLook().Transfers == s.transfers.Load()
		})
	})
	if err := group.Wait(); err != nil {
		return err
	}
	if s.torn > 0 {
		return fmt.Errorf("FAILED: %d of %d looks at the replica saw a state that the bank never had", s.torn, s.looks)
	}
	fmt.Printf("\nPASSED: all %d transfers arrived, and each of %d looks at the replica added up.\n",
		s.transfers.Load(), s.looks)
	return nil
}

func (s *bankStory) open(ctx context.Context) (err error) {
	s.bank, err = s.createDatabase(ctx,
		"bank", append([]string{"CREATE CHANGE STREAM Everything FOR ALL"}, bankTables...)...)
	if err != nil {
		return err
	}
	s.replica, err = s.createDatabase(ctx, "bank-replica", bankTables...)
	if err != nil {
		return err
	}
	var opening []*spanner.Mutation
	for id := range accounts {
		opening = append(opening, balance(id, openingBalance))
	}
	start, err := s.bank.Apply(ctx, opening)
	if err != nil {
		return err
	}
	return s.startPipeline(ctx, "bank",
		fmt.Sprintf(bankFile, s.bank.DatabaseName(), start.UTC().Format(time.RFC3339Nano), s.replica.DatabaseName()))
}

func balance(account, amount int) *spanner.Mutation {
	return spanner.InsertOrUpdate("Accounts", []string{"Id", "Balance"}, []any{account, amount})
}

// trade makes transfers while open lasts. Its end cancels no commit, whose
// outcome would then be unknown.
func (s *bankStory) trade(ctx, open context.Context) error {
	var gains [accounts]int
	for wait.Sleep(open, transferPace) == nil {
		pair, amount := rand.Perm(accounts), 1+rand.IntN(50)
		payer, payee := pair[0], pair[1]
		gains[payer], gains[payee] = gains[payer]-amount, gains[payee]+amount
		_, err := s.bank.Apply(ctx, []*spanner.Mutation{
			balance(payer, openingBalance+gains[payer]), balance(payee, openingBalance+gains[payee]),
			spanner.Insert("Transfers", []string{"Id", "Payer", "Payee", "Amount"},
				[]any{s.transfers.Load(), payer, payee, amount}),
		})
		if err != nil {
			return fmt.Errorf("write to the bank: %w", err)
		}
		s.transfers.Add(1)
	}
	return ctx.Err()
}

func (s *bankStory) audit(ctx, open context.Context) error {
	for wait.Sleep(open, auditPace) == nil {
		l, err := lookAt(ctx, s.replica)
		if err != nil {
			return fmt.Errorf("read the replica: %w", err)
		}
		s.mu.Lock()
		s.seen, s.looks = l, s.looks+1
		if !l.whole() {
			s.torn++
		}
		s.mu.Unlock()
	}
	return nil
}

func (s *bankStory) latestLook() look {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.seen
}

func (s *bankStory) progress(context.Context, protocol.Status) (string, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return fmt.Sprintf("%9d  %10d  %9d  %5d  %4d",
		s.transfers.Load(), s.seen.Transfers, s.seen.Total, s.looks, s.torn), nil
}
