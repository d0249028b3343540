package frontier_test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/order/frontier"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

func at(second int) time.Time { return time.Unix(1_800_000_000+int64(second), 0).UTC() }

func changeOf(row string, origin tideline.Transaction) rowcodec.Change {
	return rowcodec.Change{Change: tideline.Change{ID: row, Transaction: origin}, Row: rowcodec.RowID(row)}
}

// A step is a data record or, without an origin, a heartbeat.
type step struct {
	second  int
	origin  tideline.Transaction
	changes []rowcodec.Change
}

// A script is what a partition sends. It announces its children as it ends.
type script struct {
	id       string
	start    int
	steps    []step
	children []*script

	handle *frontier.Partition
	paused bool
	// reached is the model's copy of how far the partition has come.
	reached time.Time
}

// randomStream returns the first partitions of a stream with splits, merges, ties
// and filtered records, and all its data records in the order that they are due.
func randomStream(random *rand.Rand) (first []*script, due []step) {
	made := 0
	newScript := func(start int) *script { made++; return &script{id: fmt.Sprint("p", made), start: start} }
	for range 1 + random.IntN(4) {
		first = append(first, newScript(0))
	}
	live := slices.Clone(first)
	for second := 0; second < 600; second += 1 + random.IntN(30) {
		random.Shuffle(len(live), func(i, j int) { live[i], live[j] = live[j], live[i] })
		if second > 0 && random.IntN(3) == 0 {
			parents := min(len(live), 1+random.IntN(2))
			children := []*script{newScript(second), newScript(second)}[:1+random.IntN(2)]
			for _, parent := range live[:parents] {
				parent.children = children
			}
			live = append(live[parents:], children...)
		}
		for range random.IntN(4) {
			due = append(due, transact(random, second, live)...)
		}
		if p := live[0]; random.IntN(2) == 0 {
			p.steps = append(p.steps, step{second: second})
		}
	}
	slices.SortFunc(due, func(a, b step) int {
		return cmp.Or(a.second-b.second, strings.Compare(a.origin.ID, b.origin.ID),
			strings.Compare(a.origin.Sequence, b.origin.Sequence))
	})
	return first, due
}

func transact(random *rand.Rand, second int, live []*script) (steps []step) {
	homes, distinct := make([]*script, 1+random.IntN(4)), make(map[*script]bool)
	for i := range homes {
		homes[i] = live[random.IntN(len(live))]
		distinct[homes[i]] = true
	}
	origin := tideline.Transaction{ID: fmt.Sprint(random.Uint64()), Records: len(homes), Partitions: len(distinct)}
	for i, home := range homes {
		origin.Sequence = fmt.Sprintf("%08d", 3*i)
		s := step{second: second, origin: origin}
		for range random.IntN(3) {
			s.changes = append(s.changes, changeOf(fmt.Sprint(random.Uint64()), origin))
		}
		home.steps, steps = append(home.steps, s), append(steps, s)
	}
	return steps
}

// A run drives a merge as readers and a writer would, beside a naive model of it.
type run struct {
	*testing.T
	merge *frontier.Merge
	open  []*script
	due   []step
}

func (r *run) announce(scripts []*script) {
	for _, s := range scripts {
		handle := r.merge.Add(s.id, at(s.start))
		require.Equal(r, s.handle == nil, handle != nil, "a partition is added once")
		if handle != nil {
			s.handle, s.reached, r.open = handle, at(s.start), append(r.open, s)
		}
	}
}

func (r *run) read(s *script) {
	if len(s.steps) == 0 {
		r.announce(s.children)
		r.merge.Remove(s.handle)
		r.open = slices.DeleteFunc(r.open, func(other *script) bool { return other == s })
		return
	}
	next := s.steps[0]
	s.steps, s.reached = s.steps[1:], at(next.second)
	if next.origin.ID == "" {
		s.reached = s.reached.Add(1)
		r.merge.Advance(s.handle, s.reached)
	} else {
		require.NoError(r, r.merge.Append(s.handle, s.reached, next.origin, slices.Clone(next.changes)))
	}
	s.paused = r.merge.Pause(s.handle)
}

func (r *run) take() {
	require.Equal(r, at(r.due[0].second), r.merge.Taken())
	got, ok := r.merge.Take()
	require.True(r, ok)
	require.NoError(r, got.Check())
	require.Equal(r, r.due[0].origin.ID, got.ID)
	require.Equal(r, at(r.due[0].second), got.CommitTime)
	var want []rowcodec.Change
	for ; len(r.due) > 0 && r.due[0].origin.ID == got.ID; r.due = r.due[1:] {
		want = append(want, r.due[0].changes...)
	}
	size := 0
	for i := range want {
		want[i].Transaction.Last = i == len(want)-1
		size += want[i].Size()
	}
	require.Equal(r, want, append([]rowcodec.Change(nil), got.Changes...))
	require.Equal(r, size, got.Size)
}

// compare returns whether the model has a transaction to take.
func (r *run) compare() (ready bool) {
	ready = len(r.due) > 0
	if len(r.open) > 0 {
		least := slices.MinFunc(r.open, func(a, b *script) int { return a.reached.Compare(b.reached) }).reached
		require.Equal(r, least, r.merge.Frontier())
		require.True(r, r.merge.IsLaggard(r.merge.Laggard()))
		for _, s := range r.open {
			require.Equal(r, s.reached.Equal(least), r.merge.IsLaggard(s.handle))
		}
		ready = ready && at(r.due[0].second).Before(least)
	}
	require.Equal(r, ready, r.merge.Ready())
	require.Len(r, r.open, r.merge.Partitions())
	return ready
}

func TestWholeTransactionsComeInCommitOrderAsSoonAsTheyAreComplete(t *testing.T) {
	for seed := range uint64(200) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			first, due := randomStream(random)
			r := &run{T: t, merge: frontier.New([]int{1, 4 << 10, 1 << 20}[seed%3]), due: due}
			r.announce(first)
			for len(r.open) > 0 || len(r.due) > 0 {
				ready := r.compare()
				readers := slices.DeleteFunc(slices.Clone(r.open), func(s *script) bool { return s.paused })
				require.True(t, ready || len(readers) > 0, "all readers wait, and there is nothing to take")
				if len(readers) == 0 || ready && random.IntN(4) == 0 {
					r.take()
				} else {
					r.read(readers[int(float64(len(readers))*random.Float64()*random.Float64())]) // some run far ahead
				}
				for p := range r.merge.Resume() {
					r.open[slices.IndexFunc(r.open, func(s *script) bool { return s.handle == p })].paused = false
				}
			}
			require.Zero(t, r.merge.Bytes())
		})
	}
}

func put(t testing.TB, m *frontier.Merge, p *frontier.Partition, second int, origin tideline.Transaction, row string) {
	if err := m.Append(p, at(second), origin, []rowcodec.Change{changeOf(row, origin)}); err != nil {
		t.Fatal(err)
	}
}

func TestReadersStopAtTheLimitWhenNothingIsTaken(t *testing.T) {
	const limit = 64 << 10
	for _, partitions := range []int{1, 2, 20} {
		m := frontier.New(limit)
		var all []*frontier.Partition
		for i := range partitions {
			all = append(all, m.Add(fmt.Sprint(i), at(0)))
		}
		for _, p := range all {
			second := 0
			for ; !m.Pause(p); second++ {
				put(t, m, p, second, tideline.Transaction{ID: p.ID}, "row")
				require.Less(t, m.Bytes(), limit+partitions*500)
			}
			require.Greater(t, second, 1, "one that ran ahead left no room for %s", p.ID)
		}
		require.Empty(t, slices.Collect(m.Resume()))
	}
}

func TestATransactionLargerThanTheLimitStillArrives(t *testing.T) {
	m := frontier.New(1 << 10)
	p := m.Add("A", at(0))
	for range 100 {
		put(t, m, p, 1, tideline.Transaction{ID: "large"}, "row")
		require.False(t, m.Pause(p))
	}
	m.Advance(p, at(2))
	require.True(t, m.Pause(p))
	got, _ := m.Take()
	require.Len(t, got.Changes, 100)
	require.Equal(t, []*frontier.Partition{p}, slices.Collect(m.Resume()))
}

func TestTiedTransactionsOnOneRowKeepTheirPartitionsOrder(t *testing.T) {
	m := frontier.New(1 << 20)
	p := m.Add("A", at(0))
	for _, idAndRow := range []string{"dx", "ey", "bx", "az", "cx"} {
		put(t, m, p, 1, tideline.Transaction{ID: idAndRow[:1]}, idAndRow[1:])
	}
	m.Remove(p)
	var order string
	for next, ok := m.Take(); ok; next, ok = m.Take() {
		order += next.ID
	}
	require.Equal(t, "adbce", order)
}

func TestCountsThatDoNotAddUpAreReported(t *testing.T) {
	for counts, whole := range map[[2]int]bool{
		{2, 1}: true,
		{0, 0}: true,
		{3, 1}: false,
		{1, 1}: false,
		{2, 2}: false,
	} {
		m := frontier.New(1 << 20)
		p := m.Add("A", at(0))
		origin := tideline.Transaction{ID: "txn", Records: counts[0], Partitions: counts[1]}
		put(t, m, p, 1, origin, "row")
		require.NoError(t, m.Append(p, at(1), origin, nil))
		m.Remove(p)
		got, _ := m.Take()
		require.Equal(t, whole, got.Check() == nil, counts)
	}
}

func TestTheFrontierNeverGoesBackAndNothingSlipsInBehindIt(t *testing.T) {
	m := frontier.New(1 << 20)
	parent := m.Add("parent", at(0))
	m.Advance(parent, at(10))
	require.Error(t, m.Append(parent, at(9), tideline.Transaction{}, nil))
	require.Equal(t, at(10), m.Frontier())
	child := m.Add("child", at(5))
	require.Equal(t, at(10), m.Frontier())
	require.True(t, m.IsLaggard(child))
	require.Error(t, m.Append(child, at(9), tideline.Transaction{}, nil))
	require.NoError(t, m.Append(child, at(10), tideline.Transaction{}, nil))
}

func TestRemovedPartitionsAreForgottenInTime(t *testing.T) {
	m := frontier.New(1 << 20)
	p := m.Add("0", at(0))
	for second := 1; second < 100; second++ {
		child := m.Add(fmt.Sprint(second), at(second))
		m.Remove(p)
		p = child
		require.Equal(t, at(second), m.Frontier())
	}
	require.Nil(t, m.Add("98", at(98)))
	require.NotNil(t, m.Add("0", at(0)))
}

func BenchmarkMerge(b *testing.B) {
	for _, partitions := range []int{10, 10_000} {
		b.Run(fmt.Sprint(partitions, " partitions"), func(b *testing.B) {
			m := frontier.New(1 << 30)
			var all []*frontier.Partition
			for i := range partitions {
				all = append(all, m.Add(fmt.Sprint(i), at(0)))
			}
			changes := make([]rowcodec.Change, 1)
			for second := 0; b.Loop(); second++ {
				if err := m.Append(all[second%partitions], at(second), tideline.Transaction{}, changes); err != nil {
					b.Fatal(err)
				}
				m.Take()
			}
		})
	}
}
