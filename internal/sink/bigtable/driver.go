package bigtable

import (
	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica/cloud"
)

// Driver describes the sink of type bigtable.
var Driver = sink.Driver{
	Type:   "bigtable",
	Fields: []string{"table", "appProfile", "rename", "fixedSchema", "naming", "softDelete"},
	Validate: func(p sink.Problems, s tideline.SinkConfig) {
		p.Required("sink.table", s.Table, tableFormat)
		p.Optional("sink.appProfile", s.AppProfile, appProfileFormat)
	},
	Destination:    func(s tideline.SinkConfig) string { return "bigtable " + s.Table },
	Open:           sink.Opener(Open),
	Replica:        true,
	NoTransactions: "Bigtable commits one row at a time, so readers would see parts of a transaction",
}

var (
	tableFormat = sink.NewFormat(cloud.InstancePattern+`/tables/\w[\w.-]{0,49}`,
		"projects/PROJECT/instances/INSTANCE/tables/TABLE")
	appProfileFormat = sink.NewFormat(`\w[\w.-]{0,49}`, "the ID of a Bigtable app profile")
)
