package main

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// The tables of scripted timelines. No id is used in both.
var (
	items  = simulator.NewTable("items", simulator.Key("id", simulator.Int64), simulator.Col("a", simulator.String))
	orders = simulator.NewTable("orders", items.Columns...)
)

var liveValue = strings.Repeat("x", 200)

// A live is a pipeline without an end that posts to a webhook, while the
// scenario commits to its timeline.
type live struct {
	*trial
	timeline *simulator.Timeline
	tokens   []string // of the first partitions
	receiver *testbed.Receiver

	mu sync.Mutex
	// mood, if set, decides the answer to each request.
	mood     testbed.Rule
	arrivals []arrival
	// arrived is when each change first came.
	arrived map[arrival]time.Time
}

// newLive prepares a pipeline with default settings.
func (r *rig) newLive(ctx context.Context, sequencing tideline.Sequencing, partitions int) (*live, error) {
	l := &live{arrived: map[arrival]time.Time{}, receiver: testbed.NewReceiver()}
	r.atClose(l.receiver.Close)
	l.receiver.SetRule(l.receive)
	for i := range partitions {
		l.tokens = append(l.tokens, fmt.Sprint("first-", i))
	}
	l.timeline = simulator.New(simulator.Config{
		Start:  time.Now().Truncate(time.Second),
		Tables: []*simulator.Table{items, orders},
	}, l.tokens...)
	stream, err := r.serve(ctx, l.timeline)
	if err != nil {
		return nil, err
	}
	l.trial, err = r.newTrial(ctx, stream, sequencing)
	if err != nil {
		return nil, err
	}
	l.settings.Sink = tideline.SinkConfig{Type: "webhook", URL: l.receiver.URL}
	l.settings.Source.End = tideline.Moment{}
	return l, nil
}

// open starts the pipeline, and returns once every partition is being read.
func (l *live) open(ctx context.Context) error {
	if err := l.start(ctx); err != nil {
		return err
	}
	// Each look goes through the whole log of queries.
	pause := time.Duration(len(l.tokens)) * 20 * time.Microsecond
	return l.until(ctx, "every partition is being read", func() bool {
		time.Sleep(pause)
		queried := make(map[string]bool, len(l.tokens))
		for _, query := range l.stream.Queries(simulator.AnyPartition) {
			queried[query.Partition] = true
		}
		return !slices.ContainsFunc(l.tokens, func(token string) bool { return !queried[token] })
	})
}

func (r *rig) startLive(ctx context.Context, sequencing tideline.Sequencing, partitions int) (*live, error) {
	l, err := r.newLive(ctx, sequencing, partitions)
	if err != nil {
		return nil, err
	}
	return l, l.open(ctx)
}

func (l *live) until(ctx context.Context, what string, condition func() bool) error {
	if err := until(ctx, what, condition); err != nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		return l.worker.explain(fmt.Errorf("%w; %d of %d changes have arrived",
			err, len(l.arrived), l.timeline.Count()))
	}
	return nil
}

// askToWait puts a Retry-After on each of the webhook's answers.
func (l *live) askToWait(seconds int) {
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		w.Header().Set("Retry-After", strconv.Itoa(seconds))
		l.receiver.ServeHTTP(w, request)
	}))
	l.rig.atClose(front.Close)
	l.settings.Sink.URL = front.URL
}

func (l *live) setMood(mood testbed.Rule) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.mood = mood
}

func idOf(c tideline.Change) int64 {
	id, err := strconv.ParseInt(strings.Trim(string(c.Key[0].Value), `"`), 10, 64)
	if err != nil {
		return -1 // which no stream has, so the change is missed
	}
	return id
}

func (l *live) receive(ctx context.Context, changes []tideline.Change) int {
	l.mu.Lock()
	mood := l.mood
	l.mu.Unlock()
	if mood != nil {
		if status := mood(ctx, changes); status != http.StatusOK {
			return status
		}
	}
	now := time.Now()
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, c := range changes {
		a := arrival{key: idOf(c), commit: c.CommitTime.UnixNano()}
		l.arrivals = append(l.arrivals, a)
		if _, repeat := l.arrived[a]; !repeat {
			l.arrived[a] = now
		}
	}
	return http.StatusOK
}

func (l *live) commit(token string, id int) arrival { return l.commitTo(items, token, id) }

// commitTo writes 200 bytes to a row now.
func (l *live) commitTo(table *simulator.Table, token string, id int) arrival {
	at := l.timeline.Commit(simulator.Now, table.Insert(token, simulator.Row{"id": id, "a": liveValue}))
	return arrival{key: int64(id), commit: at.UnixNano()}
}

// commitAround commits once to each of the first partitions.
func (l *live) commitAround() (commits []arrival) {
	for id, token := range l.tokens {
		commits = append(commits, l.commit(token, id))
	}
	return commits
}

// delays commits to the keys in turn at a steady rate, and returns how long
// each change took to reach the webhook.
func (l *live) delays(ctx context.Context, rate, changes, keys int) (delays []time.Duration, err error) {
	// The first changes open connections, and are not timed.
	if _, err := l.awaitAll(ctx, l.commitAround()); err != nil {
		return nil, err
	}
	var commits []arrival
	began := time.Now()
	for i := range changes {
		if err := wait.Sleep(ctx, time.Duration(i)*time.Second/time.Duration(rate)-time.Since(began)); err != nil {
			return nil, err
		}
		id := i % keys
		commits = append(commits, l.commit(l.tokens[id%len(l.tokens)], id))
	}
	for _, commit := range commits {
		at, err := l.await(ctx, commit)
		if err != nil {
			return nil, err
		}
		delays = append(delays, at.Sub(commit.committed()))
	}
	return delays, nil
}

// await returns when a change first reached the webhook.
func (l *live) await(ctx context.Context, commit arrival) (at time.Time, err error) {
	err = l.until(ctx, "a change arrives", func() bool {
		l.mu.Lock()
		defer l.mu.Unlock()
		at = l.arrived[commit]
		return !at.IsZero()
	})
	return at, err
}

// awaitAll returns when the last of the changes arrived.
func (l *live) awaitAll(ctx context.Context, commits []arrival) (last time.Time, err error) {
	for _, commit := range commits {
		at, err := l.await(ctx, commit)
		if err != nil {
			return last, err
		}
		if at.After(last) {
			last = at
		}
	}
	return last, nil
}

// end stops the pipeline, and checks what the webhook got.
func (l *live) end(ctx context.Context, check func(tally, int) error) error {
	if l.rig.profile != "" {
		_ = l.worker.Stop() // which writes the profiles
	}
	l.worker.Kill()
	if err := l.rig.client.TerminateWorkflow(ctx, l.name, "", "measured"); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.settings.Sequencing == tideline.SequencingTransaction {
		if err := inCommitOrder(l.arrivals); err != nil {
			return err
		}
	}
	return check(audit(l.arrivals), l.timeline.Count())
}
