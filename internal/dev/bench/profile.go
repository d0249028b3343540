package main

import (
	"bytes"
	"context"
	"errors"
	"os"
	"path/filepath"
	"runtime/metrics"
	"runtime/pprof"
	"time"

	"github.com/tideline-cdc/tideline/internal/wait"
)

// profile runs until ctx ends. It writes cpu.pprof, allocs.pprof, and heap.pprof
// from the moment at which the most memory was live.
func profile(ctx context.Context, dir string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	var cpu, heap, allocs bytes.Buffer
	if err := pprof.StartCPUProfile(&cpu); err != nil {
		return err
	}
	var most uint64
	var err error
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	for err == nil && wait.Sleep(ctx, 250*time.Millisecond) == nil {
		metrics.Read(live)
		if live[0].Value.Uint64() > most {
			most = live[0].Value.Uint64()
			heap.Reset()
			err = pprof.WriteHeapProfile(&heap)
		}
	}
	pprof.StopCPUProfile()
	err = errors.Join(err, pprof.Lookup("allocs").WriteTo(&allocs, 0))
	for name, content := range map[string][]byte{"cpu": cpu.Bytes(), "heap": heap.Bytes(), "allocs": allocs.Bytes()} {
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, name+".pprof"), content, 0o644))
	}
	return err
}
