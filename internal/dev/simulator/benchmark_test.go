package simulator_test

import (
	"errors"
	"fmt"
	"io"
	"testing"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	sim "github.com/tideline-cdc/tideline/internal/dev/simulator"
)

// sizeCodec receives only the size of each message.
type sizeCodec struct{}

func (sizeCodec) Name() string { return "proto" }

func (sizeCodec) Marshal(v any) (mem.BufferSlice, error) {
	data, err := proto.Marshal(v.(proto.Message))
	return mem.BufferSlice{mem.SliceBuffer(data)}, err
}

func (sizeCodec) Unmarshal(data mem.BufferSlice, v any) error {
	*v.(*int) += data.Len()
	return nil
}

func (r *reader) discard(request *spannerpb.ExecuteSqlRequest, size *int) error {
	call, err := r.conn.NewStream(r.ctx, &grpc.StreamDesc{ServerStreams: true},
		"/google.spanner.v1.Spanner/ExecuteStreamingSql", grpc.ForceCodecV2(sizeCodec{}))
	if err != nil {
		return err
	}
	for err = call.SendMsg(request); err == nil; {
		err = call.RecvMsg(size)
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// BenchmarkBacklog includes the cost of a client that drops the bytes.
func BenchmarkBacklog(b *testing.B) {
	const records, partitions = 100_000, 8
	for name, config := range forms {
		b.Run(name, func(b *testing.B) {
			config.DiscardTruth = true
			tl := generate(b, sim.Workload{Config: config, Partitions: partitions, Backlog: records, ValueBytes: 200})
			r := serve(b, tl)
			var sizes [partitions]int
			for b.Loop() {
				var group errgroup.Group
				for i, p := range tl.Partitions() {
					request := r.request(p.Token, p.Start, tl.Last())
					group.Go(func() error { return r.discard(request, &sizes[i]) })
				}
				require.NoError(b, group.Wait())
			}
			var sent, bytes int
			for _, q := range r.Queries(sim.AnyPartition) {
				sent += q.Records
			}
			for _, size := range sizes {
				bytes += size
			}
			require.Equal(b, records*b.N, sent)
			b.ReportMetric(float64(sent)/b.Elapsed().Seconds(), "records/s")
			b.ReportMetric(float64(bytes)/float64(sent), "B/record")
		})
	}
}

// BenchmarkCommitAmongQuietPartitions goes from a commit to its receipt, which
// should cost the same however many other queries are open.
func BenchmarkCommitAmongQuietPartitions(b *testing.B) {
	for _, partitions := range []int{10, 10_000} {
		b.Run(fmt.Sprint(partitions), func(b *testing.B) {
			tl := generate(
				b,
				sim.Workload{
					Config:     sim.Config{DiscardTruth: true, Tables: []*sim.Table{notes}},
					Partitions: partitions,
				},
			)
			r := serve(b, tl)
			var token string
			var call spannerpb.Spanner_ExecuteStreamingSqlClient
			for i, p := range tl.Partitions() {
				if i%100 == 0 {
					r.connect()
				}
				request := r.request(p.Token, p.Start, noEnd)
				request.Params.Fields["p4"] = structpb.NewStringValue("300000") // no heartbeat after the first
				var err error
				call, err = spannerpb.NewSpannerClient(r.conn).ExecuteStreamingSql(r.ctx, request)
				require.NoError(b, err)
				_, err = call.Recv()
				require.NoError(b, err)
				token = p.Token
			}
			for b.Loop() {
				tl.Commit(sim.Now, notes.Insert(token, sim.Row{"id": 1}))
				_, err := call.Recv()
				require.NoError(b, err)
			}
		})
	}
}
