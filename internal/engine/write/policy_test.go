package write

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

var epoch = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

// An answer is what the sink makes of a write, and how long it takes.
type answer struct {
	takes time.Duration
	err   *tideline.SinkError
}

// A rig runs a policy against a sink, on a clock of its own.
type rig struct {
	*policy
	t      *testing.T
	sink   func(ids []int) answer
	now    time.Time
	client Client

	out      []flight
	runs     []*Run
	verdicts map[Verdict][]int
	// settledAt has when each key got its verdict, and requests the start of each write.
	settledAt map[int]time.Duration
	requests  []time.Duration
	timeouts  int
}

type flight struct {
	write   *write
	ends    time.Time
	failure *Failure
}

func newRig(t *testing.T, sink func(ids []int) answer) *rig {
	return &rig{
		policy:    newPolicy(2*time.Second, false, false),
		t:         t,
		sink:      sink,
		now:       epoch,
		verdicts:  map[Verdict][]int{},
		settledAt: map[int]time.Duration{},
	}
}

func (r *rig) elapsed() time.Duration { return r.now.Sub(epoch) }

// add submits a change of each of n new keys.
func (r *rig) add(n int, table string, origin Origin) {
	for range n {
		id := len(r.runs)
		change := &rowcodec.Change{
			Change: tideline.Change{ID: strconv.Itoa(id), Table: table},
			Row:    rowcodec.RowID(strconv.Itoa(id)),
		}
		r.client.ctx = context.Background()
		r.runs = append(r.runs,
			&Run{Row: change.Row, Changes: []*rowcodec.Change{change}, Ticket: id, Origin: origin, client: &r.client})
	}
	r.submit(r.runs[len(r.runs)-n:], r.now)
}

// pass lets time pass.
func (r *rig) pass(d time.Duration) {
	for end := r.now.Add(d); ; {
		w, wake := r.next(r.now)
		for _, run := range r.settled {
			r.verdicts[run.Verdict], r.settledAt[run.Ticket] = append(r.verdicts[run.Verdict], run.Ticket), r.elapsed()
		}
		r.settled = nil
		if w != nil {
			r.send(w)
			continue
		}
		if len(r.out) > 0 && !r.out[0].ends.After(soonest(wake, end)) {
			first := r.out[0]
			r.now, r.out = first.ends, r.out[1:]
			r.finish(first.write, first.failure, r.now)
			continue
		}
		r.now = soonest(wake, end)
		if r.now.Equal(end) {
			return
		}
	}
}

func (r *rig) send(w *write) {
	var ids []int
	for _, run := range w.runs {
		ids = append(ids, run.Ticket)
	}
	a := r.sink(ids)
	f := flight{write: w, ends: r.now.Add(min(max(a.takes, time.Millisecond), r.timeout))}
	if a.takes >= r.timeout {
		f.failure = &Failure{SinkError: &tideline.SinkError{Class: tideline.Transient}, TimedOut: true}
		r.timeouts = r.timeouts + len(ids)
	} else if a.err != nil {
		f.failure = &Failure{SinkError: a.err, refused: map[string]*tideline.SinkError{a.err.ChangeID: a.err}}
		delete(f.failure.refused, "")
	}
	r.requests, r.out = append(r.requests, r.elapsed()), append(r.out, f)
	slices.SortStableFunc(r.out, func(a, b flight) int { return a.ends.Compare(b.ends) })
}

// stream submits perSecond keys each second, and returns their median delay.
func (r *rig) stream(perSecond, seconds int) time.Duration {
	first := len(r.runs)
	began := r.elapsed()
	gap := time.Second / time.Duration(perSecond)
	for range perSecond * seconds {
		r.add(1, "T", FromStream)
		r.pass(gap)
	}
	r.pass(time.Minute)
	var delays []time.Duration
	for i := range perSecond * seconds {
		delays = append(delays, r.settledAt[first+i]-began-time.Duration(i)*gap)
	}
	slices.Sort(delays)
	return delays[len(delays)/2]
}

func (r *rig) requireOnly(verdict Verdict, ids ...int) {
	r.t.Helper()
	require.ElementsMatch(r.t, ids, r.verdicts[verdict])
	require.Len(r.t, r.verdicts[Delivered], len(r.runs)-len(ids))
}

func refusing(err tideline.SinkError, bad func(id int) bool) func([]int) answer {
	return func(ids []int) answer {
		if slices.ContainsFunc(ids, bad) {
			return answer{err: &err}
		}
		return answer{}
	}
}

func among(ids ...int) func(int) bool { return func(id int) bool { return slices.Contains(ids, id) } }

var badChange = tideline.SinkError{Class: tideline.BadChange}

func TestARateLimitHoldsNoKeyHoweverTheSinkSaysIt(t *testing.T) {
	for name, limit := range map[string]tideline.SinkError{
		"slow down":        {Class: tideline.Transient, SlowDown: true, RetryAfter: time.Second},
		"only Retry-After": {Class: tideline.Transient, RetryAfter: time.Second},
		"a bare failure":   {Class: tideline.Transient},
	} {
		t.Run(name, func(t *testing.T) {
			taken, r := map[time.Duration]int{}, newRig(t, nil)
			var resumes time.Duration
			r.sink = func([]int) answer {
				require.False(t, r.elapsed() > resumes-limit.RetryAfter && r.elapsed() < resumes,
					"Retry-After is obeyed")
				second := r.elapsed().Truncate(time.Second)
				taken[second]++
				if taken[second] > 10 {
					resumes = r.elapsed() + time.Millisecond + limit.RetryAfter
					return answer{err: &limit}
				}
				return answer{}
			}
			require.Less(t, r.stream(200, 60), 2*time.Second)
			r.requireOnly(KeyRefused)
		})
	}
}

func TestNeitherAnOutageNorAFlakySinkHoldsAKey(t *testing.T) {
	for seed := range uint64(10) {
		random, r := rand.New(rand.NewPCG(seed, 0)), newRig(t, nil)
		r.sink = func([]int) answer {
			a := answer{takes: time.Duration(random.IntN(20)) * time.Millisecond}
			if down := r.elapsed() > 10*time.Second && r.elapsed() < 50*time.Second; down || random.IntN(10) == 0 {
				a.err = &tideline.SinkError{Class: tideline.Transient}
			}
			return a
		}
		r.stream(50, 60)
		require.Empty(t, r.verdicts[KeyRefused], "seed %d", seed)
		require.LessOrEqual(t, len(r.verdicts[Suspected]), suspectBurst+5, "seed %d", seed)
		require.Len(t, r.verdicts[Delivered], len(r.runs)-len(r.verdicts[Suspected]), "seed %d", seed)
	}
}

func TestAKeyThatAlwaysFailsIsHeldAndDelaysNoOther(t *testing.T) {
	for name, err := range map[string]tideline.SinkError{
		"bad change": badChange, "500": {Class: tideline.Transient}, "403": {Class: tideline.NeedsOperator},
		"a long Retry-After": {Class: tideline.Transient, RetryAfter: 30 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, refusing(err, among(777)))
			r.add(10_000, "T", FromStream)
			r.pass(10 * time.Second)
			r.requireOnly(KeyRefused, 777)
		})
	}
}

func TestAKeyThatIsPutOffAloneIsNotSentAgainBeforeItsTime(t *testing.T) {
	sent := 0
	r := newRig(t,
		refusing(tideline.SinkError{Class: tideline.Transient, RetryAfter: 10 * time.Minute}, func(id int) bool {
			if id == 0 {
				sent++
			}
			return id == 0
		}))
	r.stream(1, 10)
	r.requireOnly(KeyRefused, 0)
	require.Equal(t, 1, sent)
}

func TestALongRetryAfterThatEveryRequestGetsBindsTheWholeSink(t *testing.T) {
	r := newRig(t, refusing(tideline.SinkError{Class: tideline.Transient, RetryAfter: 10 * time.Minute},
		func(int) bool { return true }))
	r.stream(10, 60)
	require.LessOrEqual(t, len(r.requests), 1+partialSlots)
	require.Empty(t, r.verdicts)
}

func TestNamingTheChangeSparesTheSearch(t *testing.T) {
	r := newRig(t, refusing(tideline.SinkError{Class: tideline.BadChange, ChangeID: "42"}, among(42)))
	r.add(100, "T", FromStream)
	r.pass(time.Second)
	r.requireOnly(KeyRefused, 42)
	require.Len(t, r.requests, 2)
}

func TestASlowSinkGetsLargerWritesAndNotALongerQueue(t *testing.T) {
	var free time.Duration
	for name, takes := range map[string]func(r *rig) time.Duration{
		"concurrent": func(*rig) time.Duration { return 500 * time.Millisecond },
		"one at a time": func(r *rig) time.Duration {
			free = max(free, r.elapsed()) + 500*time.Millisecond
			return free - r.elapsed()
		},
	} {
		r := newRig(t, nil)
		r.timeout, r.sink = 30*time.Second, func([]int) answer { return answer{takes: takes(r)} }
		require.Less(t, r.stream(400, 30), 1500*time.Millisecond, name)
	}
}

func TestWritesShrinkToWhatTheSinkTakesInTimeAndGrowAgain(t *testing.T) {
	each := 5 * time.Millisecond
	r := newRig(t, func(ids []int) answer { return answer{takes: time.Duration(len(ids)) * each} })
	r.size = MaxChanges
	r.add(50_000, "T", FromStream)
	r.pass(5 * time.Minute)
	r.requireOnly(KeyRefused)
	require.LessOrEqual(t, r.timeouts, 2*firstSlots*MaxChanges,
		"only the writes that began before the first timeout run into one")

	each = 0
	r.add(10_000, "T", FromStream)
	r.pass(time.Second)
	require.Equal(t, MaxChanges, r.size)
}

func TestHungWritesDelayOnlyTheirOwnKeys(t *testing.T) {
	for _, origin := range []Origin{FromStream, FromHeldKey} {
		r := newRig(t, func(ids []int) answer {
			if ids[0] < 10 {
				return answer{takes: time.Hour}
			}
			return answer{}
		})
		r.timeout = 10 * time.Minute
		for range 10 {
			r.add(1, "T", origin)
			r.pass(time.Second)
		}
		require.Less(t, r.stream(100, 2), 10*time.Millisecond)
	}
}

func TestATableOfWhichNothingIsTakenIsHeldAsOneThing(t *testing.T) {
	for name, err := range map[string]tideline.SinkError{
		"said":  {Class: tideline.NeedsOperator, Table: "Bad"},
		"found": badChange,
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, refusing(err, func(id int) bool { return id < 5000 }))
			r.add(5000, "Bad", FromStream)
			r.add(1, "Good", FromStream)
			r.pass(200 * time.Millisecond)

			require.Equal(t, []int{5000}, r.verdicts[Delivered])
			require.Less(t, len(r.verdicts[KeyRefused]), RefusalsToHoldTable)
			require.Len(t, r.verdicts[TableRefused], 5000-len(r.verdicts[KeyRefused]))
			require.Less(t, len(r.requests), 4*RefusalsToHoldTable)
		})
	}
}

func TestSeveralWorkersTogetherFindATableOfWhichNothingIsTaken(t *testing.T) {
	for name, test := range map[string]struct {
		own, before, since int
		want               Verdict
	}{
		"a share of many refusals":     {own: 20, since: 100, want: TableRefused},
		"rows that were held long ago": {own: 20, before: 100, since: 20, want: KeyRefused},
		"one refusal of its own":       {own: 1, since: 100, want: KeyRefused},
	} {
		r, held := newRig(t, refusing(badChange, func(int) bool { return true })), test.before
		r.heldKeys = func(string) int { return held }
		r.add(test.own, "T", FromStream)
		r.pass(time.Minute)
		require.Len(t, r.verdicts[KeyRefused], test.own, name)

		// Reading has paused, so all that comes now is held keys' retries.
		held += test.since
		r.add(1, "T", FromHeldKey)
		r.pass(time.Minute)
		require.Contains(t, r.verdicts[test.want], test.own, name)
	}
}

func TestATableThatWasBlamedForAStretchOfBadRowsIsReleasedByItsProbe(t *testing.T) {
	r := newRig(t, refusing(badChange, func(id int) bool { return id < 100 }))
	r.add(100, "T", FromTableQueue)
	r.pass(time.Second)
	require.NotNil(t, r.tables["T"].failure)

	r.add(100, "T", FromTableQueue)
	r.pass(30 * time.Second)

	require.Len(t, r.verdicts[KeyRefused], 100)
	require.Len(t, r.verdicts[Delivered], 100)
}

func TestASinkThatRefusesEverythingGetsFewDeadLetters(t *testing.T) {
	for bad, letters := range map[int]int{1: MostLettersInARow, 5: 200} {
		r := newRig(t, refusing(badChange, func(id int) bool { return id%bad == 0 }))
		r.deadLetters = true
		r.add(1000, "T", FromStream)
		r.pass(time.Minute)
		require.Len(t, r.verdicts[ChangeRefused], letters, fmt.Sprint("one in ", bad))
		require.Equal(t, bad == 1, r.refusal != nil)
	}
}

func TestManyBadRowsAreFoundWithFewRequestsThatCarryLittle(t *testing.T) {
	const rows = 20_000
	oneIn := func(n int) func(int) bool {
		random := rand.New(rand.NewPCG(1, 1))
		return func(int) bool { return random.IntN(n) == 0 }
	}
	for name, c := range map[string]struct {
		isBad func(id int) bool
		// These are for each bad row, and for each row.
		requests, sends float64
	}{
		"one":              {among(12_345), 20, 1.2},
		"every twentieth":  {func(id int) bool { return id%20 == 0 }, 7, 2.7},
		"a random 1 in 20": {oneIn(20), 7, 2.7},
		"1 in 200":         {oneIn(200), 12.5, 3},
		"every other":      {func(id int) bool { return id%2 == 0 }, 2.2, 1.7},
		"a stretch":        {func(id int) bool { return id >= 5000 && id < 5050 }, 3.5, 1.2},
	} {
		t.Run(name, func(t *testing.T) {
			var bad []int
			isBad, sent := make([]bool, rows), 0
			for id := range rows {
				isBad[id] = c.isBad(id)
				if isBad[id] {
					bad = append(bad, id)
				}
			}
			r := newRig(t, func(ids []int) answer {
				sent += len(ids)
				refusal := badChange
				if len(ids) == 1 && ids[0]%3 > 0 { // a sink may name the one change that it got
					refusal.ChangeID = strconv.Itoa(ids[0])
				}
				return refusing(refusal, func(id int) bool { return isBad[id] })(ids)
			})
			r.size = MaxChanges
			r.add(rows, "T", FromStream)
			r.pass(time.Minute)
			require.Equal(t, bad, slices.Sorted(slices.Values(r.verdicts[KeyRefused])))
			require.Len(t, r.verdicts[Delivered], rows-len(bad))
			require.LessOrEqual(t, float64(len(r.requests)-rows/MaxChanges)/float64(len(bad)), c.requests)
			require.LessOrEqual(t, float64(sent)/rows, c.sends)
		})
	}
}

func TestASearchLosesNoRunToAnOutageOrAWithdrawal(t *testing.T) {
	const rows = 3000
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 1))
		isBad := func(id int) bool { return id%17 == 0 }
		r := newRig(t, func(ids []int) answer {
			if random.IntN(50) == 0 {
				return answer{err: &tideline.SinkError{Class: tideline.Transient}}
			}
			return refusing(badChange, isBad)(ids)
		})
		r.add(rows, "T", FromStream)
		r.pass(time.Duration(5+seed) * time.Millisecond)
		gone, before := withdrawnClient(), len(r.settledAt)
		for id, run := range r.runs {
			if _, settled := r.settledAt[id]; !settled && id%2 == 1 {
				run.client = gone
			}
		}
		r.remove(func(run *Run) bool { return run.client == gone })
		r.pass(10 * time.Minute)
		require.Less(t, before, rows/2)
		for id, run := range r.runs {
			switch {
			case run.client == gone:
				require.Zero(t, run.Verdict)
			case isBad(id):
				require.Equal(t, KeyRefused, run.Verdict)
			default:
				require.Equal(t, Delivered, run.Verdict)
			}
		}
		require.Len(t, r.settledAt, len(r.verdicts[Delivered])+len(r.verdicts[KeyRefused]), "a run was settled twice")
	}
}

func TestARunIsNotBlamedForOneThatWasWithdrawnFromItsWrite(t *testing.T) {
	r := newRig(t, refusing(badChange, among(0)))
	r.deadLetters = true
	r.add(2, "T", FromStream)
	r.pass(time.Microsecond)
	r.runs[0].client = withdrawnClient()
	r.pass(time.Minute)
	require.Equal(t, map[Verdict][]int{Delivered: {1}}, r.verdicts)
}

func TestAQuickSinkGetsLargeWritesUnderLoadAndNoWaitWithout(t *testing.T) {
	r := newRig(t, func([]int) answer { return answer{} })
	require.Less(t, r.stream(100_000, 1), 20*time.Millisecond)
	require.Less(t, len(r.requests), 150)
	require.Equal(t, time.Millisecond, r.stream(1000, 1), "which is what a write takes")
}

func TestALongSearchDelaysNoOtherTable(t *testing.T) {
	const rows, takes = 20_000, 50 * time.Millisecond
	for _, others := range []int{1, 3 * MaxChanges} {
		r := newRig(t, func(ids []int) answer {
			a := refusing(badChange, func(id int) bool { return id < rows && id%20 == 0 })(ids)
			a.takes = takes
			return a
		})
		r.add(rows, "T", FromStream)
		r.pass(3 * time.Second)
		r.add(others, "Other", FromStream)
		r.pass(5 * takes)
		require.Contains(t, r.settledAt, rows+others-1, "of %d others", others)
		require.Less(t, len(r.settledAt), rows, "the search has ended too soon to show anything")
	}
}

func withdrawnClient() *Client {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return &Client{ctx: ctx}
}
