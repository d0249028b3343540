package wire

import (
	"fmt"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
)

// insertsIntoTables returns a message for each of many tables, whose columns have names of their own.
func insertsIntoTables(tables, columns int) (messages [][]byte) {
	for i := range tables {
		list := []any{column("k", code("INT64"), 1)}
		for j := 1; j < columns; j++ {
			list = append(list, column(fmt.Sprintf("t%d_c%d", i, j), code("INT64"), 1+j))
		}
		record := with(
			data("INSERT", list, mod(object{"k": "1"}, object{}, object{})),
			"table_name",
			fmt.Sprint("t", i),
		)
		messages = append(messages, anyForm.message(anyForm.row(record)))
	}
	return messages
}

// liveBytes also empties the pools.
func liveBytes() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestTheColumnListsOfThousandsOfTablesAreEachPreparedOnce(t *testing.T) {
	d, messages := plainDecoder(), insertsIntoTables(2000, 2)
	columnsOf := func(message []byte) *tideline.Column { return &must(d.decode(message))[0].Changes[0].Columns[0] }
	var first []*tideline.Column
	for _, message := range messages {
		first = append(first, columnsOf(message))
	}
	liveBytes()
	for i, message := range messages {
		require.Same(t, first[i], columnsOf(message))
	}
}

func TestAColumnListTakesLittleMemory(t *testing.T) {
	const tables, columns = 20, 500
	d, messages := plainDecoder(), insertsIntoTables(tables, columns)
	before := liveBytes()
	for _, message := range messages {
		must(d.decode(message))
	}
	require.Less(t, (liveBytes()-before)/(tables*columns), 140, "bytes for a column")
	runtime.KeepAlive([]any{d, messages})
}
