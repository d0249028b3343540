package simulation

// An edit replaces the one place in a file under internal/ that has some text.
type edit struct{ file, right, wrong string }

// A bug is a fault that the product once had, or could have.
type bug struct {
	name  string
	edits []edit
}

var bugs = []bug{
	{"a watermark is sent that passes queued changes", []edit{{
		"engine/watermarks.go", "through := survey.Watermark()", "through := survey.Position()",
	}}},
	{"past: a child waits for a quiet parent whose row was pruned", []edit{
		{"engine/read/reader.go", "r.ledger.Finish(r.EndedAt())", "r.ledger.Finish(r.Position.Time)"},
		{"order/gate/gate.go", "return !g.At.After(readPosition)", "return false"},
	}},
	{"past: a reader keeps the span before", []edit{{
		"store/metadata/pipelines.go",
		"!current.StartTimestamp.Equal(p.ReadSpan.Start), !current.EndTimestamp.Time.Equal(p.ReadSpan.End):", "false:",
	}}},
	{"past: a worker does not learn of a queue that it appended to", []edit{{
		"engine/queue/index.go", "slices.Concat(touched.Begun, touched.Extended)", "slices.Clone(touched.Begun)",
	}}},
	{"past: a worker that cannot renew its lease writes on", []edit{{
		"engine/read/checkpoint/committer.go", "renewedAt.Add(c.leaseTime())", "renewedAt.Add(time.Hour)",
	}}},
	{"past: workers take each other's shards when the store stalls", []edit{
		{"control/monitor/takeover.go", "WithTimeout(ctx, failover/2)", "WithTimeout(ctx, time.Minute)"},
		{"control/monitor/takeover.go", "if err == nil && len(silent) > 0 {", "if false {"},
	}},
	{"past: a lost attempt records under the lease of its successor", []edit{{
		"store/metadata/checkpoint.go", "checkpoint.Lease == shard.Lease", "true",
	}}},
	{"past: a gate opens before its worker knows of the queues that the commit began", []edit{{
		"engine/read/checkpoint/committer.go", "c.Appended(receipts[s].Touched, entries)",
		"time.AfterFunc(50*time.Millisecond, func() { c.Appended(receipts[s].Touched, entries) })",
	}}},
	{"a new attempt does not wait out the lease before", []edit{{
		"engine/read/attempt.go", "wait.Sleep(a.leased, a.Overlap)", "wait.Sleep(a.leased, 0)",
	}}},
	{"a child does not wait for its parents", []edit{{
		"engine/read/gates.go", "On: metadata.PartitionIDs(row.ParentTokens)", "On: nil",
	}}},
	{"a move-in does not wait for its source", []edit{{
		"engine/read/gates.go", "metadata.PartitionIDs(record.MoveIn)", "metadata.PartitionIDs(nil)",
	}}},
	{"the stream does not wait for the snapshot", []edit{{
		"engine/read/gates.go", "row.ID == metadata.RootID && p.SnapshotAt.IsZero():", "row.ID == metadata.RootID:",
	}}},
	{"a position passes a write that is still out", []edit{{
		"engine/lane/keyed.go", "n < len(f.segments) && f.segments[n].pending == 0", "n < len(f.segments)",
	}}},
	{"a position passes what the sink has only accepted", []edit{{
		"engine/lane/receipts.go", "last < 0 && f.receipt.IsStored()", "last < 0",
	}}},
	{"a queue passes what the sink has only accepted", []edit{{
		"engine/lane/spill.go", "e.lastReceipt().Wait(ctx)", "ctx.Err()",
	}}},
	{"a queue gives up what the sink has only accepted", []edit{{
		"engine/write/writer.go", "w.Receipt().Wait(ctx)", "nil",
	}}},
	{"a query that closes cleanly ends its partition", []edit{{
		"stream/follower.go", "if f.lastRecords {", "if true {",
	}}},
	{"a resumed query skips the rest of a tie", []edit{{
		"order/position/position.go", "t.Equal(p.Time) && seen[id]", "t.Equal(p.Time) && len(seen) > 0",
	}}},
	{"the watermark ignores what is queued", []edit{{
		"store/metadata/survey.go", "least = earliest(least, key.Oldest)", "_ = key",
	}}},
	{"a late settlement removes what it did not apply", []edit{{
		"store/metadata/settle.go", "queues[s.Key.Hash].Head != s.Key.Head", `queues[s.Key.Hash].Hash == ""`,
	}}},
	{"a shard that moves does not learn of the queues", []edit{{
		"engine/read/attempt.go", "_, err := r.Queues.Recount(leasing); err != nil", "false",
	}}},
	{"a key passes its table's queue", []edit{{
		"store/metadata/queue.go", "ToKeyBehindTable && !queued", "ToKeyBehindTable && (!queued || true)",
	}}},
	{"nobody tries the drainer's failing keys again", []edit{{
		"engine/queue/drainer.go", "if len(failing) > 0 {", "if false {",
	}}},
	{"transactions do not wait for what is queued", []edit{{
		"engine/lane/transaction_line.go", "case l.queues.Any():", "case false:",
	}}},
	{"a restart writes part of a transaction again", []edit{{
		"engine/lane/transaction.go", "if !tx.CommitTime.Before(t.applied) {", "if true {",
	}}},
}
