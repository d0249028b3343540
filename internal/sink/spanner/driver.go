package spanner

import (
	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica/cloud"
)

// Driver describes the sink of type spanner.
var Driver = sink.Driver{
	Type:   "spanner",
	Fields: []string{"database", "rename", "fixedSchema", "allowConstraints", "naming", "softDelete"},
	Validate: func(p sink.Problems, s tideline.SinkConfig) {
		p.Required("sink.database", s.Database, databaseFormat)
	},
	Destination: func(s tideline.SinkConfig) string { return "spanner " + s.Database },
	Open:        sink.Opener(Open),
	Replica:     true,
}

var databaseFormat = sink.NewFormat(cloud.InstancePattern+`/databases/[a-z][a-z0-9_-]{0,29}`,
	"projects/PROJECT/instances/INSTANCE/databases/DATABASE, in lower case")
