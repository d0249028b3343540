package conformance

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
)

const (
	pgBankTotal = 1000

	// Every account has one card, which refers to it, and a number that no other has.
	pgBankTables = `
CREATE TABLE "Accounts" ("Id" bigint PRIMARY KEY, "Balance" bigint NOT NULL CHECK ("Balance" >= 0),
  "Number" varchar(6) NOT NULL UNIQUE);
CREATE TABLE "Cards" ("Id" bigint PRIMARY KEY, "Account" bigint NOT NULL UNIQUE REFERENCES "Accounts" %s)`

	pgBankAudit = `
SELECT coalesce(sum(a."Balance"), 0)::bigint, count(*) FILTER (WHERE a."Id" IS NULL OR c."Id" IS NULL)
FROM "Accounts" a FULL JOIN "Cards" c ON c."Account" = a."Id"`
)

var (
	pgAccounts = tableOf("Accounts", 1, "Id", "INT64", "Balance", "INT64", "Number", "STRING")
	pgCards    = tableOf("Cards", 1, "Id", "INT64", "Account", "INT64")
)

type pgAccount struct{ balance, number, card int }

// A pgBank is a source whose every transaction keeps the total and the constraints.
type pgBank struct {
	random       *rand.Rand
	accounts     map[int]*pgAccount
	tick, lastID int
	changes      []tideline.Change
}

func (b *pgBank) record(table schema.Table, op tideline.Op, id int, values string, args ...any) {
	change := changeOf(table, op, userKey(id), b.tick, fmt.Sprintf(values, args...))
	change.Partial = op == tideline.Update
	b.changes = append(b.changes, change)
}

func (b *pgBank) open(balance, number int) {
	b.lastID++
	b.accounts[b.lastID] = &pgAccount{balance, number, b.lastID}
	b.record(pgAccounts, tideline.Insert, b.lastID, `{"Balance":"%d","Number":"%d"}`, balance, number)
	b.record(pgCards, tideline.Insert, b.lastID, `{"Account":"%d"}`, b.lastID)
}

// transact returns the changes of one more transaction, in any order.
func (b *pgBank) transact() []tideline.Change {
	b.tick, b.changes = b.tick+1, nil
	ids := slices.Sorted(maps.Keys(b.accounts))
	b.random.Shuffle(len(ids), func(i, j int) { ids[i], ids[j] = ids[j], ids[i] })
	x, y := b.accounts[ids[0]], b.accounts[ids[1]]
	switch b.random.IntN(5) {
	case 0: // an account moves to a new ID, with its number
		delete(b.accounts, ids[0])
		b.record(pgAccounts, tideline.Delete, ids[0], "")
		b.record(pgCards, tideline.Delete, x.card, "")
		b.open(x.balance, x.number)
	case 1: // the same, and its card follows it
		b.lastID++
		b.accounts[b.lastID] = x
		delete(b.accounts, ids[0])
		b.record(pgAccounts, tideline.Delete, ids[0], "")
		b.record(pgAccounts, tideline.Insert, b.lastID, `{"Balance":"%d","Number":"%d"}`, x.balance, x.number)
		b.record(pgCards, tideline.Update, x.card, `{"Account":"%d"}`, b.lastID)
	case 2: // two swap their numbers and their cards
		x.number, y.number, x.card, y.card = y.number, x.number, y.card, x.card
		b.record(pgAccounts, tideline.Update, ids[0], `{"Number":"%d"}`, x.number)
		b.record(pgAccounts, tideline.Insert, ids[1], `{"Balance":"%d","Number":"%d"}`, y.balance, y.number)
		b.record(pgCards, tideline.Update, x.card, `{"Account":"%d"}`, ids[0])
		b.record(pgCards, tideline.Insert, y.card, `{"Account":"%d"}`, ids[1])
	default:
		amount := b.random.IntN(x.balance + 1)
		x.balance, y.balance = x.balance-amount, y.balance+amount
		b.record(pgAccounts, tideline.Update, ids[0], `{"Balance":"%d"}`, x.balance)
		b.record(pgAccounts, tideline.Update, ids[1], `{"Balance":"%d"}`, y.balance)
	}
	b.random.Shuffle(len(b.changes), func(i, j int) { b.changes[i], b.changes[j] = b.changes[j], b.changes[i] })
	return b.changes
}

func (b *pgBank) String() (rows string) {
	for _, id := range slices.Sorted(maps.Keys(b.accounts)) {
		rows += fmt.Sprintf(",%d %d %d %d", id, b.accounts[id].balance, b.accounts[id].number, b.accounts[id].card)
	}
	return rows[1:]
}

// keepsBank writes a bank's transactions, while a worker that was thought dead
// repeats old writes and a reader audits the replica.
func keepsBank(onDelete string) func(*fixture) {
	return func(f *fixture) {
		const accounts, writes = 40, 25
		seed := uint64(time.Now().UnixNano())
		f.Log("seed", seed)
		f.source.links = []schema.Link{{Child: "Cards", Columns: []string{"Account"}, Parent: "Accounts"}}
		f.transactional(fmt.Sprintf(pgBankTables, onDelete), pgAccounts, pgCards)
		bank := &pgBank{random: rand.New(rand.NewPCG(seed, 0)), accounts: make(map[int]*pgAccount)}
		for number := range accounts {
			bank.open(pgBankTotal/accounts, number)
		}
		slices.Reverse(bank.changes)
		f.write(bank.changes...)
		stop := f.auditBank()
		zombie, history := f.open(), [][]tideline.Change{bank.changes}
		for range writes {
			var changes []tideline.Change
			for range 1 + bank.random.IntN(8) {
				changes = append(changes, bank.transact()...)
			}
			// The repeat is of an old write, of this one, or of the last with this one.
			history = append(history, changes)
			repeat := history[bank.random.IntN(len(history))]
			if bank.random.IntN(2) == 0 {
				repeat = slices.Concat(history[len(history)-2:]...)
			}
			var racing errgroup.Group
			racing.Go(func() error { return zombie.Write(f.ctx, repeat) })
			f.write(changes...)
			require.NoError(f, racing.Wait())
			require.Equal(f, bank.String(), f.queryText(`SELECT concat_ws(' ', a."Id", a."Balance", a."Number", c."Id")
				FROM "Accounts" a JOIN "Cards" c ON c."Account" = a."Id" ORDER BY a."Id"`))
		}
		require.NoError(f, stop())
	}
}

// auditBank looks at the replica until stop is called, and at least once.
func (f *fixture) auditBank() (stop func() error) {
	conn := f.postgres(f.id)
	looking, cancel := context.WithCancel(f.ctx)
	var audit errgroup.Group
	audit.Go(func() error {
		for more := true; more; more = looking.Err() == nil {
			var total, unpaired int
			if err := conn.QueryRow(f.ctx, pgBankAudit).Scan(&total, &unpaired); err != nil {
				return err
			}
			if total != pgBankTotal || unpaired > 0 {
				return fmt.Errorf("the reader saw a total of %d, and %d cards or accounts alone", total, unpaired)
			}
			time.Sleep(time.Millisecond)
		}
		return nil
	})
	stop = func() error { cancel(); return audit.Wait() }
	f.Cleanup(func() { _ = stop() })
	return stop
}
