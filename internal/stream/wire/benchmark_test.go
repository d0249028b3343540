package wire

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/tideline-cdc/tideline/internal/stream"
)

// loneInserts returns messages that each hold one insert of a 200-byte row.
func loneInserts(f form) (messages [][]byte) {
	columns := []any{
		column("k", code("INT64"), 1), column("n", code("INT64"), 2), column("tie", code("INT64"), 3),
		column("a", code("STRING"), 4), column("b", code("STRING"), 5),
	}
	for i := range 64 {
		row := object{"n": "1", "tie": nil, "a": strings.Repeat("a", 100), "b": strings.Repeat("b", 100)}
		record := with(data("INSERT", columns, mod(object{"k": fmt.Sprint(i * 7919)}, row, object{})),
			"server_transaction_id", fmt.Sprint("transaction", i))
		messages = append(messages,
			must(proto.Marshal(&spannerpb.PartialResultSet{Values: []*structpb.Value{f.row(record)}})))
	}
	return messages
}

// reportCPU reports the process's CPU time, which a busy machine disturbs less than the clock.
func reportCPU(b *testing.B) (stop func()) {
	used := func() int64 {
		var usage syscall.Rusage
		require.NoError(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		return usage.Utime.Nano() + usage.Stime.Nano()
	}
	b.ReportAllocs()
	b.ResetTimer()
	before := used()
	return func() { b.ReportMetric(float64(used()-before)/float64(b.N), "cpu-ns/op") }
}

// BenchmarkMessageToJSON takes one record from its message to its line of JSON.
func BenchmarkMessageToJSON(b *testing.B) {
	for _, name := range []string{"struct", "json", "proto"} {
		b.Run(name, func(b *testing.B) {
			f, d := forms(rand.New(rand.NewPCG(1, 1)))[name], plainDecoder()
			messages := loneInserts(f)
			must(d.decode(f.message()))
			var line []byte
			defer reportCPU(b)()
			for i := range b.N {
				line = must(d.decode(messages[i%len(messages)]))[0].Changes[0].AppendJSON(line[:0])
			}
		})
	}
}

// BenchmarkQueryToJSON adds gRPC, with eight queries. It includes the server's cost.
func BenchmarkQueryToJSON(b *testing.B) {
	const queries = 8
	messages := loneInserts(anyForm)
	client := serve(b, stream.Form{}, func(_ *spannerpb.ExecuteSqlRequest, call grpc.ServerStream) error {
		err := call.SendMsg(anyForm.message())
		for i := 0; i < b.N/queries && err == nil; i++ {
			err = call.SendMsg(messages[i%len(messages)])
		}
		return err
	})
	defer reportCPU(b)()
	var group errgroup.Group
	for range queries {
		group.Go(func() error {
			var line []byte
			_, err := read(b.Context(), client, stream.Query{Heartbeat: time.Second}, func(r stream.Record) {
				line = r.Changes[0].AppendJSON(line[:0])
			})
			if errors.Is(err, io.EOF) {
				return nil
			}
			return err
		})
	}
	require.NoError(b, group.Wait())
}

// BenchmarkIdleQuery reports what an open query holds after a burst of records.
// It includes the server's side of the query.
func BenchmarkIdleQuery(b *testing.B) {
	const queries, burst = 2000, 64
	message := anyForm.message()
	for _, lone := range loneInserts(anyForm)[:burst] {
		message = append(message, lone...)
	}
	client := serve(b, stream.Form{}, func(_ *spannerpb.ExecuteSqlRequest, call grpc.ServerStream) error {
		err := call.SendMsg(message)
		<-call.Context().Done()
		return err
	})
	held := func() float64 {
		var stats runtime.MemStats
		for range 3 { // empties the pools, and shrinks the stacks
			runtime.GC()
		}
		runtime.ReadMemStats(&stats)
		return float64(stats.HeapAlloc + stats.StackInuse)
	}
	before, seen := held(), make(chan struct{})
	for range queries {
		go func() {
			_, _ = read(b.Context(), client, stream.Query{Heartbeat: time.Minute},
				func(stream.Record) { seen <- struct{}{} })
		}()
		for range burst {
			<-seen
		}
	}
	b.ReportMetric((held()-before)/queries, "B/query")
	b.ReportMetric(0, "ns/op")
}
