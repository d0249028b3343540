package bigquery

import (
	"context"
	"errors"
	"net/url"
	"time"

	"cloud.google.com/go/bigquery/storage/apiv1/storagepb"
	"github.com/jackc/puddle/v2"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// maxIdle is how long a connection is kept unused. BigQuery closes idle ones,
// and that would show only as a failed write.
const maxIdle = time.Minute

// An appendBatch is the rows of one request.
type appendBatch struct {
	target *target
	rows   []row
}

type row struct {
	change *tideline.Change
	bytes  []byte
}

// A connection is one call of AppendRows, which serves one write at a time.
// With default streams it can write to any table of the dataset, so the number
// of connections does not grow with that of tables.
//
// The library's managedwriter does more than this, but blocks on a connection
// that hangs, whatever the context says.
type connection struct {
	ctx    context.Context
	close  context.CancelFunc
	stream storagepb.BigQueryWrite_AppendRowsClient
	// schemas has what the connection has told BigQuery of each table.
	schemas writerSchemas
}

// writerSchemas are by stream. A table's may not change on a connection: Google's
// guide says to reconnect, as its own clients do.
type writerSchemas map[string]*storagepb.ProtoSchema

// admit adds a target's schema, unless its table has another.
func (w writerSchemas) admit(c *target) bool {
	if known := w[c.stream]; known != nil && known != c.schema && !proto.Equal(known, c.schema) {
		return false
	}
	w[c.stream] = c.schema
	return true
}

// admitAll returns how many of the leading requests it admits.
func (w writerSchemas) admitAll(requests []appendBatch) int {
	for i := range requests {
		if !w.admit(requests[i].target) {
			return i
		}
	}
	return len(requests)
}

// sharingAConnection returns how many of the leading requests can. That is all,
// unless a table's columns changed in the middle of the write.
func sharingAConnection(requests []appendBatch) int { return make(writerSchemas).admitAll(requests) }

func newConnection(context.Context) (*connection, error) {
	ctx, cancel := context.WithCancel(context.Background())
	return &connection{ctx: ctx, close: cancel, schemas: make(writerSchemas)}, nil
}

func (s *Sink) connectionFor(ctx context.Context, requests []appendBatch) (*puddle.Resource[*connection], error) {
	for {
		lent, err := s.connections.Acquire(ctx)
		if err != nil {
			return nil, err
		}
		c := lent.Value()
		admitted := c.schemas.admitAll(requests)
		if admitted == len(requests) && (c.stream == nil || lent.IdleDuration() <= maxIdle) {
			return lent, nil
		}
		lent.Destroy()
	}
}

// send appends on a connection of its own.
func (s *Sink) send(ctx context.Context, requests []appendBatch) error {
	lent, err := s.connectionFor(ctx, requests)
	if err != nil {
		return s.dataset.Classify(err)
	}
	c := lent.Value()
	stillOpen := context.AfterFunc(ctx, c.close)
	refusals, err := s.exchange(ctx, c, requests)
	if stillOpen() && err == nil {
		lent.Release()
		return errors.Join(refusals...)
	}
	lent.Destroy()
	if err != nil {
		// The idle connections are as likely to be broken, or to know an old schema.
		s.connections.Reset()
		if ctx.Err() != nil {
			return s.dataset.Classify(ctx.Err())
		}
		return err
	}
	return errors.Join(refusals...)
}

// exchange sends all the requests, and reads their answers, which come in
// order. It returns the rows that were refused; an error ends the connection.
func (s *Sink) exchange(ctx context.Context, c *connection, requests []appendBatch) (refusals []error, err error) {
	if c.stream == nil {
		// The header takes the call to the table's region.
		routed := metadata.AppendToOutgoingContext(c.ctx,
			"x-goog-request-params", "write_stream="+url.QueryEscape(requests[0].target.stream))
		c.stream, err = s.client.AppendRows(routed)
		if err != nil {
			return nil, s.dataset.Classify(err)
		}
	}
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		for i := range requests {
			if c.stream.Send(requests[i].request()) != nil { // Recv has the cause
				return
			}
		}
	}()
	defer func() {
		if err != nil {
			c.close()
		}
		<-sent
	}()
	for i := range requests {
		a := &requests[i]
		answer, err := c.stream.Recv()
		if err == nil && len(answer.GetRowErrors()) == 0 {
			err = status.ErrorProto(answer.GetError())
		}
		if err != nil {
			return nil, s.classifyAppend(ctx, err, a)
		}
		for _, bad := range answer.GetRowErrors() {
			refusal := sink.BadChange(errors.New(bad.GetMessage()),
				"BigQuery refuses a row of table %q; `tideline status` shows its reason", a.target.name)
			if index := bad.GetIndex(); index >= 0 && index < int64(len(a.rows)) {
				refusal = sink.InChange(a.rows[index].change.ID, refusal)
			}
			refusals = append(refusals, refusal)
		}
	}
	return refusals, nil
}

func (a *appendBatch) request() *storagepb.AppendRowsRequest {
	rows := make([][]byte, len(a.rows))
	for i, row := range a.rows {
		rows[i] = row.bytes
	}
	return &storagepb.AppendRowsRequest{
		WriteStream: a.target.stream, TraceId: "tideline",
		Rows: &storagepb.AppendRowsRequest_ProtoRows{ProtoRows: &storagepb.AppendRowsRequest_ProtoData{
			WriterSchema: a.target.schema, Rows: &storagepb.ProtoRows{SerializedRows: rows},
		}},
	}
}
