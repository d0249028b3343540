package wire

import (
	"encoding/base64"
	"encoding/json"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/tideline-cdc/tideline"
)

// fuzzForm mutates the content of one row. Whatever is accepted must survive
// being stored in a queue and read back.
func fuzzForm(f *testing.F, name string, content func(*structpb.Value) []byte, row func([]byte) []byte) {
	random := rand.New(rand.NewPCG(3, 3))
	form := forms(random)[name]
	for range 8 {
		record, _ := randomRecord(random)
		f.Add(content(form.row(record)))
	}
	metadata := form.message()
	f.Fuzz(func(t *testing.T, input []byte) {
		message := protowire.AppendTag(append([]byte(nil), metadata...), fieldValues, protowire.BytesType)
		records, err := plainDecoder().decode(protowire.AppendBytes(message, row(input)))
		if err != nil {
			require.ErrorIs(t, err, ErrMalformed)
			return
		}
		require.NotEmpty(t, records)
		for _, record := range records {
			for _, c := range record.Changes {
				var stored tideline.Change
				require.NoError(t, json.Unmarshal(c.AppendJSON(nil), &stored))
				require.Equal(t, c.Key.String(), stored.Key.String())
				require.Equal(t, c.New, stored.New)
			}
		}
	})
}

func stringRow(text []byte) []byte { return append(appendHeader(nil, kindString, len(text)), text...) }

func encoded(v *structpb.Value) []byte { return must(proto.Marshal(v)) }

func FuzzStructForm(f *testing.F) { fuzzForm(f, "struct", encoded, func(b []byte) []byte { return b }) }

func FuzzJSONForm(f *testing.F) {
	fuzzForm(f, "json", func(v *structpb.Value) []byte { return []byte(v.GetStringValue()) }, stringRow)
}

func FuzzProtoForm(f *testing.F) {
	fuzzForm(f, "proto",
		func(v *structpb.Value) []byte { return must(base64.StdEncoding.DecodeString(v.GetStringValue())) },
		func(b []byte) []byte { return stringRow(base64.StdEncoding.AppendEncode(nil, b)) })
}

func FuzzChunks(f *testing.F) {
	random := rand.New(rand.NewPCG(4, 4))
	for range 8 {
		a, b := split(random, listOf([]*structpb.Value{randomValue(random, 4), randomValue(random, 4)}))
		f.Add(encoded(a), encoded(b))
	}
	f.Fuzz(func(t *testing.T, a, b []byte) {
		var c chunks
		if c.add(a) != nil || c.add(b) != nil {
			return
		}
		joined := c.take()
		var first, second, got structpb.Value
		if !canonical(a, &first) || !canonical(b, &second) {
			return
		}
		require.NoError(t, proto.Unmarshal(joined, &got))
		require.True(t, proto.Equal(merge(&first, &second), &got))
	})
}

// canonical reports whether b is a value as the generated code would write it.
func canonical(b []byte, into *structpb.Value) bool {
	return proto.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(b, into) == nil && string(encoded(into)) == string(b)
}
