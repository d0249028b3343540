package backlog_test

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/audit"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/schema"
)

const tellersPause = 20 * time.Millisecond

// A replica points a bed at a new copy of the bank's tables, and returns its reader.
type replica func(b *testbed.Bed) func() (audit.Rows, error)

func inPostgres(ddl string) replica {
	return func(b *testbed.Bed) func() (audit.Rows, error) {
		server, err := devstack.StartPostgres(b.T.Context())
		require.NoError(b.T, err)
		b.T.Cleanup(server.Stop)
		db, err := pgxpool.New(b.T.Context(), server.URL)
		require.NoError(b.T, err)
		b.T.Cleanup(db.Close)
		_, err = db.Exec(b.T.Context(), ddl)
		require.NoError(b.T, err)
		b.Settings.Sink = tideline.SinkConfig{Type: "postgres", URL: server.URL}
		return func() (audit.Rows, error) { return audit.ReadPostgres(b.T.Context(), db, audit.BankTables...) }
	}
}

func inSpanner(b *testbed.Bed) func() (audit.Rows, error) {
	tables := simulator.New(simulator.Config{
		Tables: []*simulator.Table{simulator.Accounts, simulator.Transfers},
	}).DDL()[:2]
	name, err := b.Spanner.CreateDatabase(b.T.Context(), b.Name+"-target", schema.GoogleSQL, tables...)
	require.NoError(b.T, err)
	db, err := b.Spanner.Client(b.T.Context(), name)
	require.NoError(b.T, err)
	b.T.Cleanup(db.Close)
	b.Settings.Sink = tideline.SinkConfig{Type: "spanner", Database: name}
	return func() (audit.Rows, error) { return audit.ReadSpanner(b.T.Context(), db, audit.BankTables...) }
}

// A heldBank is three hours of transfers, splits and merges. Halfway, one account's
// partition stops just before a transfer whose other account is elsewhere.
type heldBank struct {
	*simulator.Timeline
	at      time.Time
	release func()
}

func startHeldBank(b *testbed.Bed, config simulator.Config) heldBank {
	tl, err := simulator.Generate(simulator.Workload{
		Config: config, Seed: 1, Bank: true, Keys: 10, Backlog: 300, Ties: 0.2, Reshapes: 6, Span: 3 * time.Hour,
	})
	require.NoError(b.T, err)
	accounts := slices.DeleteFunc(tl.Changes(), func(c simulator.Change) bool {
		return c.Table != simulator.Accounts.Name
	})
	i := len(accounts) / 2
	for accounts[i].Transaction != accounts[i+1].Transaction || accounts[i].Partition == accounts[i+1].Partition {
		i++
	}
	stream := b.Simulate(tl)
	stream.SetPastHeartbeats(time.Minute)
	bank := heldBank{tl, accounts[i].Commit, stream.Hold(accounts[i].Partition, accounts[i].Commit)}
	b.StartWorker()
	b.Start()
	return bank
}

// untilHeld waits until the pipeline has come as near to the hold as heartbeats take it.
func (bank heldBank) untilHeld(b *testbed.Bed) { b.UntilWatermarkPasses(bank.at.Add(-2 * time.Minute)) }

// requireTrueBooks ends a teller's watch over a replica that has caught up.
func requireTrueBooks(t *testing.T, teller *audit.Teller, read func() (audit.Rows, error), truth *simulator.Timeline) {
	require.NoError(t, teller.Stop())
	require.Empty(t, teller.Findings().Torn)
	require.Greater(t, teller.Findings().States, 1)
	rows, err := read()
	require.NoError(t, err)
	require.Equal(t, audit.Truth(truth, audit.BankTables...), rows)
}

func TestAReplicaIsAlwaysAStateThatTheBankHad(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		open   replica
		config simulator.Config
	}{
		"postgres": {inPostgres(audit.PostgresBank), simulator.Config{}},
		"spanner":  {inSpanner, simulator.Config{Mutable: true, LongSequences: true}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := testbed.New(t, tideline.SequencingTransaction)
			read := c.open(b)
			teller := audit.StartTeller(tellersPause, read)
			bank := startHeldBank(b, c.config)

			bank.untilHeld(b)
			b.Until("the teller has seen the first half", func() bool { return teller.Findings().States > 0 })
			bank.release()
			catchUp(b)
			requireTrueBooks(t, teller, read, bank.Timeline)
		})
	}
}

func TestTheTellerCatchesExpressTearingATransfer(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	b := testbed.New(t, tideline.SequencingExpress)
	teller := audit.StartTeller(tellersPause,
		inPostgres(audit.PostgresBank+"ALTER TABLE transfers DROP CONSTRAINT paid_to")(b))
	startHeldBank(b, simulator.Config{})
	b.Until("the teller sees books that the bank never had", func() bool { return len(teller.Findings().Torn) > 0 })
	require.NoError(t, teller.Stop())
}

func TestAWebhookGetsWholeTransactionsInCommitOrderOneRequestAtATime(t *testing.T) {
	t.Parallel()
	for _, sequencing := range []tideline.Sequencing{tideline.SequencingTransaction, tideline.SequencingExpress} {
		t.Run(string(sequencing), func(t *testing.T) {
			t.Parallel()
			b := testbed.New(t, sequencing)
			var mu sync.Mutex
			var requests [][]tideline.Change
			var overlaps atomic.Int32
			b.Sink.SetRule(func(_ context.Context, changes []tideline.Change) int {
				if !mu.TryLock() {
					overlaps.Add(1)
					mu.Lock()
				}
				defer mu.Unlock()
				requests = append(requests, changes)
				time.Sleep(20 * time.Millisecond) // a second request would come meanwhile
				return http.StatusOK
			})
			bank := startHeldBank(b, simulator.Config{Dialect: simulator.PostgreSQL})
			bank.untilHeld(b)
			bank.release()
			catchUp(b)

			b.RequireDeliveredOnce(bank.Timeline)
			mu.Lock()
			defer mu.Unlock()
			faults := audit.CheckTransactions(bank.Changes(), requests)
			if sequencing == tideline.SequencingExpress {
				require.Contains(t, strings.Join(faults, "\n"),
					"changes in a row", "the check catches a setting that tears")
				return
			}
			require.Empty(t, faults)
			require.Zero(t, overlaps.Load())
		})
	}
}

func TestAReplicaOfABankOnTheEmulatorKeepsItsBooksThroughAKill(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	b := testbed.New(t, tideline.SequencingTransaction)
	writer, err := simulator.NewWriter(simulator.Workload{Seed: 1, Bank: true, Keys: 10, Live: 1 << 20, Rate: 60})
	require.NoError(t, err)
	source := b.CreateSource(schema.GoogleSQL, writer.Timeline().DDL()...)
	read := inPostgres(audit.PostgresBank)(b)
	teller := audit.StartTeller(tellersPause, read)
	b.Settings.FailoverTimeout = tideline.Duration(3 * time.Second)
	worker := b.StartWorker()
	b.Start()

	stop, written := make(chan struct{}), make(chan error, 1)
	go func() { written <- writer.Run(source, stop) }()
	stopWriting := sync.OnceValue(func() error {
		close(stop)
		return <-written
	})
	defer func() { _ = stopWriting() }() // its error is checked below, unless the test has failed
	const statesBetween = 5
	b.Until("the replica follows", func() bool { return teller.Findings().States >= statesBetween })
	worker.Kill()
	seen := teller.Findings().States
	b.StartWorker()
	b.Until("the replica follows again", func() bool { return teller.Findings().States >= seen+statesBetween })
	require.NoError(t, stopWriting())

	b.UntilWatermarkPasses(writer.Timeline().Last())
	requireTrueBooks(t, teller, read, writer.Timeline())
}
