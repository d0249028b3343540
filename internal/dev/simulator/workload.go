package simulator

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"
)

// A Workload describes a generated timeline. Equal workloads give equal
// timelines, except that live changes, and a default Start, follow the clock.
//
// Its tables are "items", "items2" and so on, with the columns id (INT64, the
// key), n and tie (INT64), and a and b (STRING). An insert or update writes its
// Change.Counter to n. If it ties with the key's previous change it must touch
// other columns, and writes the counter to tie; [CounterOf] reads either.
type Workload struct {
	Config
	Seed       uint64
	Partitions int // at the start; default 4
	TableCount int // default 1

	Backlog int           // number of changes that are already committed
	Span    time.Duration // that they cover from Start; default a minute, ending about now
	Live    int           // number of changes that follow
	Rate    float64       // of live changes, a second
	Lead    time.Duration // from the end of generating to the first live change

	// Keys is the number of keys in each table, which are inserted, partly
	// updated and deleted. With 0, all changes but the hot keys' insert new rows.
	Keys       int
	HotKeys    int     // default 1
	HotShare   float64 // of changes that go to the hot keys
	ValueBytes int     // in a whole row; default 20

	MaxTransaction int     // most changes in a transaction; default 1
	Ties           float64 // share of transactions that try to take the previous timestamp

	// Reshapes is the number of splits and merges, and in a mutable stream also
	// moves and swaps, spread evenly among the changes. A split or merge makes
	// 1.5 partitions on average.
	Reshapes int
	// SplitThenMerge instead splits every partition after a third of the
	// changes, and merges the halves after two thirds.
	SplitThenMerge bool

	// Quiet is how long the whole stream is silent before each reshape of the
	// backlog. It is taken out of Span.
	Quiet time.Duration
	// PartitionLife is the age at which a partition hands its keys to one
	// successor; the service's live for about a day. A short one makes deep
	// lineages. By default there is no such age.
	PartitionLife time.Duration
	// SchemaChanges are spread evenly over the backlog, in their order.
	SchemaChanges []SchemaChange

	// Bank replaces the items by [Accounts] and [Transfers]. Keys is the most
	// accounts that are open at once. A transaction pays one account from another,
	// and may open the one or close the other, so its changes can overshoot
	// Backlog or Live. The settings for tables, hot keys and sizes do not apply.
	Bank bool
}

// Mixed returns a small workload with some of everything, as a start for tests.
func Mixed(config Config, seed uint64) Workload {
	return Workload{
		Config: config, Seed: seed, TableCount: 2, Backlog: 300, Keys: 20,
		HotShare: 0.2, MaxTransaction: 4, Ties: 0.3, Reshapes: 12,
	}
}

// Long returns a small workload whose backlog covers a span of hours or days: half
// of it is silence before splits and merges, partitions live for a day, and a
// column is added on the way.
func Long(config Config, seed uint64, span time.Duration) Workload {
	const reshapes = 12
	return Workload{
		Config:         config,
		Seed:           seed,
		TableCount:     2,
		Backlog:        120,
		Keys:           12,
		HotShare:       0.2,
		MaxTransaction: 3,
		Ties:           0.2,
		Span:           span,
		Reshapes:       reshapes,
		Quiet:          span / 2 / reshapes,
		PartitionLife:  24 * time.Hour,
		SchemaChanges:  []SchemaChange{AddColumn},
	}
}

// CounterOf returns the Change.Counter that the new values of a generated insert
// or update carry, or a generated row last took. It is 0 for a delete, which has
// no new values, and never ties with another change of its key.
func CounterOf(values Row) int {
	n, _ := strconv.Atoi(fmt.Sprint(values["n"]))
	tie, _ := strconv.Atoi(fmt.Sprint(values["tie"]))
	return max(n, tie)
}

func (w *Workload) setDefaults() {
	w.Partitions, w.TableCount, w.HotKeys = cmp.Or(w.Partitions, 4), cmp.Or(w.TableCount, 1), cmp.Or(w.HotKeys, 1)
	w.ValueBytes, w.MaxTransaction, w.Span = cmp.Or(
		w.ValueBytes,
		20,
	), cmp.Or(
		w.MaxTransaction,
		1,
	), cmp.Or(
		w.Span,
		time.Minute,
	)
	if w.Start.IsZero() {
		w.Start = time.Now().Add(-w.Span).Truncate(time.Second)
	}
}

// backlogStep is the time between two events of the backlog.
func (w *Workload) backlogStep() time.Duration {
	const rounds = 2 // of SplitThenMerge
	reshapes := w.Reshapes
	if w.SplitThenMerge {
		reshapes = rounds
	}
	quiet := w.Quiet * time.Duration(min(reshapes, (reshapes+1)*w.Backlog/max(1, w.Backlog+w.Live)))
	return ((w.Span - quiet) / time.Duration(w.Backlog+w.Reshapes+rounds)).Truncate(time.Microsecond)
}

func (w *Workload) check() error {
	switch {
	case min(w.Partitions, w.TableCount, w.Backlog, w.Live, w.Keys, w.HotKeys,
		w.ValueBytes, w.MaxTransaction, w.Reshapes) < 0:
		return errors.New("a workload's counts cannot be negative")
	case min(w.HotShare, w.Ties) < 0 || max(w.HotShare, w.Ties) > 1:
		return errors.New("a workload's shares must be between 0 and 1")
	case w.Live > 0 && (w.Rate <= 0 || w.Rate > 1e6):
		return errors.New("live changes need a rate above 0, and at most a million a second")
	case w.Keys > 0 && w.HotKeys > w.Keys:
		return errors.New("a workload cannot have more hot keys than keys")
	case w.SplitThenMerge && w.Reshapes > 0:
		return errors.New("choose either random reshapes or one round of split-then-merge")
	case w.Quiet < 0 || w.PartitionLife < 0:
		return errors.New("a workload's durations cannot be negative")
	case w.Bank && (w.Keys < 2 || len(w.SchemaChanges) > 0):
		return errors.New("a bank needs two keys or more, and takes no schema changes")
	case len(slices.Compact(slices.Sorted(slices.Values(w.SchemaChanges)))) < len(w.SchemaChanges):
		return errors.New("a schema change can be made only once")
	case w.backlogStep() <= 0:
		return errors.New(
			"the span, less its quiet times, is too short to give each change of the backlog its own microsecond",
		)
	}
	return nil
}
