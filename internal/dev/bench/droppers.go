package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync/atomic"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/tideline-cdc/tideline/internal/spannerdb"
)

// A reading is the task of a reader that drops what it gets: the ceiling for
// anything built on its client.
type reading struct {
	database, stream, start, end string
	tokens                       []string
}

func parseReading(args []string) reading {
	return reading{args[0], args[1], args[2], args[3], args[4:]}
}

func (r reading) query(token string) (sql string, params map[string]any) {
	return "SELECT ChangeRecord FROM READ_" + r.stream + "(@start_time, @end_time, @token, 10000)",
		map[string]any{"start_time": r.start, "end_time": r.end, "token": token}
}

// printSum reads all partitions at once, and prints the sum of their counts.
func (r reading) printSum(read func(token string) (int, error)) error {
	var group errgroup.Group
	var sum atomic.Int64
	for _, token := range r.tokens {
		group.Go(func() error {
			n, err := read(token)
			sum.Add(int64(n))
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	fmt.Println(sum.Load())
	return nil
}

func dropRows(ctx context.Context, r reading) error {
	db, err := spannerdb.Open(ctx, r.database, "")
	if err != nil {
		return err
	}
	defer db.Close()
	return r.printSum(func(token string) (rows int, err error) {
		sql, params := r.query(token)
		err = db.Single().Query(ctx, spanner.Statement{SQL: sql, Params: params}).Do(func(*spanner.Row) error {
			rows++
			return nil
		})
		return rows, err
	})
}

func dropBytes(ctx context.Context, r reading) error {
	conn, err := grpc.NewClient("passthrough:///"+os.Getenv("SPANNER_EMULATOR_HOST"),
		grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	spannerAPI := spannerpb.NewSpannerClient(conn)
	session, err := spannerAPI.CreateSession(ctx,
		&spannerpb.CreateSessionRequest{Database: r.database, Session: &spannerpb.Session{Multiplexed: true}})
	if err != nil {
		return err
	}
	return r.printSum(func(token string) (int, error) {
		sql, values := r.query(token)
		params, err := structpb.NewStruct(values)
		if err != nil {
			return 0, err
		}
		var codec weighingCodec
		call, err := spannerAPI.ExecuteStreamingSql(ctx, &spannerpb.ExecuteSqlRequest{
			Session: session.GetName(),
			Sql:     sql,
			Params:  params,
		}, grpc.ForceCodecV2(&codec))
		for err == nil {
			_, err = call.Recv()
		}
		if errors.Is(err, io.EOF) {
			err = nil
		}
		return codec.received, err
	})
}

// A weighingCodec takes only the size of each reply.
type weighingCodec struct{ received int }

func (*weighingCodec) Name() string { return "proto" }

func (*weighingCodec) Marshal(request any) (mem.BufferSlice, error) {
	data, err := proto.Marshal(request.(*spannerpb.ExecuteSqlRequest))
	return mem.BufferSlice{mem.SliceBuffer(data)}, err
}

func (c *weighingCodec) Unmarshal(reply mem.BufferSlice, _ any) error {
	c.received += reply.Len()
	return nil
}
