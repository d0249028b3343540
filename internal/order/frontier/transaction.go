package frontier

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
	"unsafe"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// recordBytes is what keeping a record costs apart from its changes.
const recordBytes = 192

// heldBytes is the memory that a change takes until it is written. Its struct is in its
// record, its transaction and its write. Its values are there once, and again in the request.
func heldBytes(c *rowcodec.Change) int {
	const structs, keyPart = 3 * int(unsafe.Sizeof(*c)), int(unsafe.Sizeof(c.Key[0]))
	// The key's values are in the row's ID too.
	return structs + keyPart*len(c.Key) + len(c.ID) + 2*len(c.Row) + len(c.New) + len(c.Old) + c.Size()
}

type record struct {
	from    *Partition
	at      time.Time
	origin  tideline.Transaction
	changes []rowcodec.Change
	size    int
	held    int
}

// A Transaction is all that the stream has of one transaction.
type Transaction struct {
	ID         string
	CommitTime time.Time
	// Changes are in the order of their records' sequences, and the last has
	// Transaction.Last set. There are none if filters left none.
	Changes []rowcodec.Change
	// Size is the sum of the changes' sizes.
	Size int
	// Held is the memory that the transaction takes until it is written.
	Held int

	found, declared counts
}

type counts struct{ records, partitions int }

// Check compares what was found with the counts that Spanner put in the records.
// An error means that records were lost or repeated on the way, except where the
// counts cannot be relied on:
//
//   - at the commit time where reading resumed, if some of its records were skipped
//     as delivered. A start alone cuts no transaction, as it has one commit time;
//   - on a stream with an exclude option, since Spanner does not document whether
//     the counts are taken before those.
//
// A count that the records do not give is not compared.
func (t *Transaction) Check() error {
	want := counts{cmp.Or(t.declared.records, t.found.records), cmp.Or(t.declared.partitions, t.found.partitions)}
	if t.found == want {
		return nil
	}
	return fmt.Errorf("transaction %q at %s has %d records in %d partitions by Spanner's count, but %d in %d were read",
		t.ID, t.CommitTime.Format(time.RFC3339Nano), want.records, want.partitions, t.found.records, t.found.partitions)
}

// assemble appends the transactions of records that share a commit time, each
// partition's records being together and in its order. It reorders records.
//
// Transactions go by ID, with one exception. Two that write different columns of
// a row can share a commit time, and where the stream captures whole rows, only
// the later one has both writes. Such a pair keeps its partition's order.
func assemble(to []Transaction, records []record) []Transaction {
	if !slices.ContainsFunc(records, func(r record) bool { return r.origin.ID != records[0].origin.ID }) {
		return append(to, join(records))
	}
	before := predecessors(records)
	byID := make(map[string][]record)
	var ids []string
	for _, r := range records {
		if byID[r.origin.ID] == nil {
			ids = append(ids, r.origin.ID)
		}
		byID[r.origin.ID] = append(byID[r.origin.ID], r)
	}
	var place func(id string)
	place = func(id string) {
		own, waiting := byID[id]
		if !waiting {
			return
		}
		delete(byID, id)
		slices.Sort(before[id])
		for _, earlier := range before[id] {
			place(earlier)
		}
		to = append(to, join(own))
	}
	slices.Sort(ids)
	for _, id := range ids {
		place(id)
	}
	return to
}

// predecessors returns, by ID, the transactions that changed one of its rows just before.
func predecessors(records []record) map[string][]string {
	before, last := make(map[string][]string), make(map[rowcodec.RowID]*record)
	for i := range records {
		r := &records[i]
		for j := range r.changes {
			row := r.changes[j].Row
			if earlier := last[row]; earlier != nil && earlier.from == r.from && earlier.origin.ID != r.origin.ID {
				before[r.origin.ID] = append(before[r.origin.ID], earlier.origin.ID)
			}
			last[row] = r
		}
	}
	return before
}

// join makes one transaction of its records, each partition's being together.
func join(records []record) Transaction {
	first := &records[0]
	t := Transaction{
		ID: first.origin.ID, CommitTime: first.at, Changes: first.changes,
		found: counts{records: len(records)}, declared: counts{first.origin.Records, first.origin.Partitions},
	}
	changes := 0
	for i := range records {
		if i == 0 || records[i].from != records[i-1].from {
			t.found.partitions++
		}
		t.Size += records[i].size
		t.Held += records[i].held
		changes += len(records[i].changes)
	}
	if len(records) > 1 {
		slices.SortStableFunc(records, func(a, b record) int {
			return strings.Compare(a.origin.Sequence, b.origin.Sequence)
		})
		t.Changes = make([]rowcodec.Change, 0, changes)
		for i := range records {
			t.Changes = append(t.Changes, records[i].changes...)
		}
	}
	if changes > 0 {
		t.Changes[changes-1].Transaction.Last = true
	}
	return t
}
