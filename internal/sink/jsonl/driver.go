package jsonl

import (
	"path/filepath"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// Driver describes the sink of type jsonl.
var Driver = sink.Driver{
	Type:        "jsonl",
	Fields:      []string{"path", "naming", "watermarks"},
	Validate:    func(p sink.Problems, s tideline.SinkConfig) { checkPath(p, s.Path) },
	Destination: func(s tideline.SinkConfig) string { return "jsonl " + filepath.ToSlash(filepath.Clean(s.Path)) },
	Open:        sink.Opener(Open),
	// Opening it would create it, and on the wrong host.
	WorkerOnly: func(s tideline.SinkConfig) string {
		return s.Path + " is on the worker, under TIDELINE_FILE_ROOT; the worker tests it at the start"
	},
}

// checkPath leaves an absolute path to the worker, which knows its own root.
func checkPath(p sink.Problems, path string) {
	switch {
	case path == "":
		p.Fail("sink.path", "missing; want a file name such as changes.jsonl")
	case !filepath.IsAbs(path) && !filepath.IsLocal(path):
		p.Fail("sink.path", "the file must stay under the worker's TIDELINE_FILE_ROOT; set that instead of using ..")
	case strings.HasSuffix(path, "/") || filepath.Clean(path) == ".":
		p.Fail("sink.path", "want a file, not a directory")
	case strings.HasPrefix(path, "~/"):
		p.Fail("sink.path", "~ is not expanded; give a path under the worker's TIDELINE_FILE_ROOT")
	}
}
