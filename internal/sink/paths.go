package sink

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// LocalPath checks sink.path. It leaves an absolute one to the worker, which knows its own root.
func (p Problems) LocalPath(path string) {
	switch {
	case !filepath.IsAbs(path) && !filepath.IsLocal(path):
		p.Fail("sink.path", "it must stay under the worker's TIDELINE_FILE_ROOT; set that instead of using ..")
	case strings.HasPrefix(path, "~/"):
		p.Fail("sink.path", "~ is not expanded; give a path under the worker's TIDELINE_FILE_ROOT")
	}
}

// Locate returns the absolute FileRoot, and sink.path as a name within it.
func (e Env) Locate(path string) (root, name string, err error) {
	root, err = filepath.Abs(e.FileRoot)
	if err != nil {
		return "", "", NeedsOperator(err, "the worker's directory is gone; set TIDELINE_FILE_ROOT")
	}
	name = path
	if filepath.IsAbs(path) {
		name, err = filepath.Rel(root, path)
	}
	if err != nil || !filepath.IsLocal(name) {
		return "", "", NeedsOperator(err,
			"sink.path %q is not under %q; change it, or set TIDELINE_FILE_ROOT on the worker", path, root)
	}
	return root, filepath.Clean(name), nil
}

// SyncParents syncs a file's directories, without which a new one may not survive a power cut.
func SyncParents(root *os.Root, name string) error {
	for ; name != "."; name = filepath.Dir(name) {
		dir, err := root.Open(filepath.Dir(name))
		if err != nil {
			return err
		}
		// Some network file systems cannot sync a directory, and need not.
		if err := errors.Join(dir.Sync(), dir.Close()); err != nil && !errors.Is(err, syscall.EINVAL) {
			return err
		}
	}
	return nil
}
