package parquet

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/tideline-cdc/tideline/internal/sink"
)

const (
	// unfinished is where a file is written before it gets its name.
	unfinished = "_unfinished"
	// abandonedAfter is the age from which a file there is one that a killed worker left.
	abandonedAfter = time.Hour
)

// A directory is a store on the worker's disk.
type directory struct {
	// root is absolute, and name is relative to it.
	root, name string
}

func openDirectory(env sink.Env, path string) (d directory, err error) {
	d.root, d.name, err = env.Locate(path)
	return d, err
}

func (d directory) create(_ context.Context, name string, content func(io.Writer) error) error {
	return d.within(func(root *os.Root, draft string) error {
		name := filepath.Join(d.name, filepath.FromSlash(name))
		if err := root.MkdirAll(filepath.Dir(name), 0o755); err != nil {
			return err
		}
		file, err := root.Create(draft)
		if err != nil {
			return err
		}
		if err := errors.Join(content(file), file.Sync(), file.Close()); err != nil {
			return err
		}
		if err := root.Rename(draft, name); err != nil {
			return err
		}
		return sink.SyncParents(root, name)
	})
}

func (d directory) replace(ctx context.Context, name string, content []byte) error {
	return d.create(ctx, name, func(w io.Writer) error {
		_, err := w.Write(content)
		return err
	})
}

// check also removes what killed workers have left.
func (d directory) check(context.Context) error {
	return d.within(func(root *os.Root, draft string) error {
		drafts, _ := fs.ReadDir(root.FS(), filepath.ToSlash(filepath.Dir(draft))) // they only take room
		for _, entry := range drafts {
			if info, err := entry.Info(); err == nil && time.Since(info.ModTime()) > abandonedAfter {
				_ = root.Remove(filepath.Join(filepath.Dir(draft), entry.Name()))
			}
		}
		return root.WriteFile(draft, nil, 0o644)
	})
}

// within calls do with the root, and a name for a draft, which is removed afterwards.
func (d directory) within(do func(root *os.Root, draft string) error) error {
	root, err := os.OpenRoot(d.root)
	if err == nil {
		defer root.Close()
		draft := filepath.Join(d.name, unfinished, rand.Text())
		defer func() { _ = root.Remove(draft) }() // it has usually been renamed
		if err = root.MkdirAll(filepath.Dir(draft), 0o755); err == nil {
			err = do(root, draft)
		}
	}
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		return sink.NeedsOperator(err, "the worker cannot write under %q: %v",
			filepath.Join(d.root, d.name), failure.Err)
	}
	return err
}
