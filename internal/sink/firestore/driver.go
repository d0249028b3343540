package firestore

import (
	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica/cloud"
)

// Driver describes the sink of type firestore.
var Driver = sink.Driver{
	Type:   "firestore",
	Fields: []string{"database", "rename", "naming", "softDelete"},
	Validate: func(p sink.Problems, s tideline.SinkConfig) {
		p.Required("sink.database", s.Database, databaseFormat)
	},
	Destination: func(s tideline.SinkConfig) string { return "firestore " + s.Database },
	Open:        sink.Opener(Open),
	Replica:     true,
	NoTransactions: "a Firestore commit stops at 10 MiB, " +
		"a tenth of Spanner's, so a large transaction would arrive in parts",
}

var databaseFormat = sink.NewFormat(cloud.ProjectPattern+`/databases/(\(default\)|[a-z][a-z0-9-]{0,62})`,
	"projects/PROJECT/databases/DATABASE, where DATABASE may be (default)")
