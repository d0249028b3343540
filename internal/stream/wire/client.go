package wire

import (
	"context"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"golang.org/x/sync/semaphore"
	"google.golang.org/api/option"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/spannerdb"
	"github.com/tideline-cdc/tideline/internal/stream"
)

const (
	// sessionLife is a day less than the age at which Google's clients replace a multiplexed session.
	sessionLife = 6 * 24 * time.Hour
	// A query is given up as silent once it has missed three heartbeats, plus
	// this much for Spanner to start it.
	silenceSlack = 5 * time.Second
)

// A Client queries one change stream.
type Client struct {
	source      tideline.Source
	form        stream.Form
	slack       time.Duration
	workspaces  *sync.Pool
	connections connections
	bursts      *semaphore.Weighted
	// open counts the queries.
	open atomic.Int64

	// session is the multiplexed session that all queries share, or nil.
	session atomic.Pointer[session]
	// creating is a lock that a cancelled caller can stop waiting for.
	creating chan struct{}

	// strict is true once Spanner has refused an end for being too far from its start.
	strict atomic.Bool
}

type session struct {
	name    string
	created time.Time
}

func (s *session) usable() bool { return s != nil && time.Since(s.created) < sessionLife }

// NewClient returns a client, which connects when it is first used.
func NewClient(source tideline.Source, form stream.Form, options ...option.ClientOption) *Client {
	return &Client{
		source: source, form: form, slack: silenceSlack, bursts: semaphore.NewWeighted(mostBursts),
		workspaces: newWorkspaces(schema.Select(source)), creating: make(chan struct{}, 1),
		connections: connections{options: options},
	}
}

// Close closes the client's connections.
func (c *Client) Close() error { return c.connections.close() }

// strongRead is the only kind of transaction in which a stream can be queried.
var strongRead = &spannerpb.TransactionSelector{Selector: &spannerpb.TransactionSelector_SingleUse{
	SingleUse: &spannerpb.TransactionOptions{Mode: &spannerpb.TransactionOptions_ReadOnly_{
		ReadOnly: &spannerpb.TransactionOptions_ReadOnly{
			TimestampBound:      &spannerpb.TransactionOptions_ReadOnly_Strong{Strong: true},
			ReturnReadTimestamp: true,
		},
	}},
}}

func (c *Client) request(session string, q stream.Query) *spannerpb.ExecuteSqlRequest {
	// The name is safe to splice: a pipeline file allows only an identifier.
	sql := "SELECT ChangeRecord FROM READ_" + c.source.Stream + "(@p1, @p2, @p3, @p4)"
	if c.form.Dialect == schema.PostgreSQL {
		function := "read_json_"
		if c.form.Mutable {
			function = "read_proto_bytes_"
		}
		sql = `SELECT * FROM spanner."` + function + c.source.Stream + `"($1, $2, $3, $4, null)`
	}
	text := func(s string, null bool) *structpb.Value {
		if null {
			return structpb.NewNullValue()
		}
		return structpb.NewStringValue(s)
	}
	return &spannerpb.ExecuteSqlRequest{
		Session:     session,
		Transaction: strongRead,
		Sql:         sql,
		Params: &structpb.Struct{Fields: map[string]*structpb.Value{
			"p1": text(q.Start.UTC().Format(time.RFC3339Nano), false),
			"p2": text(q.End.UTC().Format(time.RFC3339Nano), q.End.IsZero()),
			"p3": text(q.Token, q.Token == ""),
			"p4": text(strconv.FormatInt(q.Heartbeat.Milliseconds(), 10), false),
		}},
		ParamTypes: map[string]*spannerpb.Type{
			"p1": {Code: spannerpb.TypeCode_TIMESTAMP}, "p2": {Code: spannerpb.TypeCode_TIMESTAMP},
			"p3": {Code: spannerpb.TypeCode_STRING}, "p4": {Code: spannerpb.TypeCode_INT64},
		},
		RequestOptions: &spannerpb.RequestOptions{Priority: Priority(c.source.Priority), RequestTag: "tideline"},
	}
}

// Priority returns the API's name for a priority.
func Priority(p tideline.Priority) spannerpb.RequestOptions_Priority {
	return spannerpb.RequestOptions_Priority(
		spannerpb.RequestOptions_Priority_value["PRIORITY_"+strings.ToUpper(string(p))])
}

// currentSession makes a session if there is none, or if it is old. Queries that
// are open go on with theirs.
func (c *Client) currentSession(ctx context.Context, conn *connection) (*session, error) {
	if s := c.session.Load(); s.usable() {
		return s, nil
	}
	select {
	case c.creating <- struct{}{}:
		defer func() { <-c.creating }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if s := c.session.Load(); s.usable() {
		return s, nil
	}
	created, err := conn.api.CreateSession(toLeader(c.withHeaders(ctx)), &spannerpb.CreateSessionRequest{
		Database: c.source.Database,
		Session:  &spannerpb.Session{Multiplexed: true, CreatorRole: c.source.Role},
	}, spannerdb.SessionRetry())
	if err != nil {
		return nil, err
	}
	// Without its monotonic reading, the age includes time that the host was suspended.
	s := &session{name: created.GetName(), created: time.Now().Round(0)}
	c.session.Store(s)
	return s, nil
}
