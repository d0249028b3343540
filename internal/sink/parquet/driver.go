package parquet

import (
	"path/filepath"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// Driver describes the sink of type parquet.
var Driver = sink.Driver{
	Type:     "parquet",
	Fields:   []string{"url", "path", "flushInterval", "naming", "watermarks"},
	Validate: validate,
	Destination: func(s tideline.SinkConfig) string {
		if s.URL != "" {
			return "parquet " + strings.TrimSuffix(s.URL, "/")
		}
		return "parquet " + filepath.ToSlash(filepath.Clean(s.Path))
	},
	Open:           sink.Opener(Open),
	Sorts:          true,
	Buffers:        true,
	NeedsWholeRows: func(tideline.SinkConfig) bool { return true },
	NoTransactions: "each table's files are stored separately, so a query would see parts of a transaction",
	WorkerOnly: func(s tideline.SinkConfig) string {
		if s.URL != "" {
			return ""
		}
		return s.Path + " is on the worker, under TIDELINE_FILE_ROOT; the worker tests it at the start"
	},
}

var bucketURL = sink.NewFormat(`gs://[a-z0-9][a-z0-9._-]{1,220}[a-z0-9](/[\w=-][\w.=-]{0,99}){0,6}/?`,
	"gs://BUCKET/PREFIX, with letters, digits and . _ - = in the prefix")

func validate(p sink.Problems, s tideline.SinkConfig) {
	switch {
	case s.URL != "" && s.Path != "":
		p.Fail("sink.path", "the files go to one place; give sink.url or sink.path, and not both")
	case strings.Contains(s.Path, "://"):
		p.Fail("sink.path", "this is for a directory on the worker; give a bucket as sink.url")
	case s.Path != "":
		p.LocalPath(s.Path)
	case s.URL == "":
		p.Fail("sink.url", "missing; want gs://BUCKET/PREFIX, or a directory as sink.path")
	default:
		p.Optional("sink.url", s.URL, bucketURL)
	}
}
