package simulator_test

import (
	"encoding/base64"
	"maps"
	"slices"
	"strconv"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	sim "github.com/tideline-cdc/tideline/internal/dev/simulator"
)

func TestLongWorkloadHasQuietParentsAndNoPartitionOlderThanItsLife(t *testing.T) {
	const span = 72 * time.Hour
	for seed := range uint64(10) {
		w := sim.Long(sim.Config{Mutable: seed%2 == 0}, seed, span)
		if seed >= 8 {
			w.PartitionLife = 15 * time.Minute
		}
		tl := generate(t, w)
		require.WithinRange(t, tl.Last(), time.Now().Add(-span/10), time.Now(), "seed %d", seed)
		lastChange, depth := map[string]time.Time{}, map[string]int{}
		for _, c := range tl.Changes() {
			lastChange[c.Partition] = c.Commit
		}
		var quietParents int
		for _, p := range tl.Partitions() {
			for _, parent := range p.Parents {
				depth[p.Token] = max(depth[p.Token], depth[parent]+1)
			}
			end := p.End
			if end.IsZero() {
				end = tl.Last()
			} else if last, ok := lastChange[p.Token]; ok && end.Sub(last) >= w.Quiet {
				quietParents++
			}
			require.LessOrEqual(t, end.Sub(p.Start), w.PartitionLife+time.Microsecond, "seed %d", seed)
		}
		if seed >= 8 {
			require.Greater(t, slices.Max(slices.Collect(maps.Values(depth))), 250, "seed %d", seed)
		} else {
			require.Positive(t, quietParents, "seed %d", seed)
		}
	}
}

func TestSchemaChangesShowInLaterRecordsAndInTheRows(t *testing.T) {
	w := sim.Long(sim.Config{Capture: sim.NewRow}, 1, time.Hour)
	w.TableCount, w.SchemaChanges = 1, []sim.SchemaChange{sim.AddColumn, sim.DropColumn, sim.ChangeType}
	tl := generate(t, w)
	var shapes [][]string
	for _, c := range tl.Changes() {
		if c.Op != sim.Delete {
			shapes = append(shapes, slices.Sorted(maps.Keys(c.New)))
		}
	}
	require.Equal(
		t,
		[][]string{{"a", "b", "n", "tie"}, {"a", "b", "c", "n", "tie"}, {"a", "c", "n", "tie"}},
		slices.CompactFunc(shapes, slices.Equal),
	)
	for _, row := range tl.Rows("items") {
		require.Equal(t, []string{"a", "c", "id", "n", "tie"}, slices.Sorted(maps.Keys(row)))
		letters, err := base64.StdEncoding.DecodeString(row["a"].(string))
		require.NoError(t, err)
		require.Regexp(t, "^[a-z]{10}$", string(letters))
	}
	require.Contains(t, tl.DDL()[0], "`a` BYTES(MAX), `c` STRING(MAX))")
}

func TestBankKeepsItsTotalAndForeignKeyAfterEveryTransaction(t *testing.T) {
	var closed, spanning int
	for seed := range uint64(10) {
		tl := generate(
			t,
			sim.Workload{
				Config:   sim.Config{Mutable: seed%2 == 0},
				Seed:     seed,
				Bank:     true,
				Keys:     8,
				Backlog:  300,
				Ties:     0.3,
				Reshapes: 8,
			},
		)
		changes := tl.Changes()
		balances, payees := map[any]int{}, map[any]any{}
		for i, c := range changes {
			switch id := c.Keys["id"]; {
			case c.Table == "accounts" && c.Op == sim.Delete:
				delete(balances, id)
				closed++
			case c.Table == "accounts":
				balances[id], _ = strconv.Atoi(c.New["balance"].(string))
			case c.Op == sim.Delete:
				delete(payees, id)
			default:
				payees[id] = c.New["payee"]
			}
			if i+1 < len(changes) && changes[i+1].Transaction == c.Transaction {
				if changes[i+1].Partition != c.Partition {
					spanning++
				}
				continue
			}
			total := 0
			for _, balance := range balances {
				total += balance
			}
			require.Equal(t, sim.BankTotal, total, "seed %d, change %d", seed, i)
			for _, payee := range payees {
				require.Contains(t, balances, payee, "seed %d, change %d", seed, i)
			}
		}
	}
	require.Positive(t, min(closed, spanning))
}

func TestRecordsCountTheirTransactionsRecordsAndPartitions(t *testing.T) {
	eachForm(t, func(t *testing.T, config sim.Config) {
		tl := generate(t, sim.Workload{Config: config, Bank: true, Keys: 8, Backlog: 60, Reshapes: 2})
		claimed, found := map[string][2]string{}, map[string][2]int{}
		for _, records := range serve(t, tl).readAll(tl.At(0)) {
			for _, rec := range records {
				if rec.Kind == "data" {
					n := found[rec.Transaction]
					if n[0]++; rec.Last {
						n[1]++
					}
					claimed[rec.Transaction], found[rec.Transaction] = [2]string{
						rec.Records.String(),
						rec.Partitions.String(),
					}, n
				}
			}
		}
		require.NotEmpty(t, found)
		for id, n := range found {
			require.Equal(t, [2]string{strconv.Itoa(n[0]), strconv.Itoa(n[1])}, claimed[id])
		}
	})
}

func TestWriterKeepsTheTablesAndTheStreamInStep(t *testing.T) {
	writer, err := sim.NewWriter(sim.Workload{Bank: true, Keys: 6, Backlog: 30, Live: 60, Rate: 10_000, Reshapes: 8})
	require.NoError(t, err)
	tl := writer.Timeline()
	r := serve(t, tl)
	filled, err := writer.Fill(r.ctx, r.client)
	require.NoError(t, err)
	require.NoError(t, writer.Run(r.client, nil))

	var live int
	for _, records := range r.readAll(filled) {
		for _, rec := range records {
			if rec.Table != "accounts" || rec.Op == sim.Delete {
				continue
			}
			live++
			at := r.client.Single().WithTimestampBound(spanner.ReadTimestamp(rec.Commit))
			row, err := at.ReadRow(r.ctx, "accounts", spanner.Key{rec.Mods[0].Keys["id"]}, []string{"balance"})
			require.NoError(t, err)
			require.Equal(t, rec.Mods[0].New["balance"], row.ColumnValue(0).GetStringValue())
		}
	}
	require.Greater(t, live, 10)
}
