package wire

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/order/position"
	"github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

func pick[T any](random *rand.Rand, among ...T) T { return among[random.IntN(len(among))] }

// randomRecord returns a record, and what it must decode to but for change IDs.
func randomRecord(random *rand.Rand) (object, stream.Record) {
	at := commitTime.Add(time.Duration(random.Int64N(1e12)))
	if random.IntN(5) == 0 {
		return object{
			"heartbeat_record": object{"timestamp": at.Format(time.RFC3339Nano)},
		}, stream.Record{Kind: stream.Heartbeat, Time: at}
	}
	key := tideline.Column{Name: "k", Type: tideline.TypeInt64}
	c := tideline.Change{
		Table:      pick(random, "T", "sales.Orders"),
		Op:         pick(random, tideline.Insert, tideline.Update, tideline.Delete),
		CommitTime: at,
		Transaction: tideline.Transaction{
			ID:       fmt.Sprint(random.Int()),
			Tag:      pick(random, "", "app=é"),
			Sequence: "00000002",
			System:   random.IntN(2) == 0,
			Records:  1 + random.IntN(500), Partitions: 1 + random.IntN(20), LastInPartition: random.IntN(2) == 0,
		},
		Columns: []tideline.Column{key},
	}
	columns, cells := []any{column("k", code("INT64"), 1)}, object{}
	var spelled []string
	for i := range 1 + random.IntN(5) {
		s, name := pick(random, samples...), fmt.Sprint("c", i)
		columns, cells[name] = append(columns, column(name, s.wire, i+2)), s.value
		c.Columns = append(c.Columns, tideline.Column{Name: name, Type: s.name})
		spelled = append(spelled, fmt.Sprintf("%q:%s", name, s.spelling))
	}
	random.Shuffle(len(columns), func(i, j int) { columns[i], columns[j] = columns[j], columns[i] })
	values := tideline.Values("{" + strings.Join(spelled, ",") + "}")
	newCells := object{}
	oldCells := object{}
	if c.Op != tideline.Delete {
		c.New, newCells = values, cells
	}
	if c.Op != tideline.Insert && random.IntN(2) == 0 {
		c.Old, oldCells = values, cells
	}
	capture := pick(random, "OLD_AND_NEW_VALUES", "NEW_VALUES", "NEW_ROW", "NEW_ROW_AND_OLD_VALUES")
	c.Capture = capture
	c.Partial = c.Op == tideline.Update && !strings.HasPrefix(capture, "NEW_ROW")

	want := stream.Record{
		Kind:        stream.Data,
		Time:        at,
		ID:          position.Identify(c.Transaction.ID, c.Transaction.Sequence),
		Transaction: c.Transaction,
	}
	var mods []any
	for i := range 1 + random.IntN(3) {
		mods = append(mods, mod(object{"k": fmt.Sprint(i)}, newCells, oldCells))
		c.Key = tideline.Key{{Column: key, Value: fmt.Appendf(nil, `"%d"`, i)}}
		want.Changes = append(want.Changes, rowcodec.Change{Change: c, Row: rowcodec.RowOf(c.Table, c.Key.String())})
	}
	record := data(strings.ToUpper(string(c.Op)), columns, mods...)
	for field, value := range (object{
		"commit_timestamp":                           at.Format(time.RFC3339Nano),
		"table_name":                                 c.Table,
		"value_capture_type":                         capture,
		"record_sequence":                            c.Transaction.Sequence,
		"server_transaction_id":                      c.Transaction.ID,
		"transaction_tag":                            c.Transaction.Tag,
		"is_system_transaction":                      c.Transaction.System,
		"number_of_records_in_transaction":           c.Transaction.Records,
		"number_of_partitions_in_transaction":        c.Transaction.Partitions,
		"is_last_record_in_transaction_in_partition": c.Transaction.LastInPartition,
	}) {
		with(record, field, value)
	}
	return record, want
}

func canBeCut(v *structpb.Value) bool {
	_, isString := v.GetKind().(*structpb.Value_StringValue)
	return isString || v.GetListValue() != nil
}

func listOf(items ...[]*structpb.Value) *structpb.Value {
	return structpb.NewListValue(&structpb.ListValue{Values: slices.Concat(items...)})
}

// split cuts a string or a list anywhere, its very ends included.
func split(random *rand.Rand, v *structpb.Value) (a, b *structpb.Value) {
	if v.GetListValue() == nil {
		text := []rune(v.GetStringValue())
		at := random.IntN(len(text) + 1)
		return structpb.NewStringValue(string(text[:at])), structpb.NewStringValue(string(text[at:]))
	}
	items := v.GetListValue().GetValues()
	at := random.IntN(len(items) + 1)
	if at == 0 || !canBeCut(items[at-1]) {
		return listOf(items[:at]), listOf(items[at:])
	}
	a, b = split(random, items[at-1])
	return listOf(items[:at-1], []*structpb.Value{a}), listOf([]*structpb.Value{b}, items[at:])
}

// merge is the rule in the comment on PartialResultSet.values, written naively.
func merge(a, b *structpb.Value) *structpb.Value {
	if a.GetListValue() == nil {
		return structpb.NewStringValue(a.GetStringValue() + b.GetStringValue())
	}
	left, right := a.GetListValue().GetValues(), b.GetListValue().GetValues()
	last := len(left) - 1
	if last < 0 || len(right) == 0 || !canBeCut(left[last]) || !canBeCut(right[0]) {
		return listOf(left, right)
	}
	return listOf(left[:last], []*structpb.Value{merge(left[last], right[0])}, right[1:])
}

// messagesOf spreads rows over messages at random, and cuts some of them.
func messagesOf(random *rand.Rand, f form, rows []*structpb.Value) (messages [][]byte) {
	current := &spannerpb.PartialResultSet{Metadata: f.metadata()}
	send := func(chunked bool) {
		values := must(proto.Marshal(&spannerpb.PartialResultSet{Values: current.GetValues()}))
		rest := must(proto.Marshal(&spannerpb.PartialResultSet{
			Metadata:     current.GetMetadata(),
			ChunkedValue: chunked,
			ResumeToken:  []byte("token"),
		}))
		unknown := protowire.AppendFixed32(protowire.AppendTag(nil, 900, protowire.Fixed32Type), 7)
		parts := [][]byte{
			values, rest, protowire.AppendString(protowire.AppendTag(unknown, 901, protowire.BytesType), "future"),
		}
		random.Shuffle(len(parts), func(i, j int) { parts[i], parts[j] = parts[j], parts[i] })
		messages = append(messages, slices.Concat(parts...))
		current = new(spannerpb.PartialResultSet)
	}
	for _, row := range rows {
		for random.IntN(3) > 0 {
			var head *structpb.Value
			head, row = split(random, row)
			current.Values = append(current.Values, head)
			send(true)
		}
		for current.Values = append(current.Values, row); random.IntN(3) == 0; {
			send(false)
		}
	}
	send(false)
	return messages
}

func TestAllFormsDecodeToTheSameChangesHoweverTheyAreCut(t *testing.T) {
	for seed := range uint64(150) {
		random := rand.New(rand.NewPCG(seed, 0))
		var records []object
		var want []stream.Record
		for range 5 {
			record, decoded := randomRecord(random)
			records, want = append(records, record), append(want, decoded)
		}
		all := forms(random)
		for _, name := range []string{"struct", "json", "proto"} {
			var rows []*structpb.Value
			for _, record := range records {
				rows = append(rows, all[name].row(record))
			}
			d := plainDecoder()
			var got []stream.Record
			for _, message := range messagesOf(random, all[name], rows) {
				decoded, err := d.decode(message)
				require.NoError(t, err, "seed %d, %s", seed, name)
				got = append(got, decoded...)
				clear(message) // as gRPC reuses its buffers
			}
			if name == "struct" { // the other forms must give the same IDs
				adoptIDs(want, got)
			}
			require.Equal(t, want, got, "seed %d, %s", seed, name)
			require.False(t, d.chunks.pending())
			require.Equal(t, "token", d.resumeToken)
		}
	}
}

func adoptIDs(want, got []stream.Record) {
	for i := range min(len(want), len(got)) {
		for j := range min(len(want[i].Changes), len(got[i].Changes)) {
			want[i].Changes[j].ID = got[i].Changes[j].ID
		}
	}
}

func randomValue(random *rand.Rand, depth int) *structpb.Value {
	if depth > 0 && random.IntN(3) > 0 {
		items := make([]*structpb.Value, random.IntN(4))
		for i := range items {
			items[i] = randomValue(random, depth-1)
		}
		return listOf(items)
	}
	return must(structpb.NewValue(pick[any](random, nil, true, 1.5, "", "é", strings.Repeat("x", 130))))
}

func TestChunksJoinAsANaiveMergeDoes(t *testing.T) {
	for seed := range uint64(2000) {
		random := rand.New(rand.NewPCG(seed, 1))
		whole := listOf([]*structpb.Value{randomValue(random, 5), randomValue(random, 5)})
		var c chunks
		naive, rest := listOf(), whole
		for left := random.IntN(6); left >= 0; left-- {
			piece := rest
			if left > 0 {
				piece, rest = split(random, rest)
			}
			naive = merge(naive, piece)
			require.NoError(t, c.add(must(proto.Marshal(piece))), "seed %d", seed)
		}
		require.True(t, proto.Equal(whole, naive), "seed %d: the test's own cuts are wrong", seed)
		require.Equal(t, must(proto.Marshal(naive)), []byte(c.take()), "seed %d", seed)
	}
}
