package kafka

import (
	"context"
	"encoding/json"
	"fmt"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/version"
)

var schemaless = []string{omitKeySchema, omitValueSchema}

// encoded returns the records of changes in Debezium's format, without a cluster.
func encoded(t *testing.T, env sink.Env, config tideline.SinkConfig, changes ...tideline.Change) []kgo.Record {
	config.Format, config.Brokers = debeziumFormat, []string{"127.0.0.1:9092"}
	b, err := openSink(t, env, config).encode(t.Context(), changes)
	require.NoError(t, err)
	return b.records
}

func filler(columns int) (text string) {
	for i := range columns {
		text += fmt.Sprintf(" f%d:INT64", i)
	}
	return text
}

func TestKeysHaveDebeziumsBytes(t *testing.T) {
	for _, c := range []struct{ name, columns, key, want string }{
		// By Java's hash "a" falls in bucket 1, "b" in 2, and "q" in 1 of 16 or 17 of 32.
		{
			"in the order of a hash map",
			"b:INT64:K q:INT64:K a:INT64:K",
			`{"b":"1","q":"2","a":"3"}`,
			`{"q":2,"a":3,"b":1}`,
		},
		{
			"that is nearly full",
			"b:INT64:K q:INT64:K a:INT64:K" + filler(9),
			`{"b":"1","q":"2","a":"3"}`,
			`{"q":2,"a":3,"b":1}`,
		},
		{
			"that has grown",
			"b:INT64:K q:INT64:K a:INT64:K" + filler(10),
			`{"b":"1","q":"2","a":"3"}`,
			`{"a":3,"b":1,"q":2}`,
		},
		{"Jackson's escapes", "a:STRING:K", `{"a":"<ü/\u000b\t\"\\🌊"}`, `{"a":"<ü/\u000B\t\"\\\uD83C\uDF0A"}`},
		{"Java's doubles", "a:FLOAT64:K b:FLOAT64:K c:FLOAT64:K d:FLOAT64:K e:FLOAT64:K f:FLOAT64:K",
			`{"a":9999999,"b":25000000,"c":0.001,"d":-0.00099,"e":0,"f":"Infinity"}`,
			`{"a":9999999.0,"b":2.5E7,"c":0.001,"d":-9.9E-4,"e":0.0,"f":"Infinity"}`},
		{
			"whole integers and NULL",
			"a:INT64:K b:DATE:k",
			`{"a":"-9223372036854775808","b":null}`,
			`{"a":-9223372036854775808,"b":null}`,
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			src := sourceOf("T " + c.columns)
			records := encoded(t, sink.Env{Source: src}, tideline.SinkConfig{Omit: schemaless},
				src.change("T", tideline.Insert, c.key, "{}"))
			require.Equal(t, c.want, string(records[0].Key))
		})
	}
}

func TestAKeysSchemaSaysWhichColumnsAreNullable(t *testing.T) {
	src := sourceOf("Visits b:UUID:k a:BYTES:K Page:STRING")
	records := encoded(t, sink.Env{Source: src}, tideline.SinkConfig{},
		src.change("Visits", tideline.Insert, `{"a":"AA==","b":null}`, "{}"))
	require.Equal(t, `{"schema":{"type":"struct","fields":[{"type":"bytes","optional":false,"field":"a"},`+
		`{"type":"string","optional":true,"name":"io.debezium.data.Uuid",`+
		`"version":1,"field":"b"}],"optional":false,"name":"Visits.Key"},`+
		`"payload":{"a":"AA==","b":null}}`, string(records[0].Key))
}

func TestARowKeepsItsKeyWhenColumnsAreAddedOrFiltered(t *testing.T) {
	facts := make(map[string]string)
	remember := func(_ context.Context, name, value string) (string, error) {
		if facts[name] == "" {
			facts[name] = value
		}
		return facts[name], nil
	}
	keyOf := func(src *source, hooks sink.Hooks, order ...string) string {
		config := tideline.SinkConfig{Omit: schemaless}
		if order != nil {
			config.KeyOrder = map[string][]string{"t": order}
		}
		return string(
			encoded(t, sink.Env{Source: src, Hooks: hooks}, config,
				src.change("T", tideline.Insert, `{"b":"1","q":"2"}`, "{}"))[0].Key)
	}
	narrow, wide := sourceOf("T b:INT64:K q:INT64:K"), sourceOf("T b:INT64:K q:INT64:K"+filler(11))
	require.Equal(t, `{"q":2,"b":1}`, keyOf(narrow, sink.Hooks{Remember: remember}))
	require.Equal(t, `{"b":1,"q":2}`, keyOf(wide, sink.Hooks{}), "Debezium itself would change the order")
	require.Equal(t, `{"q":2,"b":1}`, keyOf(wide, sink.Hooks{Remember: remember}))
	require.Equal(t, `{"b":1,"q":2}`, keyOf(narrow, sink.Hooks{Remember: remember}, "B", "Q"), "the setting wins")

	narrow.origin = wide.origin
	require.Equal(t, `{"b":1,"q":2}`, keyOf(narrow, sink.Hooks{}), "columns that the pipeline leaves out count")
}

func TestATableThatIsMadeAnewGetsItsNewKey(t *testing.T) {
	before, after := sourceOf("T a:INT64:K b:INT64"), sourceOf("T a:INT64 b:INT64:K")
	records := encoded(t, sink.Env{Source: after}, tideline.SinkConfig{Omit: schemaless},
		before.change("T", tideline.Insert, `{"a":"1"}`, `{"b":"2"}`),
		after.change("T", tideline.Insert, `{"b":"2"}`, `{"a":"1"}`))
	require.Equal(t, []string{`{"a":1}`, `{"b":2}`}, []string{string(records[0].Key), string(records[1].Key)})
}

func TestEnvelopesAreDebeziums(t *testing.T) {
	src := sourceOf("Orders Total:FLOAT64 Id:INT64:K Tags:ARRAY<INT64> Note:STRING")
	insert := src.change("Orders", tideline.Insert, `{"Id":"7"}`, `{"Note":"é","Tags":["1",null],"Total":3}`)
	insert.Transaction = tideline.Transaction{
		ID:              "dHg=",
		Tag:             "app=till",
		Sequence:        "00000010",
		Records:         3,
		Partitions:      2,
		LastInPartition: true,
	}
	update := src.change("Orders", tideline.Update, `{"Id":"7"}`, `{"Note":"b"}`)
	update.Partial, update.Columns = true, []tideline.Column{insert.Columns[1], insert.Columns[3]}
	remove := src.change("Orders", tideline.Delete, `{"Id":"7"}`, "")
	remove.Old = tideline.Values(`{"Note":"b"}`)
	read := insert
	read.Snapshot, read.Transaction = true, tideline.Transaction{}

	records := encoded(t, sink.Env{Source: src},
		tideline.SinkConfig{Connector: "old connector", Omit: schemaless}, insert, update, remove, read)
	require.Len(t, records, 5)
	require.Equal(t, "old_connector.Orders", records[0].Topic)
	sent := regexp.MustCompile(`"ts_ms":\d{13},"ts_us":\d{16},"ts_ns":\d{19},"transaction"`)
	require.Equal(t, `{"before":null,"after":{"Total":3.0,"Id":7,"Tags":[1,null],"Note":"é"},"source":{"version":"`+
		version.String()+`",`+
		`"connector":"spanner","name":"old `+
		`connector","ts_ms":1796117400123,"snapshot":"false","db":"d","sequence":"10",`+
		`"ts_us":1796117400123456,"ts_ns":1796117400123456000,"project_id":"p","instance_id":"i","database_id":"d",`+
		`"change_stream_name":"Everything","table":"Orders",`+
		`"server_transaction_id":"dHg=","low_watermark":null,"read_at_timestamp":null,`+
		`"number_records_in_transaction":3,"transaction_tag":"app=till",`+
		`"system_transaction":false,"value_capture_type":"NEW_ROW",`+
		`"partition_token":null,"mod_number":null,"is_last_record_in_transaction_in_partition":true,`+
		`"number_of_partitions_in_transaction":2},`+
		`"op":"c",SENT:null}`, sent.ReplaceAllString(string(records[0].Value), "SENT"))

	gist := func(record kgo.Record) string {
		var e struct {
			Before, After json.RawMessage
			Op            string
			Source        struct{ Snapshot string }
		}
		require.NoError(t, json.Unmarshal(record.Value, &e))
		return fmt.Sprintf("%s %s %s %s", e.Op, e.Before, e.After, e.Source.Snapshot)
	}
	require.Equal(t, `u {"Total":null,"Id":7,"Tags":null,"Note":null} `+
		`{"Total":null,"Id":7,"Tags":null,"Note":"b"} false`, gist(records[1]))
	require.Equal(t, `d {"Total":null,"Id":7,"Tags":null,"Note":"b"} null false`, gist(records[2]))
	require.Equal(t, kgo.Record{Topic: records[2].Topic, Key: records[2].Key, Headers: records[2].Headers}, records[3],
		"the tombstone")
	require.Equal(t, `r null {"Total":3.0,"Id":7,"Tags":[1,null],"Note":"é"} true`, gist(records[4]))
	require.Len(t, encoded(t, sink.Env{Source: src}, tideline.SinkConfig{Omit: []string{omitTombstones}}, remove), 1)
}

func TestARecordHasTheCaptureTypeOfItsOwnCommit(t *testing.T) {
	src := sourceOf("T Id:INT64:K")
	change := src.change("T", tideline.Insert, `{"Id":"1"}`, "{}")
	change.Capture = "NEW_VALUES" // the stream has NEW_ROW by now
	records := encoded(t, sink.Env{Source: src}, tideline.SinkConfig{Omit: schemaless}, change)
	require.Contains(t, string(records[0].Value), `"value_capture_type":"NEW_VALUES"`)
}

// conforms judges a payload by its schema, as Connect's converter would.
func conforms(t *testing.T, s connectSchema, value json.RawMessage) {
	if string(value) == "null" {
		require.True(t, s.Optional, "%s is null", s.Field)
		return
	}
	into := map[string]any{
		"boolean": new(bool),
		"int32":   new(int32),
		"int64":   new(int64),
		"float":   new(float32),
		"double":  new(float64),
		"bytes":   new([]byte),
		"string":  new(string),
	}
	switch s.Type {
	case "struct":
		var want, got []string
		for name, member := range tideline.Values(value).All() {
			conforms(t, s.Fields[len(got)], member)
			got = append(got, name)
		}
		for _, field := range s.Fields {
			want = append(want, field.Field)
		}
		require.Equal(t, want, got)
	case "array":
		var elements []json.RawMessage
		require.NoError(t, json.Unmarshal(value, &elements))
		for _, element := range elements {
			conforms(t, *s.Items, element)
		}
	default:
		require.NoError(t, json.Unmarshal(value, into[s.Type]), s.Field)
	}
}

func TestEveryValueConformsToItsSchemaAsColumnsComeAndGo(t *testing.T) {
	const before = "T Id:INT64:K A:BOOL B:FLOAT32 C:NUMERIC D:BYTES " +
		"E:JSON F:ENUM G:PROTO H:ARRAY<FLOAT64> I:GEOGRAPHY Gone:DATE"
	src := sourceOf(before)
	s := openSink(t, sink.Env{Source: src},
		tideline.SinkConfig{Format: debeziumFormat, Brokers: []string{"127.0.0.1:9092"}})
	early := src.change("T", tideline.Update, `{"Id":"1"}`,
		`{"A":true,"B":0.1,"C":"1.5","D":"AA==","E":"{}","F":"2",`+
			`"G":"CAE=","H":[1e+21,null],"I":{"x":1},"Gone":"2026-12-01"}`)
	write := func(change tideline.Change, want string) {
		b, err := s.encode(t.Context(), []tideline.Change{change})
		require.NoError(t, err)
		var value struct {
			Schema  connectSchema
			Payload json.RawMessage
		}
		require.NoError(t, json.Unmarshal(b.records[0].Value, &value))
		require.Equal(t, "shop.T.Envelope", value.Schema.Name)
		conforms(t, value.Schema, value.Payload)
		require.Contains(t, string(value.Payload), want)
	}
	write(early,
		`{"Id":1,"A":true,"B":0.1,"C":"1.5","D":"AA==","E":"{}","F":2,`+
			`"G":"CAE=","H":[1.0E21,null],"I":"{\"x\":1}","Gone":"2026-12-01"}`)
	*src = *sourceOf(strings.Replace(before, "Gone:DATE", "Added:INT64", 1))
	late := src.change("T", tideline.Insert, `{"Id":"2"}`, `{"Added":"5"}`)
	late.Snapshot = true
	write(late, `"I":null,"Added":5}`)
	write(early, `"Added":null,"Gone":"2026-12-01"}`)
	src.tables = nil
	s.debezium.envelopes.Forget("T")
	write(early, `"Gone":"2026-12-01"}`)
}

// kcat runs librdkafka's client, which shares no code with the sink's.
func kcat(t *testing.T, cluster *kfake.Cluster, input string, args ...string) string {
	path, err := exec.LookPath("kcat")
	require.NoError(t, err, "run `make setup`")
	command := exec.CommandContext(t.Context(), path,
		append([]string{"-b", cluster.ListenAddrs()[0], "-q"}, args...)...)
	var complaints strings.Builder
	command.Stdin, command.Stderr = strings.NewReader(input), &complaints
	output, err := command.Output()
	require.NoError(t, err, complaints.String())
	return string(output)
}

func TestAnotherClientReadsTheRecordsFromThePartitionsThatItChoosesItself(t *testing.T) {
	cluster := startCluster(t, kfake.SeedTopics(12, "shop.Albums", "theirs"))
	src := sourceOf("Albums SingerId:INT64:K AlbumId:INT64:K Title:STRING")
	s := openSink(t, sink.Env{Source: src},
		tideline.SinkConfig{Brokers: cluster.ListenAddrs(), Format: debeziumFormat, Omit: schemaless})
	var changes []tideline.Change
	var keys string
	for id := range 30 {
		changes = append(changes,
			src.change("Albums", tideline.Delete, fmt.Sprintf(`{"SingerId":"5","AlbumId":"%d"}`, id), ""))
		keys += fmt.Sprintf(`{"AlbumId":%d,"SingerId":5}|value`+"\n", id)
	}
	require.NoError(t, s.Write(t.Context(), changes))
	kcat(t, cluster, keys, "-P", "-t", "theirs", "-K", "|", "-X", "partitioner=murmur2_random")

	read := func(topic, format string) []string {
		return strings.Split(strings.TrimSpace(
			kcat(t, cluster, "", "-C", "-t", topic, "-e", "-Z", "-X", "fetch.wait.max.ms=10", "-f", format+`\n`)), "\n")
	}
	var tombstones []string
	last := make(map[string]string)
	for _, line := range read("shop.Albums", "%p %k|%s|%h") {
		parts := strings.Split(line, "|")
		require.Regexp(t, `^id=Albums.*,table=Albums,op=delete$`, parts[2])
		if parts[1] == "NULL" {
			require.Contains(t, last[parts[0]], `"op":"d"`, "a tombstone follows its delete")
			tombstones = append(tombstones, parts[0])
		}
		last[parts[0]] = parts[1]
	}
	require.Len(t, tombstones, len(changes))
	require.ElementsMatch(t, read("theirs", "%p %k"), tombstones)
}
