// Package parquet writes a typed changelog of each table as Parquet files, to a bucket
// on Cloud Storage or to a directory.
//
// A write goes to a spool on the worker's disk, so that an open file takes no memory. A spool
// becomes a file when it is full or the sink is flushed, and is kept until that is stored.
package parquet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/layout"
)

const (
	// fullSpool is the size at which a spool becomes a file, which is compressed further.
	fullSpool = 256 << 20
	// When the open spools take half of mostSpooled the largest is stored. At all of it, writes wait.
	mostSpooled = 1 << 30

	// Small files are stored this many at a time. One weighs more for each weightBytes, up to half of that.
	storingSlots = 16
	weightBytes  = 1 << 20

	// markerName cannot be a table's directory: see [directoryOf].
	markerName = "_complete.json"
)

// A store is where the files go. An object appears whole or not at all.
type store interface {
	// create is harmless to repeat with the same content.
	create(ctx context.Context, name string, content func(io.Writer) error) error
	replace(ctx context.Context, name string, content []byte) error
	check(ctx context.Context) error
}

// A Sink writes under one prefix or directory.
type Sink struct {
	store store
	forms *layout.Cache[*form]
	// full and most are the limits above, unless a test has lowered them.
	full, most int64

	// life ends with Close, which then waits for background.
	life       context.Context
	end        context.CancelFunc
	background sync.WaitGroup
	// storing lets one caller at a time store the sealed spools.
	storing *semaphore.Weighted

	mu sync.Mutex
	// known has each form by its description, so that one which is built again goes on in its file.
	known  map[string]*form
	open   map[place]*spool
	sealed []*spool
	// openBytes and sealedBytes are what those take on the disk.
	openBytes, sealedBytes int64
}

// A place is what the rows of one file have in common.
type place struct {
	form *form
	// day is the commit date, in days since 1970.
	day int64
}

// Open returns a sink that reaches its store when it is first used.
func Open(ctx context.Context, env sink.Env, config tideline.SinkConfig) (s *Sink, err error) {
	s = &Sink{
		full:    fullSpool,
		most:    mostSpooled,
		storing: semaphore.NewWeighted(1),
		known:   make(map[string]*form),
		open:    make(map[place]*spool),
	}
	s.forms = layout.NewCache(env.Source, s.formOf)
	if config.URL != "" {
		s.store, err = openBucket(ctx, config.URL)
	} else {
		s.store, err = openDirectory(env, config.Path)
	}
	if err != nil {
		return nil, err
	}
	s.life, s.end = context.WithCancel(context.Background())
	return s, nil
}

func (s *Sink) formOf(_ context.Context, table schema.Table) (*form, error) {
	description := fmt.Sprintf("%q %q", table.Name, table.Columns)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.known[description] == nil {
		f, err := newForm(table)
		if err != nil {
			return nil, sink.InTable(table.Name, err)
		}
		s.known[description] = f
	}
	return s.known[description], nil
}

// Check implements [sink.Checker].
func (s *Sink) Check(ctx context.Context) error {
	tables, err := s.forms.Read(ctx)
	for _, table := range tables {
		if _, err := newForm(table); err != nil {
			return err
		}
	}
	if err != nil {
		return err
	}
	return s.store.check(ctx)
}

// Write implements [tideline.BufferedSink]. It accepts nothing if a change is unfit.
func (s *Sink) Write(ctx context.Context, changes []tideline.Change) error {
	if err := s.waitForRoom(ctx); err != nil {
		return err
	}
	var refusals sink.Refusals
	var e encoder
	rows := make(map[place][]byte)
	for i := range changes {
		change := &changes[i]
		f, err := s.forms.For(ctx, change)
		if err != nil {
			return err
		}
		at := place{f, change.CommitTime.Unix() / secondsADay}
		if rows[at], err = e.appendRow(rows[at], f, change); err != nil {
			refusals.Keep(sink.InChange(change.ID, err))
		}
	}
	if err := refusals.Err(); err != nil {
		return err
	}
	for at := range rows {
		rows[at] = blockOf(rows[at])
	}
	return s.accept(rows)
}

func (s *Sink) accept(blocks map[place][]byte) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.life.Err() != nil {
		return sink.Transient(nil, "the sink is closed")
	}
	wereSealed := len(s.sealed)
	for at, block := range blocks {
		open := s.open[at]
		if open == nil {
			if open, err = newSpool(at); err != nil {
				return cannotSpool(err)
			}
			s.open[at] = open
		}
		if err := open.add(block); err != nil {
			return cannotSpool(err)
		}
		s.openBytes += int64(len(block))
		if open.size >= s.full {
			s.seal(open)
		}
	}
	if s.openBytes >= s.most/2 {
		bySize := func(a, b *spool) int { return cmp.Compare(a.size, b.size) }
		s.seal(slices.MaxFunc(slices.Collect(maps.Values(s.open)), bySize))
	}
	if len(s.sealed) > wereSealed {
		s.background.Go(func() { _ = s.storeSealed(s.life) }) // what fails stays for Flush, which reports it
	}
	return nil
}

func cannotSpool(err error) error {
	return sink.NeedsOperator(err, "the worker cannot gather changes in its temporary directory; "+
		"give it up to %d MiB there, or set TMPDIR", mostSpooled>>20)
}

func (s *Sink) seal(open *spool) {
	delete(s.open, open.place)
	s.sealed = append(s.sealed, open)
	s.openBytes -= open.size
	s.sealedBytes += open.size
}

func (s *Sink) waitForRoom(ctx context.Context) error {
	s.mu.Lock()
	isFull := s.openBytes+s.sealedBytes >= s.most
	s.mu.Unlock()
	if !isFull {
		return ctx.Err()
	}
	if err := s.storeSealed(ctx); err != nil {
		waiting := sink.Classify(err)
		waiting.SlowDown = true // no row is to blame
		return waiting
	}
	return nil
}

// Flush implements [tideline.BufferedSink].
func (s *Sink) Flush(ctx context.Context) error {
	// While the store is down, each try would otherwise cut another small file.
	if err := s.storeSealed(ctx); err != nil {
		return err
	}
	s.mu.Lock()
	for _, open := range s.open {
		s.seal(open)
	}
	s.mu.Unlock()
	return s.storeSealed(ctx)
}

// storeSealed returns nil once every spool that was sealed before the call is stored.
func (s *Sink) storeSealed(ctx context.Context) error {
	if err := s.storing.Acquire(ctx, 1); err != nil {
		return sink.Transient(err, "earlier files are still being stored")
	}
	defer s.storing.Release(1)
	s.mu.Lock()
	due := slices.Clone(s.sealed)
	s.mu.Unlock()

	group, storing := errgroup.WithContext(ctx)
	slots := semaphore.NewWeighted(storingSlots)
	var stopped error
	for _, sealed := range due {
		weight := min(1+sealed.size/weightBytes, storingSlots/2)
		if stopped = slots.Acquire(storing, weight); stopped != nil {
			break
		}
		group.Go(func() error {
			defer slots.Release(weight)
			return s.storeOne(storing, sealed)
		})
	}
	return cmp.Or(group.Wait(), stopped)
}

func (s *Sink) storeOne(ctx context.Context, sealed *spool) error {
	if sealed.size > 0 { // its only block may have failed
		content := func(w io.Writer) error { return sealed.writeFile(ctx, w) }
		if err := s.store.create(ctx, sealed.name, content); err != nil {
			return err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sealed = slices.DeleteFunc(s.sealed, func(other *spool) bool { return other == sealed })
	s.sealedBytes -= sealed.size
	_ = sealed.file.Close() // nothing more is wanted of it
	return nil
}

// WriteWatermark implements [tideline.WatermarkSink].
func (s *Sink) WriteWatermark(ctx context.Context, through time.Time) error {
	// Rounded down, as the files' commit times are.
	marker := fmt.Appendf(nil, "{\"through\":%q}\n", through.UTC().Format("2006-01-02T15:04:05.000000Z"))
	return s.store.replace(ctx, markerName, marker)
}

// Close drops what has not been flushed, which is read again.
func (s *Sink) Close() (err error) {
	s.mu.Lock()
	s.end()
	s.mu.Unlock()
	s.background.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, left := range slices.AppendSeq(slices.Clone(s.sealed), maps.Values(s.open)) {
		err = errors.Join(err, left.file.Close())
	}
	return err
}
