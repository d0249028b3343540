//go:build replicas

package simulation

// The files with this tag import the real reviewer and keeper, and with them Google's clients,
// which the other runs are spared.

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/control/monitor"
	"github.com/tideline-cdc/tideline/internal/control/status"
	"github.com/tideline-cdc/tideline/internal/engine"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/replica/drift"
	"github.com/tideline-cdc/tideline/internal/replica/keeper"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

const (
	// timeToNotice is how long the manual lets a replica be called consistent after a mishap, whatever else fails.
	timeToNotice = 40*time.Second + lookInterval
	// mishapPause is the mean time between two mishaps, and auditInterval stands for a day.
	mishapPause   = 90 * time.Second
	auditInterval = 3 * time.Minute
)

const (
	replicaRestored event = "the replica was restored"
	tableEmptied    event = "a table of the replica was emptied"
	rowsEdited      event = "rows of the replica were edited by hand"
	shapeChanged    event = "the filter or the mask was changed"
	columnAdded     event = "a column was added with a default"
	tableToggled    event = "a table joined the stream, or left it"
	copyOwed        event = "a backfill was owed"
	auditMended     event = "an audit had mended rows"
	judgedRight     event = "a replica that was called consistent was compared"
)

var yearEvents = []event{
	replicaRestored, tableEmptied, rowsEdited, shapeChanged, columnAdded, tableToggled,
	copyOwed, auditMended, judgedRight,
}

func init() {
	builtin.Link(sink.Driver{
		Type: "postgres", Replica: true, Destination: func(tideline.SinkConfig) string { return "the model" },
	})
}

func TestAReplicaOutlivesAYearOfMishapsWithNoOperator(t *testing.T) {
	runSeeds(t, yearEvents, func(t *testing.T, seed uint64) *world {
		y := newYear(t, seed)
		y.run()
		return y.world
	})
}

func TestAYearFailsIfTheKeeperCannotSeeARestore(t *testing.T) {
	const mostSeeds = 20
	caught := false
	for seed := uint64(1); seed <= mostSeeds && !caught; seed++ {
		synctest.Test(t, func(t *testing.T) {
			y := newYear(t, seed)
			y.hidesMark = true
			y.run()
			caught = y.checker.firstBreach() != nil
		})
	}
	require.True(t, caught)
}

// A year is a bad day in which a year's migrations and damage befall a replica. The
// operator only starts the pipeline, and applies new filters and masks.
type year struct {
	*world
	operator   *operator
	dice       *dice
	migrations migrations
	replica    *modelReplica
	// hidesMark keeps the keeper from the target's mark and files.
	hidesMark bool

	// modulus and isMasked are the first table's shape.
	modulus  int
	isMasked bool
	backups  []contents
	// lastMishap is when something last happened that the pipeline needs time to notice.
	lastMishap time.Time
	// edited are the rows that only an audit can find wrong.
	edited map[rowKey]bool
}

func newYear(t *testing.T, seed uint64) *year {
	p := newPlan(seed, *day)
	p.target = "sim-replicas"
	p.firstEnd = 0
	p.hasOutcast = false
	p.workload.keys = max(p.workload.keys, 12)
	p.settings.Source.Snapshot = true
	p.settings.OnBadChange = ""
	p.settings.Sink = tideline.SinkConfig{Timeout: p.settings.Sink.Timeout}
	p.settings.Audit.Every = tideline.Duration(auditInterval)
	w, err := newWorld(p)
	require.NoError(t, err)
	w.checker = newChecker(p, w.trace, w.store, nil)
	y := &year{
		world: w, operator: newOperator(w), dice: newDice(seed, forYear), replica: newModelReplica(),
		edited: make(map[rowKey]bool), lastMishap: time.Now(),
	}
	y.operator.sinkType = "postgres"
	for range 2 {
		y.migrations.columns = append(y.migrations.columns, time.Now().Add(y.dice.within(p.day)))
	}
	// A table that leaves the stream and is back before the next review goes unseen until the audit.
	for at := y.dice.within(p.day / 2); at < p.day; at += time.Minute + y.dice.within(p.day) {
		y.migrations.toggles = append(y.migrations.toggles, time.Now().Add(at))
	}
	w.connect = y.connect
	w.newReviewer = func(n *worker) monitor.Reviewer {
		return y.reviewer(func(ctx context.Context) error { return n.link.pass(ctx, toSource) })
	}
	return y
}

func (y *year) reviewer(reach func(context.Context) error) *drift.Reviewer {
	return &drift.Reviewer{Open: func(_ context.Context, config tideline.Source) (drift.Source, error) {
		return migratingSource{y, shape.New(config, nil), reach}, nil
	}}
}

func (y *year) connect(w *worker, call engine.Call) engine.Connection {
	p := call.Pipeline
	reach := func(ctx context.Context) error { return w.link.pass(ctx, toSource) }
	db := migratingSource{y, shape.New(p.Settings.Source, nil), reach}
	open := func(hooks sink.Hooks) sink.Replica {
		env := sink.Env{Source: db, Transactional: p.IsTransactional(), Hooks: hooks}
		target := distantReplica{distantSink{w}, y.replica, env}
		if y.hidesMark {
			return struct{ sink.Replica }{target}
		}
		return target
	}
	return engine.Connection{
		Source: db, Stream: distantStream{w}, Shape: db.streamed, KeepsRows: true, Close: func() {},
		OpenSink: func(_ context.Context, hooks sink.Hooks) (tideline.Sink, error) { return open(hooks), nil },
		Keep: func(ctx context.Context, hooks sink.Hooks, wakeDetector func()) error {
			return keeper.Run(ctx, keeper.Config{
				Pipeline: p, Store: call.Store, Source: db, Target: open(hooks), WakeDetector: wakeDetector,
				Logger: slog.New(slog.NewTextHandler(workerLog{y.trace, w.name}, nil)),
			})
		},
	}
}

func (y *year) run() {
	defer y.close()
	for range y.plan.workers {
		y.startWorker()
	}
	y.reshape()
	day, endDay := context.WithTimeout(y.ctx, y.plan.day)
	y.faults.Go(func() { y.strike(day) })
	for day.Err() == nil && y.checker.firstBreach() == nil {
		y.backups = append(y.backups, y.replica.backUp())
		y.watchUntil(timeToNotice/2+y.dice.within(2*mishapPause-timeToNotice), y.judge)
		pick(y.dice, y.restore, y.empty, y.edit, y.reshape)()
	}
	endDay()
	y.faults.Wait()
	y.trace.add("fault", "all is healed")

	healed := time.Now()
	y.requireWithin(recovery, "prove its replica equal", func(survey *metadata.Survey) bool {
		y.judge(survey)
		s := status.Of(survey)
		unproved := func(a protocol.TableAudit) bool { return !a.EqualAt.After(healed) }
		return isConsistent(s) && s.Watermark.After(y.stream.last) && !slices.ContainsFunc(s.Audits, unproved)
	})
	clear(y.edited)
	y.requireRight(time.Now(), "at the end")
	y.trace.counts[columnAdded] += len(y.migrations.columns)
	y.trace.counts[tableToggled] += len(y.migrations.toggles)
}

func (y *year) befall(e event) {
	y.trace.note("mishap", e)
	y.lastMishap = time.Now()
}

func (y *year) restore() {
	backup := pick(y.dice, y.backups...)
	y.replica.locked(func() { y.replica.contents = backup.clone() })
	y.befall(replicaRestored)
}

func (y *year) empty() {
	table := pick(y.dice, tables...).Name
	y.replica.locked(func() {
		maps.DeleteFunc(y.replica.rows, func(row rowKey, _ storedRow) bool { return row.table == table })
		y.replica.files[table]++
	})
	y.befall(tableEmptied)
}

func (y *year) edit() {
	changed := rowKey{tables[0].Name, y.dice.below(y.plan.workload.keys)}
	removed := rowKey{tables[0].Name, y.dice.below(y.plan.workload.keys)}
	y.replica.locked(func() {
		if row := maps.Clone(y.replica.rows[changed]); row != nil {
			row["tie"] = []byte(`"-1"`)
			y.replica.rows[changed] = row
		}
		delete(y.replica.rows, removed)
	})
	y.edited[changed], y.edited[removed] = true, true
	y.trace.note("mishap", rowsEdited)
}

// reshape applies another filter and mask, as often as the command takes to succeed.
func (y *year) reshape() {
	o, table := y.operator, tables[0].Name
	o.stop()
	y.modulus, y.isMasked = pick(y.dice, 3, 5, 1000), y.dice.oneIn(2)
	config := &o.settings.Source
	config.Where = map[string]string{table: fmt.Sprintf("row.id %% %d != 1", y.modulus)}
	config.NewColumns = tideline.NewColumnsPass
	config.Mask = nil
	if y.isMasked {
		config.Mask = map[string]map[string]tideline.Mask{table: {maskedColumn: tideline.MaskRedact}}
	}
	for began := false; !began; {
		r := o.start()
		select {
		case <-r.began:
			began = true
		case <-r.closed:
		}
	}
	// A real start stores these in the commit that begins it.
	p, err := y.store.Pipeline(y.ctx, pipelineName)
	if err == nil {
		err = drift.Update(y.ctx, y.store, p.Term, func(b *drift.Baseline) { b.Emulated = true })
	}
	if err == nil {
		err = y.reviewer(func(context.Context) error { return nil }).Review(y.ctx, y.store, pipelineName)
	}
	y.trace.add("operator", "has applied %s, masked %t: %v", config.Where[table], y.isMasked, err)
	y.befall(shapeChanged)
}

func isConsistent(s protocol.Status) bool { return s.Consistent != nil && *s.Consistent }

// judge requires that a replica which is called consistent is right, once there has been time to notice.
func (y *year) judge(survey *metadata.Survey) (done bool) {
	s := status.Of(survey)
	if slices.ContainsFunc(s.Owed, func(d protocol.Debt) bool { return d.Work == protocol.WorkCopy }) {
		y.trace.count(copyOwed)
	}
	if slices.ContainsFunc(s.Audits, func(a protocol.TableAudit) bool { return a.Mended > 0 }) {
		y.trace.count(auditMended)
	}
	isFresh := func(at time.Time) bool { return !at.After(time.Now()) && time.Since(at) <= timeToNotice }
	mishaps := slices.Concat(y.migrations.columns, y.migrations.toggles, []time.Time{y.lastMishap})
	if isConsistent(s) && !slices.ContainsFunc(mishaps, isFresh) {
		y.trace.count(judgedRight)
		y.requireRight(s.Watermark.Add(-time.Nanosecond), "though status calls it consistent")
	}
	return false
}

// requireRight holds each row to the source's at a time, or at the row's version if that is later.
func (y *year) requireRight(through time.Time, when string) {
	stored := y.replica.backUp()
	for _, table := range tables {
		if !y.migrations.watches(table.Name, through) || !y.migrations.watches(table.Name, time.Now()) {
			continue
		}
		history := make(map[int][]mod)
		for _, m := range y.stream.mods {
			if m.row.table == table.Name {
				history[m.row.id] = append(history[m.row.id], m)
			}
		}
		for id := range y.plan.workload.keys {
			row := rowKey{table.Name, id}
			at := slices.MaxFunc([]time.Time{through, stored.versions[row].Time}, time.Time.Compare)
			want, isTied := y.shapedAt(history[id], at)
			got := cellsOf(stored.valuesOf(row))
			// A column may have been copied ahead of the stream.
			maps.DeleteFunc(got, func(name, value string) bool {
				return value == columnDefault && name[0] == 'c' && want[name] == ""
			})
			if !maps.Equal(got, want) && !y.edited[row] && (!isTied || at.Equal(through)) {
				y.checker.fail(row, "wrong: %s is %v and not %v as of %s, %s", row, got, want, y.when(at), when)
			}
		}
	}
}

// shapedAt works a row out from its changes alone. isTied is true if two of them are at that very time.
func (y *year) shapedAt(history []mod, at time.Time) (row cells, isTied bool) {
	var last mod
	for _, m := range history {
		if m.at.After(at) {
			break
		}
		isTied = m.at.Equal(at) && last.at.Equal(at)
		last = m
		if m.op == tideline.Update {
			maps.Copy(row, m.written)
		} else {
			row = maps.Clone(m.written)
		}
	}
	isShaped := last.row.table == tables[0].Name
	if row == nil || isShaped && last.row.id%y.modulus == 1 {
		return nil, isTied
	}
	if isShaped && y.isMasked {
		row[maskedColumn] = ""
	}
	return y.migrations.widen(mod{row: last.row, at: at, written: row}).written, isTied
}
