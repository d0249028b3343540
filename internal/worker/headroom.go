package worker

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync"
)

// headroom is the least that a worker allocates between two garbage collections.
// Go's own rule is as much as is in use. A backlog passes through a small heap, so
// that rule would collect ten times a second.
const headroom = 64 << 20

// bufferHeadroom is the most, unless more than that must be searched for pointers. Bytes
// without any, such as those that thousands of queries have received, cost a collection
// next to nothing, so they are no reason to double the heap.
const bufferHeadroom = 2 * headroom

// keepHeadroom lasts as long as the process. GOGC turns it off, and GOMEMLIMIT still holds.
var keepHeadroom = sync.OnceFunc(func() {
	if os.Getenv("GOGC") == "" {
		resetHeadroom()
	}
})

func resetHeadroom() {
	const goDefault = 100
	samples := []metrics.Sample{
		{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/stack:bytes"}, {Name: "/gc/scan/globals:bytes"},
		{Name: "/gc/scan/total:bytes"},
	}
	metrics.Read(samples)
	inUse := max(samples[0].Value.Uint64()+samples[1].Value.Uint64()+samples[2].Value.Uint64(), 4<<20)
	room := max(headroom, min(inUse, max(bufferHeadroom, samples[3].Value.Uint64())))
	debug.SetGCPercent(int(goDefault*room/inUse) + 1)
	runtime.AddCleanup(new(*byte), func(struct{}) { resetHeadroom() }, struct{}{}) // runs after the next collection
}
