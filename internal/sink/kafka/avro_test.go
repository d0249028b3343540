package kafka

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"net/http"
	"testing"
	"time"

	"cloud.google.com/go/auth"
	"github.com/stretchr/testify/require"
	theirs "github.com/twmb/avro"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sr"
	"github.com/twmb/franz-go/pkg/sr/srfake"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// A fakeRegistry decodes records with another implementation of Avro.
type fakeRegistry struct {
	*srfake.Registry
	t *testing.T
}

func startRegistry(t *testing.T, options ...srfake.Option) fakeRegistry {
	r := fakeRegistry{srfake.New(options...), t}
	t.Cleanup(r.Close)
	return r
}

func (r fakeRegistry) config(format string) tideline.SinkConfig {
	return tideline.SinkConfig{
		Format: format, Brokers: []string{"127.0.0.1:9092"}, Avro: tideline.Avro{Registry: r.URL()},
	}
}

func (r fakeRegistry) encode(env sink.Env, format string, changes ...tideline.Change) []kgo.Record {
	b, err := openSink(r.t, env, r.config(format)).encode(r.t.Context(), changes)
	require.NoError(r.t, err)
	return b.records
}

func (r fakeRegistry) schemaOf(wire []byte) *theirs.Schema {
	client, err := sr.NewClient(sr.URLs(r.URL()))
	require.NoError(r.t, err)
	require.Zero(r.t, wire[0])
	found, err := client.SchemaByID(r.t.Context(), int(binary.BigEndian.Uint32(wire[1:])))
	require.NoError(r.t, err)
	parsed, err := theirs.Parse(found.Schema)
	require.NoError(r.t, err, found.Schema)
	return parsed
}

// decode returns a record as JSON, and its members.
func (r fakeRegistry) decode(schema *theirs.Schema, wire []byte) (string, map[string]json.RawMessage) {
	var record map[string]any
	rest, err := schema.Decode(wire[5:], &record)
	require.NoError(r.t, err)
	require.Empty(r.t, rest)
	text, err := json.Marshal(record)
	require.NoError(r.t, err)
	var members map[string]json.RawMessage
	require.NoError(r.t, json.Unmarshal(text, &members))
	return string(text), members
}

const (
	everyType = "T Id:INT64:K B:BOOL F:FLOAT32 D:FLOAT64 S:STRING Y:BYTES N:NUMERIC " +
		"At:TIMESTAMP U:UUID J:JSON A:ARRAY<INT64> E:ARRAY<STRING> Null:STRING"
	everyValue = `{"A":["-1",null],"At":"0001-01-01T00:00:00.000000001Z","B":true,"D":-0.1,"E":[],"F":1.5,` +
		`"J":"{\"a\":1}","N":"1.000000001","Null":null,"S":"ü\n","U":"u","Y":"AP8="}`
)

func TestDebeziumsAvroHasWhatItsJSONHas(t *testing.T) {
	src, r := sourceOf(everyType), startRegistry(t)
	update := src.change("T", tideline.Update, `{"Id":"-7"}`, everyValue)
	update.Old = tideline.Values(`{"S":"old"}`)
	update.Transaction = tideline.Transaction{
		ID: "t", Tag: "tag", Sequence: "0010", System: true, Records: 2, Partitions: 3,
	}
	copied := src.change("T", tideline.Insert, `{"Id":"8"}`, everyValue)
	copied.Snapshot = true
	changes := []tideline.Change{update, copied, src.change("T", tideline.Delete, `{"Id":"9"}`, "")}

	want := encoded(t, sink.Env{Source: src}, tideline.SinkConfig{Omit: schemaless}, changes...)
	records := r.encode(sink.Env{Source: src}, debeziumFormat, changes...)
	require.Len(t, records, len(want))
	require.Nil(t, records[3].Value, "the tombstone")
	for i, record := range records[:3] {
		key, _ := r.decode(r.schemaOf(record.Key), record.Key)
		require.JSONEq(t, string(want[i].Key), key)
		_, got := r.decode(r.schemaOf(record.Value), record.Value)
		for _, member := range []string{"before", "after", "source", "op", "transaction"} {
			value, _ := tideline.Values(want[i].Value).Get(member)
			require.JSONEq(t, string(value), string(got[member]), member)
		}
	}
	require.True(t, r.SubjectExists("shop.T-key") && r.SubjectExists("shop.T-value"))
}

func TestAnAbsentColumnAndANullStayDistinctAsColumnsComeAndGo(t *testing.T) {
	r := startRegistry(t)
	write := func(table, values string) []byte {
		src := sourceOf(table)
		return r.encode(sink.Env{Source: src}, "", src.change("T", tideline.Update, `{"Id":"7"}`, values))[0].Value
	}
	first := write("T Id:INT64:K A:STRING B:STRING C:STRING Gone:BOOL", `{"A":null,"C":"x","Gone":true}`)
	_, got := r.decode(r.schemaOf(first), first)
	require.JSONEq(t, `{"A":{"value":null},"B":null,"C":{"value":"x"},"Gone":{"value":true}}`, string(got["new"]))
	require.JSONEq(t, `{"Id":7}`, string(got["key"]))
	require.JSONEq(t, `"2026-12-01T09:30:00.123456000Z"`, string(got["commitTime"]))

	second := write("T Id:INT64:K A:STRING B:STRING C:BYTES New:INT64", `{"New":"1"}`)
	resolved, err := theirs.Resolve(r.schemaOf(first), r.schemaOf(second))
	require.NoError(t, err, "the new schema reads the old records")
	_, got = r.decode(resolved, first)
	require.JSONEq(t, `{"A":{"value":null},"B":null,"C":{"value":"eA=="},"New":null}`, string(got["new"]))

	r.decode(r.schemaOf(write(everyType, everyValue)), write(everyType, everyValue))
}

func TestTheConnectorsKeySchemaIsReusedAndKept(t *testing.T) {
	src, r := sourceOf("T a:INT64:K b:STRING:K"), startRegistry(t)
	r.SeedSchema("shop.T-key", 1, 77, sr.Schema{Schema: `{"type":"record","name":"Key","namespace":"T","fields":[` +
		`{"name":"b","type":["null","string"],"default":null},{"name":"a","type":"long"}],"connect.name":"T.Key"}`})
	facts := make(map[string]string)
	env := sink.Env{Source: src}
	env.Remember = func(_ context.Context, name, value string) (string, error) {
		if facts[name] == "" {
			facts[name] = value
		}
		return facts[name], nil
	}
	change := src.change("T", tideline.Insert, `{"a":"1","b":"x"}`, "{}")
	want := []byte{0, 0, 0, 0, 77, 2, 2, 'x', 2}
	require.Equal(t, want, r.encode(env, debeziumFormat, change)[0].Key)

	r.SeedSchema("shop.T-key", 2, 178, sr.Schema{Schema: `{"type":"record","name":"Key","namespace":"T","fields":[` +
		`{"name":"a","type":"long"},{"name":"b","type":"string"}]}`})
	require.Equal(t, want, r.encode(env, debeziumFormat, change)[0].Key)
}

func TestARegistryThatRefusesASchemaHoldsItsTable(t *testing.T) {
	src, r := sourceOf("T Id:INT64:K"), startRegistry(t)
	r.Intercept(func(w http.ResponseWriter, request *http.Request) bool {
		if request.Method == http.MethodPost {
			http.Error(w, `{"error_code":409,"message":"TYPE_MISMATCH at /fields/1"}`, http.StatusConflict)
		}
		return request.Method == http.MethodPost
	})
	s := openSink(t, sink.Env{Source: src}, r.config(""))
	changes := []tideline.Change{src.change("T", tideline.Insert, `{"Id":"1"}`, "{}")}
	_, err := s.encode(t.Context(), changes)
	require.Equal(t, "T", refusal(t, err, tideline.NeedsOperator, "shop.T-key", "TYPE_MISMATCH").Table)
	r.ClearInterceptors()
	_, err = s.encode(t.Context(), changes)
	require.NoError(t, err)
}

func TestTheRegistryIsSignedInTo(t *testing.T) {
	t.Setenv("TIDELINE_SECRET_RIGHT", "s3cr3t")
	t.Setenv("TIDELINE_SECRET_WRONG", "other")
	signIn := func(header string, config tideline.Avro, tokens auth.TokenProvider) error {
		config.Registry = startRegistry(t, srfake.WithAuth(header)).URL()
		r, err := newRegistry(config, tokens)
		require.NoError(t, err)
		defer r.close()
		_, err = r.latest(t.Context(), "subject")
		return err
	}
	const basic = "Basic bWU6czNjcjN0"
	require.NoError(t, signIn(basic, tideline.Avro{Username: "me", PasswordSecret: "right"}, nil))
	require.NoError(t, signIn("Bearer token", tideline.Avro{}, &fixedToken{Value: "token"}))
	refusal(t, signIn(basic, tideline.Avro{Username: "me", PasswordSecret: "wrong"}, nil),
		tideline.NeedsOperator, "sign-in")

	config := tideline.SinkConfig{
		Brokers: []string{"a:1"}, Avro: tideline.Avro{Registry: "https://a.example", Google: true},
	}
	require.Contains(t, problemsOf(config), googleRegistry)
}

func TestAWatermarkGoesToEveryPartitionInEachFormat(t *testing.T) {
	through := time.Date(2026, 12, 1, 0, 0, 0, 999_999, time.UTC)
	src, r := sourceOf("T Id:INT64:K", "U Id:INT64:K"), startRegistry(t)
	for want, config := range map[string]tideline.SinkConfig{
		`{"watermark":"2026-12-01T00:00:00.000999999Z"}`: {},

		`"low_watermark":1796083200001,.*"op":"m"`: {Format: debeziumFormat, Omit: schemaless},

		`"commitTime":"2026-12-01T00:00:00.000999999Z",.*"op":"watermark"`:   r.config(""),
		`"after":null,"before":null,"op":"m".*"low_watermark":1796083200001`: r.config(debeziumFormat),
	} {
		cluster := startCluster(t, kfake.SeedTopics(3, "shop.T", "shop.U"))
		config.Brokers, config.Watermarks = cluster.ListenAddrs(), tideline.Duration(time.Second)
		require.NoError(t, openSink(t, sink.Env{Source: src}, config).WriteWatermark(t.Context(), through))
		for _, topic := range []string{"shop.T", "shop.U"} {
			var partitions []int32
			for _, record := range recordsIn(t, cluster, topic) {
				partitions = append(partitions, record.Partition)
				value := string(record.Value)
				if config.Avro.Registry != "" {
					value, _ = r.decode(r.schemaOf(record.Value), record.Value)
				}
				require.Regexp(t, want, value)
			}
			require.ElementsMatch(t, []int32{0, 1, 2}, partitions)
		}
	}

	env := sink.Env{Source: src, Hooks: sink.Hooks{Watermark: func() time.Time { return through }}}
	config := tideline.SinkConfig{Watermarks: tideline.Duration(time.Second)}
	records := encoded(t, env, config, src.change("T", tideline.Insert, `{"Id":"1"}`, "{}"))
	require.Contains(t, string(records[0].Value), `"low_watermark":1796083200001`)
}
