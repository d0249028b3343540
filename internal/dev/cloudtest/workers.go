package main

import (
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strconv"
	"sync"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
)

const (
	commandProgram, workerProgram = "tideline", "tideline-worker"
	workerCount                   = 3

	// Each worker has its own number as this secret, and sends it to the webhooks in
	// this header. That tells which one to kill to interrupt a write.
	workerSecret, workerVariable = "test-worker", "TIDELINE_SECRET_TEST_WORKER"
	workerHeader                 = "Test-Worker"
)

// workers are the trial's worker processes. They are safe for concurrent use.
type workers struct {
	program, dir string

	mu sync.Mutex
	// running has them by number. A number is never used again.
	running map[string]*devstack.Process
	numbers int
	// ended is true once no worker may start any more.
	ended bool
}

func (w *workers) start() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.running = make(map[string]*devstack.Process)
	return w.fill()
}

// fill starts workers until there are enough. The caller holds the lock.
func (w *workers) fill() error {
	for !w.ended && len(w.running) < workerCount {
		w.numbers++
		number := strconv.Itoa(w.numbers)
		process, err := devstack.Start(devstack.Command{
			Path: w.program, Dir: w.dir, Env: []string{workerVariable + "=" + number},
			LogFile: filepath.Join(w.dir, "worker-"+number+".log"),
		})
		if err != nil {
			return fmt.Errorf("start a worker: %w", err)
		}
		w.running[number] = process
	}
	return nil
}

// crash kills a worker with SIGKILL, unless that has been done, and starts another.
func (w *workers) crash(number string) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if n, err := strconv.Atoi(number); err != nil || n < 1 || n > w.numbers {
		return fmt.Errorf("a write came with %s %q, which is no worker's number", workerHeader, number)
	}
	if process := w.running[number]; process != nil {
		process.Kill()
		delete(w.running, number)
	}
	return w.fill()
}

// crashes counts the workers that were killed.
func (w *workers) crashes() int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.numbers - len(w.running)
}

// alive returns an error if a worker has exited by itself.
func (w *workers) alive() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, number := range slices.Sorted(maps.Keys(w.running)) {
		if state := w.running[number].State(); state != nil {
			return fmt.Errorf("worker %s has ended (%s):\n%s", number, state, w.running[number].LogTail())
		}
	}
	return nil
}

func (w *workers) started() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.numbers > 0
}

func (w *workers) killAll() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.ended = true
	for _, process := range w.running {
		process.Kill()
	}
}
