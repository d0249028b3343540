package postgres

import (
	"context"
	"encoding/binary"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/tideline-cdc/tideline/internal/sink"
)

const rollbackTimeout = 5 * time.Second

// A query is SQL whose parameters and results are in binary format.
type query struct {
	sql    string
	params [][]byte
	// row, if not nil, gets each row of the result, and must copy what it keeps.
	row func(values [][]byte)
	// table is the source table to blame if the query cannot run, if there is just one.
	table string
	// guards is true for a query that fails on purpose, if a table is not as it was described.
	guards bool
}

// send runs the queries in one round trip, as far as the first that fails.
// They are not prepared by name, which a pooler could not follow.
func send(ctx context.Context, conn *pgxpool.Conn, queries ...query) error {
	binaryFormat := []int16{pgtype.BinaryFormatCode}
	var batch pgconn.Batch
	for _, q := range queries {
		batch.ExecParams(q.sql, q.params, nil, binaryFormat, binaryFormat)
	}
	results := conn.Conn().PgConn().ExecBatch(ctx, &batch)
	done := 0
	for ; results.NextResult(); done++ {
		result := results.ResultReader()
		for read := queries[done].row; read != nil && result.NextRow(); {
			read(result.Values())
		}
		if _, err := result.Close(); err != nil {
			break
		}
	}
	err := results.Close()
	if done == len(queries) {
		return err
	}
	switch failed := queries[done]; {
	case failed.guards && hasCode(err, invalidText):
		return errOutdated
	case failed.table != "" && (hasCode(err, schemaClass, "0A", unreadyObject) || hasCode(err, routineClasses...)):
		return sink.InTable(failed.table, classify(err))
	default:
		return err
	}
}

// finish releases a connection whose transaction was to write, and ended with err.
//
// A read-only connection stays so, though its address may lead to the primary
// by now. The pool closes one that comes back inside a transaction, and a pooler
// then closes the server's end too. The pool's others are likely to be as bad.
func (d *database) finish(ctx context.Context, conn *pgxpool.Conn, err error) {
	if !hasCode(err, readOnly) {
		release(ctx, conn)
		return
	}
	conn.Release()
	d.pool.Reset()
}

// release ends an open transaction. If it cannot, the pool drops the connection.
func release(ctx context.Context, conn *pgxpool.Conn) {
	defer conn.Release()
	if conn.Conn().PgConn().TxStatus() != 'I' {
		ctx, cancel := context.WithTimeout(ctx, rollbackTimeout)
		defer cancel()
		_, _ = conn.Exec(ctx, "ROLLBACK")
	}
}

// An array is a parameter of one dimension, in PostgreSQL's binary format. It
// is built in place, since pgx would want each element as a value of its own.
type array struct {
	data   []byte
	length int
}

// arrayHeader is five numbers: dimensions, flags, element type, length and first index.
const arrayHeader = 20

// newArray has room for so many elements of about that size.
func newArray(element uint32, elements, size int) array {
	data := make([]byte, 0, arrayHeader+elements*(4+size))
	for _, number := range []uint32{1, 0, element, 0, 1} {
		data = binary.BigEndian.AppendUint32(data, number)
	}
	return array{data: data}
}

func add[T string | []byte](a *array, element T) {
	a.data = append(binary.BigEndian.AppendUint32(a.data, uint32(len(element))), element...)
	a.length++
}

func (a *array) addNull() {
	a.data = append(a.data, 0xff, 0xff, 0xff, 0xff)
	a.length++
}

func (a *array) addInt64(n int64) {
	a.data = binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint32(a.data, 8), uint64(n))
	a.length++
}

func (a *array) bytes() []byte {
	binary.BigEndian.PutUint32(a.data[12:], uint32(a.length))
	return a.data
}

// integer reads a result of type integer.
func integer(value []byte) int { return int(binary.BigEndian.Uint32(value)) }
