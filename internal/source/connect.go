package source

import (
	"bytes"
	"context"
	"fmt"
	"slices"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/api/option"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/spannerdb"
	"github.com/tideline-cdc/tideline/internal/stream/wire"
)

// Google's client holds rows back until a resume token comes, up to 128 MiB for
// each read, and the emulator sends none. A made-up token releases them sooner.
const (
	maxHeldBytes = 4 << 20
	madeUpToken  = "tideline: cannot resume "
)

func connect(ctx context.Context, config tideline.Source, options []option.ClientOption) (*spannerdb.DB, error) {
	interceptors := grpc.WithChainStreamInterceptor(releaseRows, prioritize(wire.Priority(config.Priority)))
	return spannerdb.Open(ctx, config.Database, config.Role,
		append(slices.Clip(options), option.WithGRPCDialOption(interceptors))...)
}

type unhurried struct{}

// Unhurried returns a context whose reads have low priority, unless the pipeline names one.
func Unhurried(ctx context.Context) context.Context { return context.WithValue(ctx, unhurried{}, true) }

// prioritize gives every query and read the pipeline's priority, so that none can
// be forgotten. Spanner takes a request without one for HIGH.
func prioritize(priority spannerpb.RequestOptions_Priority) grpc.StreamClientInterceptor {
	return func(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string,
		open grpc.Streamer, options ...grpc.CallOption,
	) (grpc.ClientStream, error) {
		stream, err := open(ctx, desc, conn, method, options...)
		if err != nil {
			return nil, err
		}
		if priority == spannerpb.RequestOptions_PRIORITY_UNSPECIFIED && ctx.Value(unhurried{}) != nil {
			return prioritizedStream{stream, spannerpb.RequestOptions_PRIORITY_LOW}, nil
		}
		return prioritizedStream{stream, priority}, nil
	}
}

type prioritizedStream struct {
	grpc.ClientStream
	priority spannerpb.RequestOptions_Priority
}

func (s prioritizedStream) SendMsg(message any) error {
	switch request := message.(type) {
	case *spannerpb.ExecuteSqlRequest:
		request.RequestOptions = s.prioritized(request.GetRequestOptions())
	case *spannerpb.ReadRequest:
		request.RequestOptions = s.prioritized(request.GetRequestOptions())
	}
	return s.ClientStream.SendMsg(message)
}

func (s prioritizedStream) prioritized(options *spannerpb.RequestOptions) *spannerpb.RequestOptions {
	if options == nil {
		options = new(spannerpb.RequestOptions)
	}
	options.Priority = s.priority
	return options
}

func releaseRows(
	ctx context.Context,
	desc *grpc.StreamDesc,
	conn *grpc.ClientConn,
	method string,
	open grpc.Streamer,
	options ...grpc.CallOption,
) (grpc.ClientStream, error) {
	stream, err := open(ctx, desc, conn, method, options...)
	if err != nil || method != spannerpb.Spanner_StreamingRead_FullMethodName {
		return stream, err
	}
	return &releasingStream{ClientStream: stream}, nil
}

type releasingStream struct {
	grpc.ClientStream
	held, tokens int
}

// SendMsg fails a read that would resume from a made-up token, since some of
// its rows are out already.
func (s *releasingStream) SendMsg(message any) error {
	if read, ok := message.(*spannerpb.ReadRequest); ok && bytes.HasPrefix(read.GetResumeToken(), []byte(madeUpToken)) {
		return status.Error(codes.Aborted, "the read was cut off where it cannot resume")
	}
	return s.ClientStream.SendMsg(message)
}

func (s *releasingStream) RecvMsg(message any) error {
	err := s.ClientStream.RecvMsg(message)
	result, ok := message.(*spannerpb.PartialResultSet)
	if err != nil || !ok {
		return err
	}
	s.held += proto.Size(result)
	if len(result.GetResumeToken()) > 0 {
		s.held = 0
	} else if s.held >= maxHeldBytes {
		s.held, s.tokens = 0, s.tokens+1
		result.ResumeToken = fmt.Append([]byte(madeUpToken), s.tokens)
	}
	return nil
}
