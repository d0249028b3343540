package simulation

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/api/option"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/replica/snapshot"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
	"github.com/tideline-cdc/tideline/internal/stream/wire"
)

// A shaped plan leaves out the items whose ID is 1 modulo this, and masks a column of the others.
const (
	filterModulus = 5
	maskedColumn  = "a"
)

const chunksATable = 3

// tables are those of the simulator's workloads.
var tables = []schema.Table{tableNamed("items"), tableNamed("items2")}

func tableNamed(name string) schema.Table {
	return schema.Table{Name: name, PrimaryKey: []string{"id"}, Columns: []tideline.Column{
		{Name: "id", Type: tideline.TypeInt64}, {Name: "n", Type: tideline.TypeInt64}, {Name: "tie", Type: tideline.TypeInt64},
		{Name: "a", Type: tideline.TypeString}, {Name: "b", Type: tideline.TypeString},
	}}
}

func idOf(key tideline.Key) int { return number(strings.Trim(string(key[0].Value), `"`)) }

// number reads a value of the simulator's rows, where an INT64 is a string.
func number(value any) int {
	n, _ := strconv.Atoi(fmt.Sprint(value)) // the checker finds a change that has no such row
	return n
}

// rowsAt returns a table's rows by ID, without their keys.
func rowsAt(changes []simulator.Change, table string, at time.Time) map[int]simulator.Row {
	rows := make(map[int]simulator.Row)
	for _, c := range changes {
		id := number(c.Keys["id"])
		switch {
		case c.Table != table || c.Commit.After(at):
		case c.Op == simulator.Delete:
			delete(rows, id)
		case c.Op == simulator.Insert:
			rows[id] = maps.Clone(c.New)
		default:
			maps.Copy(rows[id], c.New)
		}
	}
	return rows
}

// A modelSource has the rows that the timeline leaves, for snapshots.
type modelSource struct {
	*worker
	shape *shape.Shape
}

var errNoReplica = errors.New("only a replica has rows read by key or walked, and the simulation has none")

func (s modelSource) Now(ctx context.Context) (time.Time, error) {
	return time.Now(), s.link.pass(ctx, toSource)
}

func (s modelSource) TablesAt(ctx context.Context, _ time.Time, name string) ([]schema.Table, error) {
	return []schema.Table{tableNamed(name)}, s.link.pass(ctx, toSource)
}

func (s modelSource) Chunks(ctx context.Context, table schema.Table, at time.Time) (chunks []schema.Chunk, err error) {
	for i := range chunksATable {
		chunks = append(chunks, schema.Chunk{Table: table, At: at, Partition: []byte{byte(i)}})
	}
	return chunks, s.link.pass(ctx, toSource)
}

func (s modelSource) ReadChunk(ctx context.Context, chunk schema.Chunk, visit snapshot.Visit) error {
	table := chunk.Table
	rows := rowsAt(s.world.changes, table.Name, chunk.At)
	for _, id := range slices.Sorted(maps.Keys(rows)) {
		if id%chunksATable != int(chunk.Partition[0]) {
			continue
		}
		values, err := json.Marshal(rows[id])
		if err != nil {
			return err
		}
		key := tideline.Key{{Column: table.Columns[0], Value: fmt.Appendf(nil, `"%d"`, id)}}
		row := rowcodec.Change{Row: rowcodec.RowOf(table.Name, key.String()), Change: tideline.Change{
			ID: fmt.Sprint("snapshot-", table.Name, "-", id), Table: table.Name, Op: tideline.Insert, Key: key,
			New: values, Snapshot: true, CommitTime: chunk.At, Columns: table.Columns,
		}}
		if err := errors.Join(s.shape.Read(&row.Change), s.link.pass(ctx, toSource)); err != nil {
			return err
		}
		if row.Op == tideline.Delete { // it does not match the filter
			continue
		}
		if err := visit(row); err != nil {
			return err
		}
	}
	return nil
}

func (modelSource) ReadRows(context.Context, string, []tideline.Key) ([]tideline.Change, error) {
	return nil, errNoReplica
}

func (modelSource) Page(context.Context, schema.Table, tideline.Key, int, time.Time, snapshot.Visit) error {
	return errNoReplica
}

// openStream returns the product's client, over a pipe to the simulator.
func (w *worker) openStream(p *metadata.Pipeline, s *shape.Shape) *wire.Client {
	dial := func(ctx context.Context, _ string) (net.Conn, error) { return w.world.pipe.DialContext(ctx) }
	intercept := func(
		ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, options ...grpc.CallOption,
	) (grpc.ClientStream, error) {
		stream, err := open(ctx, desc, conn, method, options...)
		return distantStream{stream, ctx, w.link}, err
	}
	return wire.NewClientOn(s.Widen(p.Settings.Source), p.Form,
		option.WithEndpoint("passthrough:///simulator"), option.WithoutAuthentication(),
		option.WithGRPCDialOption(grpc.WithTransportCredentials(insecure.NewCredentials())),
		option.WithGRPCDialOption(grpc.WithContextDialer(dial)),
		option.WithGRPCDialOption(grpc.WithChainStreamInterceptor(intercept)))
}

type distantStream struct {
	grpc.ClientStream
	ctx  context.Context
	link *link
}

func (s distantStream) RecvMsg(message any) error {
	if err := s.link.pass(s.ctx, toSource); err != nil {
		return err
	}
	return s.ClientStream.RecvMsg(message)
}

// fixedSchema is the reviewer of a source whose schema never changes.
type fixedSchema struct{}

func (fixedSchema) Review(context.Context, *metadata.Store, string) error { return nil }
func (fixedSchema) Close()                                                {}
