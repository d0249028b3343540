package wire

import (
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/frontend"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/spannerdb"
	"github.com/tideline-cdc/tideline/internal/stream"
)

// decided has each way in which a call of ours may differ from that of Google's client, with the reason.
var decided = map[string]string{
	"header authorization":             "each client has a token of its own",
	"header x-goog-spanner-request-id": "each call has an ID of its own",
	"header x-goog-api-client":         "gccl, there, would claim that Google's hand-written client calls",
	"header x-goog-request-params":     "it names the session, and each client has its own",
	"field session":                    "each client has its own",
	"field seqno":                      "it orders the DML of a transaction, and is ignored for queries",
	"field query_options":              "the optimizer has no say in a stream's query",
}

func TestOurCallsDifferFromThoseOfGooglesClientOnlyByDecision(t *testing.T) {
	const database = "projects/p/instances/i/databases/d"
	source := tideline.Source{Database: database, Stream: "s", Role: "reader", Priority: "low"}
	front := throughFrontEnd(t)
	front.Grant(
		frontend.Binding{Principal: frontend.Principal, Role: frontend.FineGrainedAccessUser, Resource: database},
		frontend.Binding{Principal: frontend.Principal, Role: frontend.DatabaseRoleUser, Resource: database})
	start := time.Date(2026, 1, 2, 3, 4, 5, 678, time.UTC)

	client := NewClient(source, stream.Form{Dialect: schema.GoogleSQL})
	defer client.Close()
	_, err := read(t.Context(), client, stream.Query{Token: "t", Start: start, Heartbeat: time.Second}, nil)
	require.ErrorIs(t, err, io.EOF)
	ours := front.Requests()

	db, err := spannerdb.Open(t.Context(), source.Database, source.Role)
	require.NoError(t, err)
	defer db.Close()
	query := spanner.Statement{
		SQL:    "SELECT ChangeRecord FROM READ_s(@p1, @p2, @p3, @p4)",
		Params: map[string]any{"p1": start, "p2": spanner.NullTime{}, "p3": "t", "p4": 1000},
	}
	options := spanner.QueryOptions{Priority: spannerpb.RequestOptions_PRIORITY_LOW, RequestTag: "tideline"}
	rows := db.Single().QueryWithOptions(t.Context(), query, options)
	require.NoError(t, rows.Do(func(*spanner.Row) error { return nil }))
	googles := front.Requests()[len(ours):]

	require.Len(t, ours, 2, "a session and a query")
	require.Len(t, googles, 2)
	used := map[string]bool{}
	for i, our := range ours {
		require.Equal(t, googles[i].Method, our.Method)
		want, got := partsOf(googles[i]), partsOf(our)
		all := maps.Clone(want)
		maps.Copy(all, got)
		for part := range all {
			if want[part] != got[part] {
				used[part] = true
				assert.Contains(t, decided, part,
					"%s: Google's client sends %q, and ours %q", our.Method, want[part], got[part])
			}
		}
		assert.ElementsMatch(t, slices.Collect(maps.Keys(googles[i].Header)), slices.Collect(maps.Keys(our.Header)))
		for _, parts := range []map[string]string{want, got} {
			assert.Regexp(t, `^1\.[0-9a-f]{16}(\.[1-9]\d*){4}$`, parts["header x-goog-spanner-request-id"])
		}
		const libraries = "header x-goog-api-client"
		assert.Subset(t, strings.Fields(want[libraries]), strings.Fields(got[libraries]))
	}
	assert.NotEqual(t, ours[0].Header.Get(requestIDHeader), ours[1].Header.Get(requestIDHeader))
	assert.ElementsMatch(t, slices.Collect(maps.Keys(decided)), slices.Collect(maps.Keys(used)),
		"a decision is out of date")
	assert.Empty(t, front.Strays())
}

// throughFrontEnd points this process's clients at a front end, behind which every query is empty.
func throughFrontEnd(t *testing.T) *frontend.Server {
	serve(t, stream.Form{}, func(*spannerpb.ExecuteSqlRequest, grpc.ServerStream) error { return nil })
	front, err := frontend.Start(frontend.Options{Upstream: os.Getenv("SPANNER_EMULATOR_HOST")})
	require.NoError(t, err)
	t.Cleanup(front.Stop)
	for _, variable := range front.Env() {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, value)
	}
	return front
}

// partsOf returns a call's headers and its request's fields, as text.
func partsOf(r frontend.Request) map[string]string {
	parts := map[string]string{}
	for name, values := range r.Header {
		parts["header "+name] = strings.Join(values, ", ")
	}
	request := r.Message.ProtoReflect()
	request.Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		alone := request.New()
		alone.Set(field, value)
		parts["field "+string(field.Name())] = prototext.Format(alone.Interface())
		return true
	})
	return parts
}
