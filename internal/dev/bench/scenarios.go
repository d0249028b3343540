package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"
)

type scenario struct {
	name, about string
	run         func(*rig, context.Context) error
	// limit turns a slow run into a miss. It leaves time for the runs that a
	// scenario is compared with, in case no earlier one has made them.
	limit   time.Duration
	servers serverUse
}

// serverUse says whether a scenario can share the emulator and the Temporal server.
type serverUse bool

const (
	sharedServers serverUse = false
	// ownServers is for a scenario that counts all that they do, or fills them,
	// which slows them down.
	ownServers serverUse = true
)

// A set is scenarios that -only takes under one name.
type set struct {
	name      string
	scenarios []scenario
}

var sets = []set{
	{"targets", []scenario{
		{
			"express", "the standard backlog to a file: speed, memory and Temporal actions",
			(*rig).express, 2 * time.Minute, ownServers,
		},
		{"auto", "the same with the default setting, against express", (*rig).auto, 4 * time.Minute, ownServers},
		{"transaction", "the same in whole transactions", (*rig).transaction, 2 * time.Minute, sharedServers},
		{
			"peers", "the same read by spanner-change-streams-tail, the official client and bare gRPC",
			(*rig).peers, 3 * time.Minute, sharedServers,
		},
		{"tail", "the same read by tideline tail", (*rig).tails, 3 * time.Minute, sharedServers},
		{"library", "the same read by package stream", (*rig).library, 3 * time.Minute, sharedServers},
		{"events", "wholeRows and when", (*rig).wholeRows, 4 * time.Minute, sharedServers},
		{"shaping", "a backlog with and without a filter and a mask", (*rig).shaping, 2 * time.Minute, sharedServers},
		{"partitions", "500 partitions that split and merge once", (*rig).manyPartitions, time.Minute, sharedServers},
		{"takeover", "from kill -9 until another worker delivers", (*rig).takeover, time.Minute, sharedServers},
		{"ratelimit", "a sink that takes 10 requests a second", (*rig).rateLimit, time.Minute, sharedServers},
		{
			"slowhook", "a sink that takes 500 ms a request, behind 100 partitions",
			(*rig).slowWebhook, time.Minute, sharedServers,
		},
		{
			"postgres", "express into PostgreSQL, and plain upserts of the same rows",
			(*rig).postgres, 4 * time.Minute, sharedServers,
		},
		{
			"wide", "transaction on 4,000 partitions and on 16, to a sink that takes 20 ms a write",
			(*rig).wideTransactions, 3 * time.Minute, ownServers,
		},
		{
			"autolive", "the default setting at 2,000 changes a second, and on 2,000 live partitions",
			(*rig).autoLive, 2 * time.Minute, ownServers,
		},
		{"live", "2,000 live partitions", (*rig).liveExpress, time.Minute, sharedServers},
		{
			"liveordered", "2,000 live partitions, in whole transactions",
			(*rig).liveTransaction, time.Minute, sharedServers,
		},
		{"live10k", "10,000 live partitions", (*rig).liveTenThousand, 90 * time.Second, ownServers},
		{
			"idle1k", "what 1,000 idle partitions ask of Temporal and Spanner under express",
			(*rig).idleExpress, time.Minute, ownServers,
		},
		{
			"table", "a table of 50,000 rows that the sink refuses, under express",
			(*rig).refusedTableExpress, time.Minute, ownServers,
		},
		{"tablewf", "the same under workflow", (*rig).refusedTableWorkflow, time.Minute, ownServers},
		{"keys", "2,000 of 40,000 keys held, and released", (*rig).heldKeys, time.Minute, ownServers},
		{"deadletters", "the same keys as dead letters", (*rig).deadLetters, time.Minute, ownServers},
		{
			"switch", "an update of 5,000 rows under workflow, and the switch to express",
			(*rig).switchToExpress, time.Minute, ownServers,
		},
	}},
	{"sinks", []scenario{
		{
			"kafka", "express into a fake Kafka cluster, and franz-go alone with the same records",
			(*rig).kafka, time.Minute, sharedServers,
		},
		{
			"bigquery", "express into a fake BigQuery, and Google's client alone with the same requests",
			(*rig).bigQuery, 90 * time.Second, sharedServers,
		},
		{"avro", "Kafka's Avro against Debezium's JSON", (*rig).avro, 2 * time.Minute, sharedServers},
		{"upserts", "BigQuery's replica against its changelog", (*rig).upserts, 2 * time.Minute, sharedServers},
		{"parquet", "Parquet against jsonl, and with 500 tables", (*rig).parquet, 4 * time.Minute, ownServers},
		{"longparquet", "Parquet with ten times the backlog", (*rig).longParquet, 6 * time.Minute, sharedServers},
		{
			"temporal", "a workflow for each change, and the SDK alone starting as many",
			(*rig).temporalSink, 2 * time.Minute, ownServers,
		},
	}},
	{
		"rest",
		[]scenario{
			{
				"packed", "the standard backlog and its readers, with 64 KiB in each message",
				(*rig).packedPeers, 3 * time.Minute, sharedServers,
			},
			{
				"latency", "from commit to webhook at a low rate, under express and workflow",
				(*rig).latency, time.Minute, ownServers,
			},
			{
				"roundtrip", "the default setting with 5 ms of round trip to Spanner, Temporal and the sink",
				(*rig).roundTrips, 3 * time.Minute, ownServers,
			},
			{
				"handover",
				"from a parent's last record to its child's first",
				(*rig).handOver,
				time.Minute,
				sharedServers,
			},
			{
				"slowsink", "the standard backlog to a sink that takes 20 ms a write",
				(*rig).slowSink, 90 * time.Second, sharedServers,
			},
			{
				"hotkey",
				"a backlog in which one key has half of the changes",
				(*rig).hotKey,
				2 * time.Minute,
				sharedServers,
			},
			{
				"failover", "from kill -9 of the only worker until a new one delivers",
				(*rig).failover, time.Minute, sharedServers,
			},
			{"large", "memory with a 10 MiB cell and a 100 MiB transaction", (*rig).large, 3 * time.Minute, ownServers},
			{
				"workflow", "the workflow setting, and empty child workflows",
				(*rig).keyWorkflows, 5 * time.Minute, ownServers,
			},
			{
				"idle", "what 10 idle partitions ask of Temporal and Spanner under workflow",
				(*rig).idleWorkflow, 2 * time.Minute, ownServers,
			},
			{"long", "memory with ten times the standard backlog", (*rig).longBacklog, 6 * time.Minute, sharedServers},
			{"tables", "memory with 2,000 tables of 500 columns", (*rig).manyTables, 3 * time.Minute, sharedServers},
			{"fleet", "ten times the workers, and ten times the pipelines", (*rig).fleet, 5 * time.Minute, ownServers},
			{
				"audit",
				"a replica's audit: speed, memory and its cost to the stream",
				(*rig).audits,
				6 * time.Minute,
				ownServers,
			},
			{
				"widebacklog",
				"memory with a backlog on 4,000 partitions",
				(*rig).wideBacklog,
				6 * time.Minute,
				ownServers,
			},
			{
				"hugetransaction", "memory with transactions of 500,000 small rows",
				(*rig).hugeTransactions, 3 * time.Minute, sharedServers,
			},
		},
	},
}

// named returns a set's scenarios, or the one scenario of that name, or none.
func named(name string) []scenario {
	for _, set := range sets {
		if set.name == name {
			return set.scenarios
		}
		if i := slices.IndexFunc(set.scenarios, func(s scenario) bool { return s.name == name }); i >= 0 {
			return set.scenarios[i : i+1]
		}
	}
	return nil
}

// choose keeps the order of the list, and runs no scenario twice.
func choose(only string) (chosen []scenario, err error) {
	for name := range strings.FieldsSeq(strings.ReplaceAll(only, ",", " ")) {
		scenarios := named(name)
		if scenarios == nil {
			return nil, fmt.Errorf("-only: there is no scenario or set %q; -help lists them", name)
		}
		for _, s := range scenarios {
			if !slices.ContainsFunc(chosen, func(c scenario) bool { return c.name == s.name }) {
				chosen = append(chosen, s)
			}
		}
	}
	return chosen, nil
}
