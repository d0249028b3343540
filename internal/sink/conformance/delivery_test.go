package conformance

import (
	"context"
	"encoding/base64"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

var deliveryPromises = []promise{
	{"check passes and delivers nothing", onAll, func(f *fixture) {
		require.NoError(f, f.check())
		f.write()
		f.delivered(users)
		if f.on(onTables...) {
			require.Equal(f, sink.Row{}, f.lookup(users, userKey(1)))
		}
		change := insert(1, 1, user("Ann", "Oslo"))
		f.write(change)
		require.NoError(f, f.check())
		f.delivered(users, change)
	}},
	{"a repeat has the same ID", onEvents, func(f *fixture) {
		change := insert(1, 1, user("Ann", "Oslo"))
		f.write(change)
		require.NoError(f, f.open().Write(f.ctx, []tideline.Change{change}))
		if f.on("temporal") { // whose server drops it by that ID
			f.delivered(users, change)
			return
		}
		f.delivered(users, change, change)
	}},
	{"concurrent writes from two workers all arrive", onAll, func(f *fixture) {
		workers := []tideline.Sink{f.open(), f.open()}
		var changes []tideline.Change
		var writes errgroup.Group
		for id := range 32 {
			change := insert(id, 1, user("Ann", fmt.Sprint(id)))
			changes = append(changes, change)
			writes.Go(func() error { return workers[id%2].Write(f.ctx, []tideline.Change{change}) })
		}
		require.NoError(f, writes.Wait())
		f.delivered(users, changes...)
	}},
	{"a write of many changes is split to fit", onAll, func(f *fixture) {
		f.config.OrderingKeys = 1
		changes := make([]tideline.Change, 1100)
		for id := range changes {
			changes[id] = insert(id, 1, user("Ann", fmt.Sprint(id)))
		}
		f.write(changes...)
		f.delivered(users, changes...)
	}},
	{"a write of many bytes is split to fit", onAll, func(f *fixture) {
		f.config.OrderingKeys = 1
		changes := make([]tideline.Change, 18)
		for id := range changes {
			changes[id] = insert(id, 1, user(strings.Repeat("x", 1_000_000), "Oslo"))
		}
		f.write(changes...)
		f.delivered(users, changes...)
	}},
	{"one change of tens of MiB arrives", []string{"postgres", "spanner", "bigtable"}, func(f *fixture) {
		table := tableOf("Blobs", 1, "Id", "INT64", "A", "BYTES", "B", "BYTES")
		largest := base64.StdEncoding.EncodeToString(make([]byte, 10<<20))
		change := changeOf(table, tideline.Insert, userKey(1), 1, `{"A":"`+largest+`","B":"`+largest+`"}`)
		f.write(change)
		f.delivered(table, change)
	}},
	{
		"one bad change fails alone",
		append([]string{"webhook", "pubsub", "temporal", "kafka", "bigquery"}, onTables...),
		badChangeFailsAlone,
	},
	// The parquet sink meets an outage in its flush, and has a case of its own.
	{"an outage is transient and loses nothing", slices.DeleteFunc(slices.Clone(onAll), isParquet), survivesOutage},
}

func badChangeFailsAlone(f *fixture) {
	good := []tideline.Change{insert(1, 1, user("Ann", "Oslo")), insert(3, 1, user("Cy", "Rome"))}
	value, reason := planted+strings.Repeat("x", 11<<20), "10 M"
	switch f.backend {
	case "postgres":
		value, reason = planted+"\x00", "NUL"
	case "firestore":
		value, reason = value[:1<<20], "1 MiB"
	case "webhook":
		value, reason = planted, "422"
	case "bigquery":
		value, reason = value+value, "20 MB"
	case "temporal":
		reason = "2 MB"
	case "kafka":
		reason = "max.message.bytes"
	}
	bad := insert(2, 1, user(value, "Bern"))
	if f.on("bigtable") {
		bad.New, reason = tideline.Values(`{"Name":["`+planted+`"]}`), "not a valid STRING"
	}
	f.fails(f.try(good[0], bad, good[1]), tideline.BadChange)
	f.fails(f.try(bad), tideline.BadChange, reason)
	f.write(good...)
	f.delivered(users, good...)
	if f.on(onTables...) {
		require.Zero(f, f.lookup(users, bad.Key).Version, "a refused change must leave no version")
	}
}

func survivesOutage(f *fixture) {
	before, during := insert(1, 1, user("Ann", "Oslo")), insert(2, 2, user("Bo", "Bern"))
	f.write(before)
	restore := f.cut()
	workers := []tideline.Sink{f.sink()}
	func() {
		defer restore()
		if !f.on("jsonl") { // which takes the file's lock to open
			workers = append(workers, f.open())
		}
		for _, worker := range workers {
			ctx, cancel := context.WithTimeout(f.ctx, 200*time.Millisecond)
			defer cancel()
			f.fails(worker.Write(ctx, []tideline.Change{during}), tideline.Transient)
			f.fails(worker.(sink.Checker).Check(ctx), tideline.Transient)
		}
	}()
	want := []tideline.Change{before, during}
	require.NoError(f, f.persist(workers[0], during))
	for _, worker := range workers[1:] {
		want = append(want, insert(3, 3, user("Cy", "Rome")))
		require.NoError(f, f.persist(worker, want[2]))
	}
	f.delivered(users, want...)
}
