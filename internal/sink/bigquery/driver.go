package bigquery

import (
	"cmp"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica/cloud"
)

// Driver describes the sink of type bigquery.
var Driver = sink.Driver{
	Type:   "bigquery",
	Fields: []string{"dataset", "changelog", "rename", "naming", "fixedSchema"},
	Validate: func(p sink.Problems, s tideline.SinkConfig) {
		p.Required("sink.dataset", s.Dataset, datasetFormat)
		p.Optional("sink.changelog", s.Changelog, changelogFormat)
	},
	Destination: func(s tideline.SinkConfig) string {
		return "bigquery " + s.Dataset + "/tables/" + changelogPattern(s)
	},
	Open:           sink.Opener(Open),
	NoTransactions: "BigQuery commits each table's rows separately, so a query would see parts of a transaction",
	NeedsWholeRows: func(tideline.SinkConfig) bool { return true },
	Sorts:          true,
}

func changelogPattern(s tideline.SinkConfig) string { return cmp.Or(s.Changelog, "{table}_changelog") }

var (
	datasetFormat   = sink.NewFormat(cloud.ProjectPattern+`/datasets/\w{1,1000}`, "projects/PROJECT/datasets/DATASET")
	changelogFormat = sink.NewFormat(`[\w-]*\{table\}[\w-]*`,
		"a table's name with {table} in it, such as {table}_changelog")
)
