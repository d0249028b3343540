package frontend_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/longrunning/autogen/longrunningpb"
	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	api "cloud.google.com/go/spanner/apiv1"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/http2"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/frontend"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/spannerdb"
)

const counters = "CREATE TABLE counters (id INT64, n INT64) PRIMARY KEY (id)"

var (
	emulator  *devstack.Spanner
	databases atomic.Int32
)

func TestMain(m *testing.M) { devstack.RunWithSpanner(m, &emulator) }

// start points this process's clients at a new front end. It returns a database on which they have the roles.
func start(t *testing.T, roles ...frontend.Role) (front *frontend.Server, database string) {
	id := fmt.Sprint("db", databases.Add(1))
	database, err := emulator.CreateDatabase(t.Context(), id, schema.GoogleSQL, counters)
	require.NoError(t, err)
	front, err = frontend.Start(frontend.Options{Upstream: emulator.Addr, OperationTime: time.Millisecond})
	require.NoError(t, err)
	t.Cleanup(front.Stop)
	setenv(t, front.Env()...)
	for _, role := range roles {
		front.Grant(frontend.Binding{Principal: frontend.Principal, Role: role, Resource: database})
	}
	return front, database
}

func setenv(t *testing.T, variables ...string) {
	for _, variable := range variables {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, value)
	}
}

func open(t *testing.T, database string) *spannerdb.DB {
	db, err := spannerdb.Open(t.Context(), database, "")
	require.NoError(t, err)
	t.Cleanup(db.Close)
	return db
}

func query(t *testing.T, db *spannerdb.DB, sql string) error {
	return db.Single().Query(t.Context(), spanner.NewStatement(sql)).Do(func(*spanner.Row) error { return nil })
}

func TestAnyContentTypeButGRPCsOwnIsNotFound(t *testing.T) {
	front, _ := start(t)
	for contentType, want := range map[string]int{"application/grpc": 200, "application/grpc+proto": 404} {
		response, err := http.Post("https://"+front.Addr+spannerpb.Spanner_GetSession_FullMethodName, contentType, nil)
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
		require.Equal(t, want, response.StatusCode, contentType)
	}
}

func TestAConnectionCarriesAHundredCallsAndEndsWithGoAway(t *testing.T) {
	front, _ := start(t)
	conn, err := tls.Dial("tcp", front.Addr, &tls.Config{NextProtos: []string{"h2"}})
	require.NoError(t, err)
	defer conn.Close()
	_, err = io.WriteString(conn, http2.ClientPreface)
	require.NoError(t, err)
	framer := http2.NewFramer(conn, conn)
	require.NoError(t, framer.WriteSettings())
	frame, err := framer.ReadFrame()
	require.NoError(t, err)
	streams, _ := frame.(*http2.SettingsFrame).Value(http2.SettingMaxConcurrentStreams)
	require.EqualValues(t, 100, streams)

	front.GoAway()
	for frame.Header().Type != http2.FrameGoAway {
		frame, err = framer.ReadFrame()
		require.NoError(t, err)
	}
}

func TestACallNeedsAValidTokenAndItsRoutingHeaders(t *testing.T) {
	front, database := start(t, frontend.DatabaseReader)
	request := &spannerpb.CreateSessionRequest{Database: database}
	conn, err := grpc.NewClient(front.Addr, grpc.WithTransportCredentials(credentials.NewTLS(nil)))
	require.NoError(t, err)
	defer conn.Close()
	bare := func(headers ...string) error {
		ctx := metadata.AppendToOutgoingContext(t.Context(), headers...)
		_, err := spannerpb.NewSpannerClient(conn).CreateSession(ctx, request)
		return err
	}
	require.Equal(t, codes.Unauthenticated, status.Code(bare()))
	require.Equal(t, codes.Unauthenticated, status.Code(bare("authorization", "Bearer made-up")))

	options, err := spannerdb.ClientOptions()
	require.NoError(t, err)
	generated, err := api.NewClient(t.Context(), options...)
	require.NoError(t, err)
	defer generated.Close()
	_, err = generated.CreateSession(t.Context(), request)
	require.ErrorContains(t, err, "google-cloud-resource-prefix")
	token := front.Requests()[2].Header.Get("authorization")[0]
	require.ErrorContains(t, bare("authorization", token), "x-goog-request-params")
}

func TestAKeyStandsForItsPrincipalUntilItIsReplaced(t *testing.T) {
	front, database := start(t, frontend.DatabaseReader)
	const other = "other@test-project.iam.gserviceaccount.com"
	key, err := front.NewKey(other)
	require.NoError(t, err)
	setenv(t, key)
	require.Equal(t, codes.PermissionDenied, spanner.ErrCode(query(t, open(t, database), "SELECT 1")))

	front.Grant(frontend.Binding{Principal: other, Role: frontend.DatabaseReader, Resource: database})
	db := open(t, database)
	require.NoError(t, query(t, db, "SELECT 1"))
	_, err = front.NewKey(other)
	require.NoError(t, err)
	require.Equal(t, codes.Unauthenticated, spanner.ErrCode(query(t, db, "SELECT 1")))
}

func TestAReaderMayNeitherWriteNorListOperations(t *testing.T) {
	front, database := start(t, frontend.DatabaseReader)
	db := open(t, database)
	require.NoError(t, query(t, db, "SELECT 1"))
	_, err := db.Apply(t.Context(), []*spanner.Mutation{spanner.Delete("counters", spanner.AllKeys())})
	require.Equal(t, codes.PermissionDenied, spanner.ErrCode(err))
	require.Equal(t, codes.PermissionDenied, spanner.ErrCode(query(t, open(t, database+"x"), "SELECT 1")))

	admin, err := spannerdb.Admin(t.Context())
	require.NoError(t, err)
	defer admin.Close()
	list := &longrunningpb.ListOperationsRequest{Name: database + "/operations"}
	_, err = admin.ListOperations(t.Context(), list).Next()
	require.ErrorContains(t, err, "spanner.databaseOperations.list")
	front.Grant(frontend.Guide(database, database+"x")[1])
	_, err = admin.ListOperations(t.Context(), list).Next()
	require.NoError(t, err)
}

func TestTheGrantsAreThoseOfTheGuide(t *testing.T) {
	page, err := os.ReadFile("../../../docs/first-run.md")
	require.NoError(t, err)
	const instance = "projects/p/instances/i"
	source, store := instance+"/databases/source", instance+"/databases/metadata"
	places := map[string]frontend.Binding{
		"the source database":                    {Resource: source},
		"the metadata database":                  {Resource: store},
		"the instance, for the first start only": {Resource: instance, Until: store},
	}
	_, table, _ := strings.Cut(string(page), "| On | Role | For |\n|---|---|---|\n")
	table, _, _ = strings.Cut(table, "\n\n")
	var granted []frontend.Binding
	for line := range strings.Lines(table) {
		cells := strings.Split(line, "|")
		place, role := strings.TrimSpace(cells[1]), strings.TrimSpace(cells[2])
		if place == "the sink" {
			continue
		}
		require.Contains(t, places, place)
		binding := places[place]
		binding.Principal, binding.Role = frontend.Principal, frontend.Role(strings.Trim(role, "`"))
		if role == "a custom role with `spanner.databaseOperations.list`" {
			require.Regexp(t, `--permissions=spanner\.databaseOperations\.list\n`, string(page))
			require.Contains(t, string(page), "--role="+frontend.SchemaWatcher)
			binding.Role = frontend.SchemaWatcher
		}
		granted = append(granted, binding)
	}
	require.Equal(t, granted, frontend.Guide(source, store))
}

func TestASchemaChangesOnlyWhenItsOperationIsDone(t *testing.T) {
	front, database := start(t, frontend.DatabaseUser)
	admin, err := spannerdb.Admin(t.Context())
	require.NoError(t, err)
	defer admin.Close()
	release := front.HoldOperations()
	request := &databasepb.UpdateDatabaseDdlRequest{
		Database: database, OperationId: "add_note", Statements: []string{"ALTER TABLE counters ADD COLUMN note INT64"},
	}
	operation, err := admin.UpdateDatabaseDdl(t.Context(), request)
	require.NoError(t, err)
	require.Equal(t, database+"/operations/add_note", operation.Name())
	_, err = admin.UpdateDatabaseDdl(t.Context(), request)
	require.Equal(t, codes.AlreadyExists, status.Code(err))
	require.NoError(t, operation.Poll(t.Context()))
	require.False(t, operation.Done())
	db := open(t, database)
	require.ErrorContains(t, query(t, db, "SELECT note FROM counters"), "note")

	release()
	require.NoError(t, operation.Wait(t.Context()))
	require.NoError(t, query(t, db, "SELECT note FROM counters"))
	listed := 0
	list := &longrunningpb.ListOperationsRequest{Name: database + "/operations"}
	for op, err := range admin.ListOperations(t.Context(), list).All() {
		require.NoError(t, err)
		if strings.Contains(string(op.GetMetadata().GetValue()), "ADD COLUMN note") {
			listed++
		}
	}
	require.Equal(t, 1, listed)
	require.Len(t, front.Operations(database), 1)
}

func TestADatabaseCannotBeUsedWhileItIsCreated(t *testing.T) {
	front, source := start(t)
	database := source + "-new"
	front.Grant(frontend.Guide(source, database)...)
	release := front.HoldOperations()
	var creation errgroup.Group
	creation.Go(func() error { return spannerdb.Create(t.Context(), database, []string{counters}) })
	require.Eventually(t, func() bool { return len(front.Operations(database)) > 0 }, time.Minute, 10*time.Millisecond)
	require.Equal(t, codes.FailedPrecondition, spanner.ErrCode(query(t, open(t, database), "SELECT 1")))
	require.Equal(t, codes.AlreadyExists, status.Code(spannerdb.Create(t.Context(), database, nil)))

	release()
	require.NoError(t, creation.Wait())
	require.NoError(t, query(t, open(t, database), "SELECT n FROM counters"))
	require.Equal(t, codes.PermissionDenied, status.Code(spannerdb.Create(t.Context(), source+"-more", nil)),
		"the role for the first start is gone")
}

func TestOneClientsTransactionsRunSideBySideAndOutlastAnAbandonedOne(t *testing.T) {
	_, database := start(t, frontend.DatabaseUser)
	db := open(t, database)
	_, err := db.Apply(t.Context(), []*spanner.Mutation{spanner.Insert("counters", []string{"id", "n"}, []any{1, 0})})
	require.NoError(t, err)
	abandoned, err := spanner.NewReadWriteStmtBasedTransaction(t.Context(), db.Client)
	require.NoError(t, err)
	increment := spanner.NewStatement("UPDATE counters SET n = n + 1 WHERE id = 1")
	_, err = abandoned.Update(t.Context(), increment)
	require.NoError(t, err)

	const writers = 20
	var all errgroup.Group
	for range writers {
		all.Go(func() error {
			return db.Transact(t.Context(), func(ctx context.Context, txn *spanner.ReadWriteTransaction) error {
				_, err := txn.Update(ctx, increment)
				return err
			})
		})
	}
	require.NoError(t, all.Wait())
	_, err = abandoned.Commit(t.Context())
	require.Equal(t, codes.Aborted, spanner.ErrCode(err))
	row, err := db.Single().ReadRow(t.Context(), "counters", spanner.Key{1}, []string{"n"})
	require.NoError(t, err)
	var n int64
	require.NoError(t, row.Columns(&n))
	require.EqualValues(t, writers, n)
}
