package chaos_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
)

type worker struct {
	*devstack.Process
	log string
}

// hasStarted is false while the worker is still connecting to Temporal.
func (w worker) hasStarted() bool {
	text, err := os.ReadFile(w.log)
	return err == nil && strings.Contains(string(text), "worker started")
}

func (r *run) startWorker(slot int) error {
	r.launches++
	log := filepath.Join(r.Dir, fmt.Sprintf("worker-%d.log", r.launches))
	process, err := devstack.Start(devstack.Command{
		Path:    r.binary,
		Env:     append(r.Env(), r.env...),
		Dir:     r.Dir,
		LogFile: log,
	})
	if err == nil {
		r.workers[slot] = worker{process, log}
		r.note("%s takes slot %d", filepath.Base(log), slot)
	}
	return err
}

// tendWorkers fails if a worker has crashed. One that gave up on Temporal at
// its start is started again, as a process manager would do.
func (r *run) tendWorkers() error {
	for slot, w := range r.workers {
		if w.State() == nil {
			continue
		}
		tail := w.LogTail()
		if !strings.Contains(tail, "cannot reach Temporal") && !strings.Contains(tail, "start the worker") {
			return fmt.Errorf("%s ended by itself (%s):\n%s", w.log, w.State(), tail)
		}
		if err := r.startWorker(slot); err != nil {
			return err
		}
	}
	return nil
}

// replaceWorker ends a worker, and leaves its slot empty for a while.
func (r *run) replaceWorker(e event, end func(worker) error) (bool, error) {
	if err := r.tendWorkers(); err != nil {
		return false, err
	}
	slot := e.pick % len(r.workers)
	struck := r.workers[slot].hasStarted()
	if err := end(r.workers[slot]); err != nil && struck {
		return true, fmt.Errorf("%s did not stop cleanly: %w", r.workers[slot].log, err)
	}
	time.Sleep(e.lasts / 2)
	return struck, r.startWorker(slot)
}

func killWorker(r *run, e event) (bool, error) {
	return r.replaceWorker(e, func(w worker) error { w.Kill(); return nil })
}

func stopWorker(r *run, e event) (bool, error) { return r.replaceWorker(e, worker.Stop) }

// freezeWorker lasts long enough for another worker to take over and move on.
func freezeWorker(r *run, e event) (bool, error) {
	w := r.workers[e.pick%len(r.workers)]
	w.Freeze()
	defer w.Thaw()
	time.Sleep(failoverTimeout + time.Second + 2*e.lasts)
	return w.hasStarted(), nil
}

func restartTemporal(r *run, e event) (bool, error) {
	r.Temporal.Halt()
	time.Sleep(e.lasts / 2)
	return true, r.Temporal.Restart(r.T.Context())
}
