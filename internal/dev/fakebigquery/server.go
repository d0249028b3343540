// Package fakebigquery stands in for BigQuery, for which Google has no emulator.
// It serves the tables API over HTTP and the default streams of the Storage
// Write API over gRPC, and is as strict as Google's documentation: it decodes
// every row by its writer's schema, enforces the limits, refuses a whole request
// for one bad row, is slow to notice a new column, keeps a connection's first
// schema for a table, cuts decimals, and applies a dataset's defaults. It keeps
// upserts and deletes by their sequence numbers, and forgets a delete. It runs no SQL.
package fakebigquery

import (
	"errors"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"

	"cloud.google.com/go/bigquery/storage/apiv1/storagepb"
	rest "google.golang.org/api/bigquery/v2"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

// maxRequestBytes is the documented limit of an AppendRowsRequest.
const maxRequestBytes = 20_000_000

// A Row has a column's value under its name, and nothing for NULL. A value is
// a bool, int64, float64, string, []byte or time.Time, or a []any of those.
type Row map[string]any

// Faults change how one dataset answers.
type Faults struct {
	// Append, if it returns a gRPC status, ends the connection with it before
	// the request's rows are stored. It may also block.
	Append func(table string) error
	// LoseAnswer, if it returns true, ends the connection after they are stored.
	LoseAnswer func(table string) bool
	// Row returns the reason for which a row is refused, or "".
	Row func(Row) string
	// SchemaLag is how many requests with a new column are refused before new
	// connections know it. Those that wrote to the table before never do.
	SchemaLag int
	// Vague refuses those requests with a bare INVALID_ARGUMENT, and those to a
	// table that is missing or lags with PERMISSION_DENIED.
	Vague bool
	// TableLag is how many requests to a new table are refused as if it were missing.
	TableLag int
	// ReadOnly denies every change to tables and rows.
	ReadOnly bool
	// Forget counts rows once they are checked, and does not keep them.
	Forget bool
	// Observe is given each request, with its call's headers.
	Observe func(metadata.MD, *storagepb.AppendRowsRequest)
	// Divert is given each request, whose rows are counted without a check.
	Divert func(*storagepb.AppendRowsRequest)
}

// A Server is a running fake.
type Server struct {
	// HTTPAddr is for BIGQUERY_EMULATOR_HOST, and GRPCAddr for BIGQUERY_STORAGE_EMULATOR_HOST.
	HTTPAddr, GRPCAddr string

	http *http.Server
	grpc *grpc.Server

	mu       sync.Mutex
	datasets map[string]*Dataset
}

// A Dataset is the state of one dataset. It shares its server's lock.
type Dataset struct {
	mu       *sync.Mutex
	faults   Faults
	defaults rest.Dataset
	tables   map[string]*table
}

type table struct {
	rest.Table
	// visible is the schema that a new connection gets, which lags.
	visible []*rest.TableFieldSchema
	lag     int
	// unknown counts the requests that will not find the table.
	unknown int
	updates []time.Time
	rows    []Row
	count   int
	// versions has the upserts and deletes that stand, by key.
	versions map[string]version
}

// Start serves on two free ports of the loopback address.
func Start() (*Server, error) {
	web, webErr := net.Listen("tcp", "127.0.0.1:0")
	rpc, rpcErr := net.Listen("tcp", "127.0.0.1:0")
	if err := errors.Join(webErr, rpcErr); err != nil {
		return nil, err
	}
	s := &Server{HTTPAddr: web.Addr().String(), GRPCAddr: rpc.Addr().String(), datasets: make(map[string]*Dataset)}
	s.http = &http.Server{Handler: s.routes(), ReadHeaderTimeout: time.Minute}
	s.grpc = grpc.NewServer(grpc.MaxRecvMsgSize(2 * maxRequestBytes))
	storagepb.RegisterBigQueryWriteServer(s.grpc, &writeService{server: s})
	go func() { _ = s.http.Serve(web) }() // until Stop
	go func() { _ = s.grpc.Serve(rpc) }()
	return s, nil
}

// Stop ends every connection.
func (s *Server) Stop() {
	_ = s.http.Close()
	s.grpc.Stop()
}

// Env returns the variables that point a worker or a CLI at the server.
func (s *Server) Env() []string {
	return []string{"BIGQUERY_EMULATOR_HOST=" + s.HTTPAddr, "BIGQUERY_STORAGE_EMULATOR_HOST=" + s.GRPCAddr}
}

// CreateDataset takes a name of the form projects/P/datasets/D.
func (s *Server) CreateDataset(name string) *Dataset {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.datasets[name] = &Dataset{mu: &s.mu, tables: make(map[string]*table)}
	return s.datasets[name]
}

// SetFaults replaces the dataset's faults.
func (d *Dataset) SetFaults(faults Faults) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.faults = faults
}

// SetDefaults gives the dataset a default collation, and a default expiration for its tables.
func (d *Dataset) SetDefaults(collation string, expiration time.Duration) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.defaults = rest.Dataset{DefaultCollation: collation, DefaultTableExpirationMs: expiration.Milliseconds()}
}

// Amend changes a table or a view in place.
func (d *Dataset) Amend(name string, change func(*rest.Table)) {
	d.mu.Lock()
	defer d.mu.Unlock()
	change(&d.tables[name].Table)
}

// Put makes an empty table, in the place of any that has the name.
func (d *Dataset) Put(name string, fields ...*rest.TableFieldSchema) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.tables[name] = &table{
		Table:   rest.Table{Type: "TABLE", Etag: "0", Schema: &rest.TableSchema{Fields: fields}},
		visible: fields,
	}
}

// Drop removes a table or a view.
func (d *Dataset) Drop(name string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.tables, name)
}

// Tables returns the tables and views, by name.
func (d *Dataset) Tables() map[string]rest.Table {
	d.mu.Lock()
	defer d.mu.Unlock()
	tables := make(map[string]rest.Table)
	for name, t := range d.tables {
		tables[name] = t.Table
	}
	return tables
}

// Rows returns a table's rows, in the order of their arrival, or of their keys if they were upserts.
func (d *Dataset) Rows(name string) []Row {
	d.mu.Lock()
	defer d.mu.Unlock()
	if t := d.tables[name]; t != nil {
		return slices.Concat(t.rows, t.currentRows())
	}
	return nil
}

// Count returns how many rows all the tables were given, kept or not.
func (d *Dataset) Count() (n int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, t := range d.tables {
		n += t.count
	}
	return n
}
