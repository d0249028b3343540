package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/tideline-cdc/tideline/internal/dev/audit"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// tellerPause is between two looks at the books.
const tellerPause = 200 * time.Millisecond

// A check holds the pipelines to one promise. If they keep it, run says what it saw.
type check struct {
	name string
	run  func(context.Context) (string, error)
}

// checks are in the order in which they run. The replicas are read after the
// crash, which they must have come through, and verify is last since it damages the copy.
func (t *trial) checks() []check {
	checks := []check{
		{"order", t.checkOrder},
		{"crash", t.checkCrash},
		{"snapshot", t.checkSnapshot},
		{"transactions", t.checkTransactions},
	}
	if t.bigQuery.Type != "" {
		checks = append(checks, check{"bigquery", t.checkBigQuery}, check{"upserts", t.checkUpserts})
	}
	if t.kafka.Type != "" {
		checks = append(checks, check{"kafka", t.checkKafka})
	}
	return append(checks, check{"verify", t.checkVerify})
}

func (t *trial) checkOrder(ctx context.Context) (string, error) {
	if _, err := t.rushToWebhooks(ctx); err != nil {
		return "", err
	}
	return fmt.Sprintf("%d changes arrived, each row's in commit order, under all three sequencings",
		len(t.bank.ledger())), nil
}

// rushToWebhooks makes transfers, and then holds each webhook to the whole ledger.
func (t *trial) rushToWebhooks(ctx context.Context) (repeats int, err error) {
	if err := t.bank.rush(ctx); err != nil {
		return 0, err
	}
	if err := t.awaitDelivery(ctx, t.pipelines.webhooks()...); err != nil {
		return 0, err
	}
	var faults []error
	for _, p := range t.pipelines.webhooks() {
		repeated, err := judgeChanges(t.bank.ledger(), slices.Concat(p.receiver.writes()...))
		if err != nil {
			faults = append(faults, fmt.Errorf("under %s, %w", p.Sequencing, err))
		}
		repeats += repeated
	}
	return repeats, errors.Join(faults...)
}

// checkCrash kills, for each webhook, the worker that is in the middle of a write
// to it. The webhook forgets that write, so another worker has to make it again.
func (t *trial) checkCrash(ctx context.Context) (string, error) {
	webhooks := t.pipelines.webhooks()
	struck := make(chan error, len(webhooks))
	for _, p := range webhooks {
		p.receiver.ambushNext(func(worker string) { struck <- t.workers.crash(worker) })
	}
	err := t.bank.tradeDuring(ctx, func(ctx context.Context) error {
		for range webhooks {
			select {
			case err := <-struck:
				if err != nil {
					return err
				}
			case <-ctx.Done():
				return fmt.Errorf("%w waiting for a write to interrupt", context.Cause(ctx))
			}
		}
		return nil
	})
	if err != nil {
		return "", err
	}
	repeats, err := t.rushToWebhooks(ctx)
	return fmt.Sprintf("kill -9 hit %d writes, on %d of the workers; all %d changes arrived in order (repeats: %d)",
		len(webhooks), t.workers.crashes(), len(t.bank.ledger()), repeats), err
}

func (t *trial) checkSnapshot(ctx context.Context) (string, error) {
	rows, err := t.compareReplica(ctx, t.pipelines.copy, copyRole, allTables)
	return fmt.Sprintf("a copy that began while the bank was open has the same %d rows", rows), err
}

// compareReplica reads both databases itself, and returns the number of the bank's rows.
func (t *trial) compareReplica(ctx context.Context, p *pipeline, role string, tables []string) (int, error) {
	if err := t.awaitDelivery(ctx, p); err != nil {
		return 0, err
	}
	replica, err := t.open(ctx, role)
	if err != nil {
		return 0, err
	}
	got, err := audit.ReadSpanner(ctx, replica.Client, tables...)
	if err != nil {
		return 0, fmt.Errorf("read the replica: %w", err)
	}
	return compareWithBank(ctx, t.bank.db, tables, got)
}

func compareWithBank(ctx context.Context, bank *spanner.Client, tables []string, got audit.Rows) (int, error) {
	want, err := audit.ReadSpanner(ctx, bank, tables...)
	if err != nil {
		return 0, fmt.Errorf("read the bank: %w", err)
	}
	return len(want), judgeRows(want, got)
}

// startTeller has the books added up again and again, from before their first row.
func (t *trial) startTeller(ctx context.Context) error {
	books, err := t.open(ctx, booksRole)
	if err != nil {
		return err
	}
	t.teller = audit.StartTeller(tellerPause, func() (audit.Rows, error) {
		ctx, cancel := uninterrupted(ctx) // it outlasts the step that starts it
		defer cancel()
		return audit.ReadSpanner(ctx, books.Client, audit.BankTables...)
	})
	return nil
}

func (t *trial) checkTransactions(ctx context.Context) (string, error) {
	defer t.retire(ctx, append(t.pipelines.webhooks(), t.pipelines.books)...)
	if err := t.awaitDelivery(ctx, t.pipelines.transaction); err != nil {
		return "", err
	}
	transactions, writesErr := judgeTransactions(t.bank.ledger(), t.pipelines.transaction.receiver.writes())
	_, rowsErr := t.compareReplica(ctx, t.pipelines.books, booksRole, audit.BankTables)
	if err := t.teller.Stop(); err != nil {
		return "", fmt.Errorf("read the replica: %w", err)
	}
	seen := t.teller.Findings()
	return fmt.Sprintf("%d arrived whole and in order; a replica with a foreign key added up in all %d states seen",
		transactions, seen.States), errors.Join(writesErr, rowsErr, judgeStates(seen))
}

func (t *trial) checkBigQuery(ctx context.Context) (string, error) {
	if err := t.deliverBacklog(ctx, t.pipelines.bigQuery); err != nil {
		return "", err
	}
	logged, err := t.dataset.read(ctx, changelogSuffix)
	if err != nil {
		return "", err
	}
	if err := audit.CheckEvents(t.bank.ledger(), logged).Err(); err != nil {
		return "", fmt.Errorf("in the changelogs, %w", err)
	}
	viewed, err := t.dataset.read(ctx, viewSuffix)
	if err != nil {
		return "", err
	}
	latest, err := rowsOf(viewed)
	if err != nil {
		return "", err
	}
	rows, err := compareWithBank(ctx, t.bank.db, audit.BankTables, latest)
	if err != nil {
		return "", fmt.Errorf("in the views, %w", err)
	}
	return fmt.Sprintf("the changelogs have all %d changes, and the views the bank's %d rows",
		len(t.bank.ledger()), rows), nil
}

func (t *trial) checkUpserts(ctx context.Context) (string, error) {
	if err := t.deliverBacklog(ctx, t.pipelines.bigQueryReplica); err != nil {
		return "", err
	}
	if err := wait.Sleep(ctx, 2*replicaStaleness); err != nil {
		return "", err
	}
	kept, err := t.dataset.read(ctx, "")
	if err != nil {
		return "", err
	}
	current, err := rowsOf(kept)
	if err != nil {
		return "", err
	}
	rows, err := compareWithBank(ctx, t.bank.db, audit.BankTables, current)
	return fmt.Sprintf("a replica in BigQuery has the bank's %d rows", rows), err
}

func (t *trial) checkKafka(ctx context.Context) (string, error) {
	if err := t.deliverBacklog(ctx, t.pipelines.kafka); err != nil {
		return "", err
	}
	changes, err := t.cluster.read(ctx)
	if err != nil {
		return "", fmt.Errorf("read the topic: %w", err)
	}
	repeats, err := judgeChanges(t.bank.ledger(), changes)
	return fmt.Sprintf("the topic has all %d changes, each row's in commit order (repeats: %d)",
		len(t.bank.ledger()), repeats), err
}

// checkVerify wants no finding of a good copy, even while the bank is open, and
// exactly the planted ones of a damaged copy.
func (t *trial) checkVerify(ctx context.Context) (string, error) {
	verify := func(ctx context.Context) ([]byte, error) {
		return t.tideline(ctx, "verify", t.pipelines.copy.Name, "--json")
	}
	err := t.bank.tradeDuring(ctx, func(ctx context.Context) error {
		output, exit := verify(ctx)
		return judgeVerify(nil, output, exit)
	})
	if err != nil {
		return "", err
	}
	replica, err := t.open(ctx, copyRole)
	if err != nil {
		return "", err
	}
	planted := []string{
		`missing archive {"id":"1"}`,
		`differing archive {"id":"2"} note`,
		`extra archive {"id":"-1"}`,
	}
	_, err = replica.Apply(ctx, []*spanner.Mutation{
		spanner.Delete(archiveTable, spanner.Key{1}),
		spanner.UpdateMap(archiveTable, map[string]any{"id": 2, "note": "planted"}),
		spanner.InsertMap(archiveTable, map[string]any{"id": -1}),
	})
	if err != nil {
		return "", fmt.Errorf("damage the copy: %w", err)
	}
	output, exit := verify(ctx)
	return "it passed the copy, and then found the missing, the differing and the extra row that were planted",
		judgeVerify(planted, output, exit)
}
