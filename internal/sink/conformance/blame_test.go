package conformance

import (
	"context"
	"net"
	"strings"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

var onGoogle = []string{"spanner", "bigtable", "firestore", "pubsub"}

var blamePromises = []promise{
	{"a refusal names each change that it is sure of", append([]string{"pubsub"}, onTables...), func(f *fixture) {
		value := `{"Name":["` + planted + `"]}`
		if f.on("pubsub") {
			value = user(strings.Repeat("x", 10_000_000), "")
		}
		first, second := insert(2, 1, value), insert(3, 1, value)
		err := f.try(insert(1, 1, user("Ann", "Oslo")), first, second, patch(3, 2, `{"City":"Rome"}`))
		f.fails(err, tideline.BadChange)
		var named []string
		for _, failure := range sink.Failures(err) {
			require.Empty(f, failure.Table)
			named = append(named, failure.ChangeID)
		}
		require.ElementsMatch(f, []string{first.ID, second.ID}, named)
	}},
	{"a refusal names a change that went alone", append([]string{"webhook"}, onSQL...), func(f *fixture) {
		if f.on(onSQL...) {
			f.createUsers("")
		}
		bad := insert(1, 1, user(planted, "Oslo"))
		require.Equal(f, bad.ID, sink.Classify(f.try(bad)).ChangeID)
		require.NotEqual(f,
			"good", sink.Classify(f.try(withID("good", insert(2, 1, user("Bo", "Bern"))), bad)).ChangeID)
	}},
	{"an unfit table is named as the source has it, and the others go on", onSQL, func(f *fixture) {
		f.createUsers("")
		members := tableOf("Members", 1, "Id", "INT64", "City", "BOOL")
		pets := tableOf("Pets", 1, "Id", "INT64")
		f.config.Rename = map[string]string{"Members": "Users"}
		f.source.tables = []schema.Table{members, pets}
		pet := changeOf(pets, tideline.Insert, userKey(1), 1, `{}`)
		f.failsForTable(f.try(pet, changeOf(members, tideline.Insert, userKey(1), 1, `{"City":true}`)),
			"Members", "cannot hold BOOL")
		f.write(pet)
		f.delivered(pets, pet)
	}},
	{"a missing table or column is its table's fault, and a missing version table is not", onSQL, func(f *fixture) {
		loose := f.open()
		f.config.FixedSchema = true
		require.Empty(f, sink.Classify(f.try(remove(1, 1))).Table)
		require.NoError(f, loose.Write(f.ctx, []tideline.Change{remove(1, 1)}))
		f.failsForTable(f.try(changeOf(tableOf("Pets", 1, "Id", "INT64"), tideline.Delete, userKey(1), 1, "")),
			"Pets", "missing")
		f.failsForTable(f.try(changeOf(tableOf("Users", 1, "Id", "INT64", "Age", "INT64"),
			tideline.Insert, userKey(1), 2, `{"Age":"7"}`)), "Users", `"Age"`)
	}},
	{"a required column that the source lacks is its table's fault", onSpanner, func(f *fixture) {
		f.createUsers(f.pick(", Born INT64 NOT NULL, Seen INT64 NOT NULL DEFAULT (0)",
			`, "Born" bigint NOT NULL, "Seen" bigint NOT NULL DEFAULT 0`))
		f.fails(f.check(), tideline.NeedsOperator, `"Born"`, "NOT NULL")
		f.failsForTable(f.try(insert(1, 1, user("Ann", "Oslo"))), "Users", `"Born"`)
		f.exec(f.pick("ALTER TABLE Users DROP COLUMN Born", `ALTER TABLE "Users" DROP COLUMN "Born"`))
		require.NoError(f, f.check())
		f.write(insert(1, 1, user("Ann", "Oslo")))
	}},
	{"a table named like an index is told so", onSpanner, func(f *fixture) {
		f.createUsers("")
		f.exec(f.pick("CREATE INDEX Pets ON Users (City)", `CREATE INDEX "Pets" ON "Users" ("City")`))
		f.failsForTable(f.try(changeOf(tableOf("Pets", 1, "Id", "INT64"), tideline.Delete, userKey(1), 1, "")),
			"Pets", "an index")
	}},
	{"no table is written among the version records", append([]string{"firestore"}, onSQL...), func(f *fixture) {
		table := tableOf("TidelineVersions", 1, "Id", "INT64")
		f.config.Naming, f.source.tables = tideline.NamingSnakeCase, []schema.Table{table}
		f.fails(f.check(), tideline.NeedsOperator, schema.VersionsTable)
		f.failsForTable(f.try(changeOf(table, tideline.Delete, userKey(1), 1, "")), table.Name, schema.VersionsTable)
	}},
	{"a quota says slow down, and for how long", onGoogle, func(f *fixture) {
		quota, err := status.New(codes.ResourceExhausted, "quota").
			WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(time.Hour)})
		require.NoError(f, err)
		failure := f.refusedWith(quota)
		require.Equal(f, tideline.SinkError{
			Class:      tideline.Transient,
			SlowDown:   true,
			RetryAfter: time.Hour,
			Hint:       failure.Hint,
			Err:        failure.Err,
		}, *failure)
	}},
	{"a disabled key or a lost permission is no fault of a row or table", onGoogle, func(f *fixture) {
		for _, refusal := range []*status.Status{
			status.New(codes.FailedPrecondition, "KMS key required by the resource is not accessible"),
			status.New(codes.PermissionDenied, "denied"),
		} {
			failure := f.refusedWith(refusal)
			require.Equal(f,
				tideline.SinkError{Class: tideline.NeedsOperator, Hint: failure.Hint, Err: failure.Err}, *failure)
			require.NotContains(f, failure.Hint, "appProfile")
		}
	}},
	{"an error that does not pass by itself is no outage", onGoogle, func(f *fixture) {
		f.fails(f.refusedWith(status.New(codes.DataLoss, "damaged")), tideline.NeedsOperator, "DataLoss")
	}},
	{"a topic that refuses valid messages needs an operator", []string{"pubsub"}, func(f *fixture) {
		f.fails(f.refusedWith(status.New(codes.InvalidArgument, "Message failed schema validation")),
			tideline.NeedsOperator, "schema")
	}},
}

func withID(id string, change tideline.Change) tideline.Change {
	change.ID = id
	return change
}

func (f *fixture) failsForTable(err error, table string, words ...string) {
	f.Helper()
	f.fails(err, tideline.NeedsOperator, words...)
	require.Equal(f, table, sink.Classify(err).Table)
}

// refusedWith returns the error of a write by a sink that has worked, once its
// service answers every call with a status that its emulator cannot give.
func (f *fixture) refusedWith(refusal *status.Status) *tideline.SinkError {
	require.NoError(f, f.persist(f.sink(), insert(1, 1, user("Ann", "Oslo"))))
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(f, err)
	service := grpc.NewServer(grpc.UnknownServiceHandler(func(any, grpc.ServerStream) error { return refusal.Err() }))
	go func() { _ = service.Serve(listener) }()
	defer service.Stop()
	servers := map[string]*server{
		"spanner":   spannerServer,
		"bigtable":  bigtableServer,
		"firestore": firestoreServer,
		"pubsub":    pubsubServer,
	}
	defer servers[f.backend].link.divert(listener.Addr().String())()

	ctx, cancel := context.WithTimeout(f.ctx, 20*time.Second)
	defer cancel()
	for { // the first call may meet the connection that was dropped
		err := f.sink().Write(ctx, []tideline.Change{insert(2, 1, user("Bo", "Bern"))})
		require.Error(f, err)
		if status.Code(err) != codes.Unavailable {
			return sink.Classify(err)
		}
	}
}
