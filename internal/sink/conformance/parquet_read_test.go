package conformance

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"io"
	"math"
	"math/big"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/parquet-go/parquet-go"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
)

var binaryTypes = regexp.MustCompile("BYTES|PROTO")

// A parquetRow has a row's columns as a change's JSON spells them.
type parquetRow struct{ cells map[string]json.RawMessage }

// changes reads the files back.
func (l lake) changes() (changes []tideline.Change) {
	files := l.files()
	for _, name := range l.names() {
		steps := strings.Split(name, "/")
		require.Len(l, steps, 3)
		tableName, err := url.PathUnescape(steps[0])
		require.NoError(l, err)
		i := slices.IndexFunc(l.source.tables, func(t schema.Table) bool { return t.Name == tableName })
		table := typesTable()
		if i >= 0 {
			table = l.source.tables[i]
		}
		for _, row := range readParquet(l.T, files[name], table.Columns...) {
			changes = append(changes, row.asChange(l.T, table))
		}
	}
	return changes
}

func (r parquetRow) asChange(t *testing.T, table schema.Table) tideline.Change {
	var parts, cells []string
	for _, column := range table.KeyColumns() {
		parts = append(parts, string(r.cells[column.Name]))
	}
	for _, column := range table.Columns {
		if !table.IsKey(column.Name) {
			cells = append(cells, quoted(column.Name)+":"+string(r.cells[column.Name]))
		}
	}
	op := tideline.Op(strings.Trim(string(r.cells["_op"]), `"`))
	c := changeOf(table, op, keyOf(table, parts...), 0, "{"+strings.Join(cells, ",")+"}")
	require.NoError(t, json.Unmarshal(r.cells["_id"], &c.ID))
	require.NoError(t, json.Unmarshal(r.cells["_commit_time"], &c.CommitTime))
	return c
}

// readParquet needs the source's columns only to tell bytes from text.
func readParquet(t *testing.T, file []byte, source ...tideline.Column) (rows []parquetRow) {
	reader := parquet.NewReader(bytes.NewReader(file))
	fields := reader.Schema().Fields()
	for {
		read := make([]parquet.Row, 1)
		if n, err := reader.ReadRows(read); n == 0 {
			require.ErrorIs(t, err, io.EOF)
			return rows
		}
		var nanos map[string][]int
		if last := read[0][len(read[0])-1]; !last.IsNull() {
			require.NoError(t, json.Unmarshal(last.ByteArray(), &nanos))
		}
		row := parquetRow{make(map[string]json.RawMessage)}
		read[0].Range(func(column int, values []parquet.Value) bool {
			name := fields[column].Name()
			isBinary := column < len(source) && binaryTypes.MatchString(string(source[column].Type))
			row.cells[name] = json.RawMessage(spellColumn(fields[column], values, nanos[name], isBinary))
			return true
		})
		rows = append(rows, row)
	}
}

func spellColumn(node parquet.Node, values []parquet.Value, nanos []int, isBinary bool) string {
	nanos = append(nanos, make([]int, len(values))...)
	switch {
	case values[0].DefinitionLevel() == 0:
		return "null"
	case node.Leaf():
		return spellValue(node, values[0], nanos[0], isBinary)
	case values[0].DefinitionLevel() == 1:
		return "[]"
	}
	var elements []string
	for i, value := range values {
		elements = append(elements, spellValue(node.Fields()[0].Fields()[0], value, nanos[i], isBinary))
	}
	return "[" + strings.Join(elements, ",") + "]"
}

func spellValue(node parquet.Node, v parquet.Value, nanos int, isBinary bool) string {
	switch {
	case v.IsNull():
		return "null"
	case v.Kind() == parquet.Boolean:
		return strconv.FormatBool(v.Boolean())
	case v.Kind() == parquet.Float:
		return spellFloat(float64(v.Float()), 32)
	case v.Kind() == parquet.Double:
		return spellFloat(v.Double(), 64)
	case v.Kind() == parquet.Int32:
		return quoted(time.Unix(0, 0).UTC().AddDate(0, 0, int(v.Int32())).Format(time.DateOnly))
	case strings.HasPrefix(node.Type().String(), "TIMESTAMP"):
		return quoted(time.UnixMicro(v.Int64()).Add(time.Duration(nanos)).UTC().Format(time.RFC3339Nano))
	case v.Kind() == parquet.Int64:
		return quoted(strconv.FormatInt(v.Int64(), 10))
	case v.Kind() == parquet.FixedLenByteArray:
		n := new(big.Int).SetBytes(v.ByteArray())
		if n.Bit(127) == 1 {
			n.Sub(n, new(big.Int).Lsh(big.NewInt(1), 128))
		}
		text := new(big.Rat).SetFrac(n, big.NewInt(1e9)).FloatString(9)
		return quoted(strings.TrimSuffix(strings.TrimRight(text, "0"), "."))
	case isBinary:
		return quoted(base64.StdEncoding.EncodeToString(v.ByteArray()))
	default:
		return quoted(string(v.ByteArray()))
	}
}

func spellFloat(f float64, bits int) string {
	switch {
	case math.IsNaN(f):
		return `"NaN"`
	case math.IsInf(f, 1):
		return `"Infinity"`
	case math.IsInf(f, -1):
		return `"-Infinity"`
	default:
		return strconv.FormatFloat(f, 'g', -1, bits)
	}
}
