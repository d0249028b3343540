package jsonl

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

const (
	// Every line begins in one of these ways.
	changeStart    = `{"id":`
	watermarkStart = `{"watermark":"`
	scanBytes      = 64 << 10
)

// A file is whichever file has the name now: it follows rotation and removal.
type file struct {
	// root is absolute, and name is relative to it.
	root, name string
	// These are nil while the file is closed.
	dir    *os.Root
	handle *os.File
}

func (f *file) open() error {
	root, err := os.OpenRoot(f.root)
	if err != nil {
		return err
	}
	f.dir = root
	if err := root.MkdirAll(filepath.Dir(f.name), 0o755); err != nil {
		return err
	}
	f.handle, err = root.OpenFile(f.name, os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	if err := f.checkIsOurs(); err != nil {
		return err
	}
	return sink.SyncParents(root, f.name)
}

// checkIsOurs keeps a mistaken path from cutting, or adding to, some other file.
func (f *file) checkIsOurs() error {
	info, err := f.handle.Stat()
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() {
		return sink.NeedsOperator(nil, "%q is not a regular file; choose another sink.path", f.name)
	}
	head := make([]byte, len(changeStart))
	n, err := f.handle.ReadAt(head, 0)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if start := string(head[:n]); !strings.HasPrefix(changeStart, start) && !strings.HasPrefix(watermarkStart, start) {
		return sink.NeedsOperator(nil, "%q holds something other than changes; move it, or choose another sink.path",
			f.name)
	}
	return nil
}

// close also releases the lock.
func (f *file) close() {
	if f.handle != nil {
		_ = f.handle.Close() // all that was acknowledged is synced
		f.handle = nil
	}
	if f.dir != nil {
		_ = f.dir.Close()
		f.dir = nil
	}
}

// tryLock locks the open file itself, so a lock follows it through a rename.
func (f *file) tryLock() (bool, error) {
	if f.handle == nil {
		if err := f.open(); err != nil {
			return false, err
		}
	}
	err := f.flock(syscall.LOCK_EX | syscall.LOCK_NB)
	if err != nil && !errors.Is(err, syscall.EWOULDBLOCK) {
		return false, err
	}
	if !f.hasItsName() {
		f.close()
		return false, nil
	}
	return err == nil, nil
}

func (f *file) flock(how int) error { return syscall.Flock(int(f.handle.Fd()), how) }

func (f *file) hasItsName() bool {
	opened, err := f.handle.Stat()
	named, nameErr := os.Stat(filepath.Join(f.root, f.name))
	return err == nil && nameErr == nil && os.SameFile(opened, named)
}

// commit appends all of the group or none of it, and releases the lock before
// the sync, so that other processes need not wait for the disk.
func (f *file) commit(group []*request) error {
	if err := f.cutTornAppend(); err != nil {
		return err
	}
	start, err := f.cutTornLine()
	if err != nil {
		return err
	}
	end := start
	for _, r := range group {
		if r.atomic {
			err = f.appendWhole(end, *r.lines)
		} else {
			_, err = f.handle.Write(*r.lines)
		}
		if err != nil {
			return errors.Join(err, f.cutTo(start))
		}
		end += int64(len(*r.lines))
	}
	if err := f.flock(syscall.LOCK_UN); err != nil {
		return err
	}
	return f.handle.Sync()
}

// cutTo never extends the file, which a log rotator may just have emptied.
func (f *file) cutTo(size int64) error {
	info, err := f.handle.Stat()
	if err != nil || info.Size() <= size {
		return err
	}
	return f.handle.Truncate(size)
}

// cutTornLine removes what a killed process left after the last line end, and
// returns the file's size. Nobody was told that those bytes were written.
func (f *file) cutTornLine() (int64, error) {
	end, err := f.handle.Seek(0, io.SeekEnd)
	if err != nil {
		return 0, err
	}
	// The last byte nearly always settles it.
	for length := int64(1); end > 0; length = scanBytes {
		block := make([]byte, min(length, end))
		end -= int64(len(block))
		if _, err := f.handle.ReadAt(block, end); err != nil {
			return 0, err
		}
		if i := bytes.LastIndexByte(block, '\n'); i >= 0 {
			end += int64(i) + 1
			break
		}
	}
	return end, f.cutTo(end)
}

// classify may put the system's words in a hint, as they hold only paths.
func (f *file) classify(err error) error {
	if _, classed := errors.AsType[*tideline.SinkError](err); classed {
		return err
	}
	errno, _ := errors.AsType[syscall.Errno](err)
	switch {
	case errno == syscall.ENOSPC, errno == syscall.EDQUOT, errno == syscall.EFBIG:
		return sink.NeedsOperator(err, "no room to write %q (%v); "+
			"free some space or rotate the file, and delivery resumes by itself", f.name, errno)
	case errno.Temporary(), errno == syscall.EIO, errno == syscall.ESTALE,
		errno == syscall.ENOLCK, errors.Is(err, io.EOF):
		return sink.Transient(err, "cannot write %q just now", f.name)
	}
	cause := err
	if pathErr, ok := errors.AsType[*os.PathError](err); ok {
		cause = pathErr.Err
	}
	return sink.NeedsOperator(err,
		"cannot write %q under TIDELINE_FILE_ROOT, %q (%v); fix sink.path or its permissions", f.name, f.root, cause)
}
