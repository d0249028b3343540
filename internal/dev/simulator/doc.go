// Package simulator serves Spanner change streams from timelines whose truth is
// known, and shows what Google's emulator cannot: real key ranges,
// MUTABLE_KEY_RANGE, tied timestamps, undamaged values, and faults.
//
// A [Server] is a proxy in front of the emulator, so one SPANNER_EMULATOR_HOST
// serves a whole test. It answers the change stream queries of its simulated
// databases and passes everything else on. A simulated database exists
// upstream, with its tables and stream, but its tables there are empty unless a
// [Writer] fills them.
//
// # Scripting a timeline
//
// Partitions are named by their tokens. The default start is ten minutes ago,
// so these commits are a backlog:
//
//	orders := simulator.NewTable("orders", simulator.Key("id", simulator.Int64), simulator.Col("note",
//
// simulator.String))
//
//	tl := simulator.New(simulator.Config{Dialect: simulator.PostgreSQL}, "A", "B")
//	tl.Commit(tl.At(10), orders.Insert("B", simulator.Row{"id": 1, "note": "new"}))
//	tl.Merge(tl.At(20), "C", "A", "B")
//	tl.Commit(tl.At(30), orders.Update("C", simulator.Row{"id": 1, "note": "paid"}))
//
//	server, err := simulator.Start(simulator.Options{Upstream: emulator.Addr})
//	defer server.Stop()
//	stream, err := server.CreateDatabase(ctx, emulator.Instance+"/databases/shop", tl)
//	t.Setenv("SPANNER_EMULATOR_HOST", server.Addr)
//
// A record with a later time is served when the clock reaches it, and the time
// [Now] appends to a timeline that is being read. A script that describes
// something the service cannot do, such as a commit to a partition that has
// ended, panics with the reason.
//
// # Generating one
//
// [Generate] makes a timeline from a seeded [Workload]: [Mixed] is a minute with
// some of everything, and [Long] a backlog of hours or days. Either way,
// [Timeline.Changes] and [Timeline.Rows] give the truth to compare a sink with.
//
// # Manners
//
// Where the service's documentation leaves a choice, a switch makes it:
// [Stream.SetStrictWindow], [Stream.SetOneRecordAMessage],
// [Stream.SetPastHeartbeats] and [Stream.PoseAsEmulator].
//
// # Schema changes and roles
//
// [Timeline.Alter] changes a table, and [Timeline.FillDefault] streams a new column's
// default. [Server.ListStatement] stages a rename, and [Server.SetMemberships] roles.
//
// # Faults
//
// All can be switched while readers run. [Stream.Inject] scripts the end of one
// query, [Stream.SetChaos] draws faults and chunking from a seed,
// [Stream.Interrupt] strikes the open queries, [Stream.Hold], [Stream.Slow] and
// [Stream.SlowStart] delay a partition, [Stream.SetRetention] expires records,
// [Stream.ExpireSessions] sessions, and [Server.Fail] fails the calls to any
// database. [Timeline.Malformed], [Timeline.Raw] and [Config.UnknownFields]
// stage records that a reader does not expect.
//
// [Stream.Queries], [Stream.Sent] and [Server.Calls] tell what the readers did.
//
// The package shares no code with Tideline's decoder, so that the two cannot
// share a mistake. The directory cmd/simulator runs it as a process.
package simulator
