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

func checkPath(p sink.Problems, path string) {
	switch {
	case path == "":
		p.Fail("sink.path", "missing; want a file name such as changes.jsonl")
	case strings.HasSuffix(path, "/") || filepath.Clean(path) == ".":
		p.Fail("sink.path", "want a file, not a directory")
	default:
		p.LocalPath(path)
	}
}
