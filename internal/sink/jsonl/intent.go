package jsonl

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

// headBytes of a line hold its change's ID.
const headBytes = 128

// An intent announces an append that must be whole or absent. A killed process
// can leave whole lines of half a transaction, and nothing in the lines says so.
// It is kept in a hidden file beside the sink's, under the same lock.
type intent struct {
	Start, End int64
	// Head is how the append begins. It tells a file that was rotated since.
	Head []byte
}

func (f *file) openIntent(flags int) (*os.File, error) {
	return f.dir.OpenFile(filepath.Join(filepath.Dir(f.name), "."+filepath.Base(f.name)+".intent"),
		os.O_RDWR|flags, 0o644)
}

// appendWhole adds lines at the file's end, which is start. The next commit
// removes them unless they all got there.
func (f *file) appendWhole(start int64, lines []byte) error {
	note, err := f.openIntent(os.O_CREATE | os.O_TRUNC)
	if err != nil {
		return err
	}
	defer note.Close()
	err = json.NewEncoder(note).Encode(intent{start, start + int64(len(lines)), lines[:min(len(lines), headBytes)]})
	if err := errors.Join(err, note.Sync()); err != nil {
		return err
	}
	// The intent goes only once a power cut can no longer tear the lines.
	if _, err := f.handle.Write(lines); err != nil {
		return err
	}
	if err := f.handle.Sync(); err != nil {
		return err
	}
	return note.Truncate(0)
}

// cutTornAppend removes what an unfinished appendWhole left.
func (f *file) cutTornAppend() error {
	note, err := f.openIntent(0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer note.Close()
	text, err := io.ReadAll(io.LimitReader(note, scanBytes))
	if err != nil || len(text) == 0 {
		return err
	}
	size, err := f.handle.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	// An intent that is itself torn was followed by no line.
	var in intent
	if json.Unmarshal(text, &in) == nil && 0 <= in.Start && in.Start < size && size < in.End {
		head := make([]byte, min(int64(len(in.Head)), size-in.Start))
		if _, err := f.handle.ReadAt(head, in.Start); err != nil {
			return err
		}
		if bytes.HasPrefix(in.Head, head) {
			if err := f.cutTo(in.Start); err != nil {
				return err
			}
		}
	}
	return errors.Join(f.handle.Sync(), note.Truncate(0), note.Sync())
}
