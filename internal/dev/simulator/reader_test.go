package simulator_test

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	sim "github.com/tideline-cdc/tideline/internal/dev/simulator"
)

const patience = time.Minute

var (
	server    *sim.Server
	databases atomic.Int32
	forms     = map[string]sim.Config{
		"structs":     {},
		"jsonb":       {Dialect: sim.PostgreSQL},
		"proto":       {Mutable: true},
		"proto bytes": {Dialect: sim.PostgreSQL, Mutable: true},
	}
	notes = sim.NewTable("notes", sim.Key("id", sim.Int64), sim.Col("note", sim.String))
)

func TestMain(m *testing.M) {
	emulator, err := devstack.StartSpanner(context.Background(), devstack.SpannerOptions{})
	if err != nil {
		log.Fatal(err)
	}
	defer emulator.Stop()
	server, err = sim.Start(sim.Options{Upstream: emulator.Addr})
	if err != nil {
		log.Panic(err)
	}
	defer server.Stop()
	os.Setenv("SPANNER_EMULATOR_HOST", server.Addr)
	os.Setenv("SPANNER_DISABLE_BUILTIN_METRICS", "true")
	m.Run()
}

func eachForm(t *testing.T, test func(t *testing.T, config sim.Config)) {
	for name, config := range forms {
		t.Run(name, func(t *testing.T) { test(t, config) })
	}
}

// A reader queries one simulated stream, through Google's client or bare gRPC.
type reader struct {
	*sim.Stream
	t      testing.TB
	ctx    context.Context
	client *spanner.Client
	conn   *grpc.ClientConn
}

func serve(t testing.TB, tl *sim.Timeline) *reader {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	stream, err := server.CreateDatabase(
		ctx,
		fmt.Sprintf("projects/p/instances/sim/databases/db%d", databases.Add(1)),
		tl,
	)
	require.NoError(t, err)
	client, err := spanner.NewClientWithConfig(
		ctx,
		stream.Database,
		spanner.ClientConfig{DisableNativeMetrics: true, DatabaseRole: "auditor"},
	)
	require.NoError(t, err)
	t.Cleanup(client.Close)
	r := &reader{Stream: stream, t: t, ctx: ctx, client: client}
	r.connect()
	return r
}

// connect gives later bare queries a new connection.
func (r *reader) connect() {
	conn, err := grpc.NewClient("passthrough:///"+server.Addr, grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(r.t, err)
	r.t.Cleanup(func() { conn.Close() })
	r.conn = conn
}

func (r *reader) sql() string {
	switch config := r.Timeline.Config(); {
	case config.Dialect == sim.GoogleSQL:
		return "SELECT ChangeRecord FROM READ_changes(@p1, @p2, @p3, @p4)"
	case config.Mutable:
		return "SELECT * FROM spanner.read_proto_bytes_changes($1, $2, $3, $4, null)"
	}
	return `SELECT * FROM "spanner"."read_json_changes"($1, $2, $3, $4, null)`
}

func (r *reader) statement(token string, start, end time.Time) spanner.Statement {
	return spanner.Statement{SQL: r.sql(), Params: map[string]any{
		"p1": start, "p2": spanner.NullTime{Time: end, Valid: !end.IsZero()},
		"p3": spanner.NullString{StringVal: token, Valid: token != sim.Root}, "p4": 1000,
	}}
}

// open starts a query through Google's client.
func (r *reader) open(token string, start, end time.Time) (next func() record) {
	rows := r.client.Single().Query(r.ctx, r.statement(token, start, end))
	r.t.Cleanup(rows.Stop)
	return func() record {
		row, err := rows.Next()
		require.NoError(r.t, err)
		return r.decode(row.ColumnType(0), row.ColumnValue(0))
	}
}

func (r *reader) run(statement spanner.Statement) (records []record, err error) {
	err = r.client.Single().Query(r.ctx, statement).Do(func(row *spanner.Row) error {
		records = append(records, r.decode(row.ColumnType(0), row.ColumnValue(0)))
		return nil
	})
	return records, err
}

func (r *reader) read(token string, start, end time.Time) []record {
	records, err := r.run(r.statement(token, start, end))
	require.NoError(r.t, err)
	return records
}

// readAll follows the stream from its first partitions to its last record.
func (r *reader) readAll(start time.Time) map[string][]record {
	all := map[string][]record{}
	var follow func(token string, start time.Time)
	follow = func(token string, start time.Time) {
		if _, seen := all[token]; seen {
			return
		}
		all[token] = r.read(token, start, r.Timeline.Last())
		for _, rec := range all[token] {
			for _, child := range rec.Children {
				follow(child.Token, rec.Start)
			}
		}
	}
	follow(sim.Root, start)
	return all
}

func (r *reader) request(token string, start, end time.Time) *spannerpb.ExecuteSqlRequest {
	params := map[string]any{"p1": start.Format(time.RFC3339Nano), "p2": nil, "p3": nil, "p4": "1000"}
	if !end.IsZero() {
		params["p2"] = end.Format(time.RFC3339Nano)
	}
	if token != sim.Root {
		params["p3"] = token
	}
	values, err := structpb.NewStruct(params)
	require.NoError(r.t, err)
	return &spannerpb.ExecuteSqlRequest{Session: r.Database + "/sessions/s", Sql: r.sql(), Params: values}
}

// bare starts a query without a client's retries and merging.
func (r *reader) bare(token string, start, end time.Time) spannerpb.Spanner_ExecuteStreamingSqlClient {
	call, err := spannerpb.NewSpannerClient(r.conn).ExecuteStreamingSql(r.ctx, r.request(token, start, end))
	require.NoError(r.t, err)
	return call
}

// drain returns a call's messages, its whole values, and its end: io.EOF for OK.
func drain(
	call spannerpb.Spanner_ExecuteStreamingSqlClient,
) (messages []*spannerpb.PartialResultSet, values int, end error) {
	for {
		message, err := call.Recv()
		if err != nil {
			return messages, values, err
		}
		messages, values = append(messages, message), values+len(message.GetValues())
		if message.GetChunkedValue() {
			values--
		}
	}
}

// A record is any record of any form.
type record struct {
	Kind        string
	Commit      time.Time `json:"commit_timestamp"`
	Start       time.Time `json:"start_timestamp"`
	Timestamp   time.Time
	Sequence    string      `json:"record_sequence"`
	Transaction string      `json:"server_transaction_id"`
	Last        bool        `json:"is_last_record_in_transaction_in_partition"`
	Table       string      `json:"table_name"`
	Op          sim.Op      `json:"mod_type"`
	Records     json.Number `json:"number_of_records_in_transaction"`
	Partitions  json.Number `json:"number_of_partitions_in_transaction"`
	Mods        []mod
	Children    []child `json:"child_partitions"`
	In, Out     []string
}

type mod struct {
	Keys sim.Row
	New  sim.Row `json:"new_values"`
	Old  sim.Row `json:"old_values"`
}

type child struct {
	Token   string
	Parents []*string `json:"parent_partition_tokens"`
}

// plain turns a typed value into what encoding/json can write.
func plain(t *spannerpb.Type, v *structpb.Value) any {
	items := v.GetListValue().GetValues()
	switch t.GetCode() {
	case spannerpb.TypeCode_ARRAY:
		list := make([]any, len(items))
		for i, item := range items {
			list[i] = plain(t.GetArrayElementType(), item)
		}
		return list
	case spannerpb.TypeCode_STRUCT:
		object := map[string]any{}
		for i, field := range t.GetStructType().GetFields() {
			object[field.GetName()] = plain(field.GetType(), items[i])
		}
		return object
	case spannerpb.TypeCode_JSON:
		return json.RawMessage(v.GetStringValue())
	}
	return v.AsInterface()
}

func (r *reader) decode(t *spannerpb.Type, v *structpb.Value) (rec record) {
	if r.Timeline.Config().Mutable {
		return fromProto(r.decodeProto(v))
	}
	value := plain(t, v)
	if list, ok := value.([]any); ok {
		value = list[0]
	}
	text, err := json.Marshal(value)
	require.NoError(r.t, err)
	var kinds map[string]json.RawMessage
	require.NoError(r.t, json.Unmarshal(text, &kinds))
	for name, kind := range map[string]string{
		"data_change_record": "data", "heartbeat_record": "heartbeat", "child_partitions_record": "children",
	} {
		if body := kinds[name]; len(body) > len("[]") {
			if body[0] == '[' {
				body = body[1 : len(body)-1]
			}
			require.NoError(r.t, json.Unmarshal(body, &rec))
			rec.Kind = kind
		}
	}
	return rec
}

func (r *reader) decodeProto(v *structpb.Value) *spannerpb.ChangeStreamRecord {
	data, err := base64.StdEncoding.DecodeString(v.GetStringValue())
	require.NoError(r.t, err)
	message := &spannerpb.ChangeStreamRecord{}
	require.NoError(r.t, proto.Unmarshal(data, message))
	return message
}

func fromProto(m *spannerpb.ChangeStreamRecord) (rec record) {
	if h := m.GetHeartbeatRecord(); h != nil {
		return record{Kind: "heartbeat", Timestamp: h.GetTimestamp().AsTime()}
	}
	if e := m.GetPartitionEndRecord(); e != nil {
		return record{Kind: "end", Commit: e.GetEndTimestamp().AsTime(), Sequence: e.GetRecordSequence()}
	}
	if s := m.GetPartitionStartRecord(); s != nil {
		at := s.GetStartTimestamp().AsTime()
		rec = record{Kind: "children", Start: at, Commit: at, Sequence: s.GetRecordSequence()}
		for _, token := range s.GetPartitionTokens() {
			rec.Children = append(rec.Children, child{Token: token})
		}
		return rec
	}
	if e := m.GetPartitionEventRecord(); e != nil {
		rec = record{Kind: "event", Commit: e.GetCommitTimestamp().AsTime(), Sequence: e.GetRecordSequence()}
		for _, in := range e.GetMoveInEvents() {
			rec.In = append(rec.In, in.GetSourcePartitionToken())
		}
		for _, out := range e.GetMoveOutEvents() {
			rec.Out = append(rec.Out, out.GetDestinationPartitionToken())
		}
		return rec
	}
	d := m.GetDataChangeRecord()
	rec = record{
		Kind:        "data",
		Commit:      d.GetCommitTimestamp().AsTime(),
		Sequence:    d.GetRecordSequence(),
		Transaction: d.GetServerTransactionId(),
		Last:        d.GetIsLastRecordInTransactionInPartition(),
		Table:       d.GetTable(),
		Op:          sim.Op(d.GetModType().String()),
		Records: json.Number(
			fmt.Sprint(d.GetNumberOfRecordsInTransaction()),
		),
		Partitions: json.Number(fmt.Sprint(d.GetNumberOfPartitionsInTransaction())),
	}
	row := func(values []*spannerpb.ChangeStreamRecord_DataChangeRecord_ModValue) sim.Row {
		row := sim.Row{}
		for _, v := range values {
			row[d.GetColumnMetadata()[v.GetColumnMetadataIndex()].GetName()] = v.GetValue().AsInterface()
		}
		return row
	}
	for _, m := range d.GetMods() {
		rec.Mods = append(rec.Mods, mod{row(m.GetKeys()), row(m.GetNewValues()), row(m.GetOldValues())})
	}
	return rec
}

func kindsOf(records []record) (kinds []string) {
	for _, rec := range records {
		kinds = append(kinds, rec.Kind)
	}
	return kinds
}

// fiveRows has one row in P at each of the seconds 1 to 5.
func fiveRows(config sim.Config) *sim.Timeline {
	tl := sim.New(config, "P")
	for i := 1; i <= 5; i++ {
		tl.Commit(tl.At(float64(i)), notes.Insert("P", sim.Row{"id": i}))
	}
	return tl
}
