package bigquery

import (
	"cmp"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica/cloud"
)

// Driver describes the sink of type bigquery.
var Driver = sink.Driver{
	Type:     "bigquery",
	Fields:   []string{"dataset", "mode", "changelog", "maxStaleness", "rename", "naming", "fixedSchema"},
	Validate: validate,
	Destination: func(s tideline.SinkConfig) string {
		if isReplica(s) {
			return "bigquery replica " + s.Dataset
		}
		return "bigquery " + s.Dataset + "/tables/" + changelogPattern(s)
	},
	Open:           sink.Opener(Open),
	NoTransactions: "BigQuery commits each table's rows separately, so a query would see parts of a transaction",
	NeedsWholeRows: func(tideline.SinkConfig) bool { return true },
	Upserts:        isReplica,
	Sorts:          true,
}

func validate(p sink.Problems, s tideline.SinkConfig) {
	p.Required("sink.dataset", s.Dataset, datasetFormat)
	p.Optional("sink.changelog", s.Changelog, changelogFormat)
	p.Optional("sink.mode", s.Mode, modeFormat)
	if isReplica(s) && s.Changelog != "" {
		p.Fail("sink.changelog", "a replica has no changelog; name its tables with sink.rename or sink.naming")
	}
	if !isReplica(s) && s.MaxStaleness != 0 {
		p.Fail("sink.maxStaleness", "this is for `mode: replica`")
	}
}

func isReplica(s tideline.SinkConfig) bool { return s.Mode == "replica" }

func changelogPattern(s tideline.SinkConfig) string { return cmp.Or(s.Changelog, "{table}_changelog") }

var (
	modeFormat      = sink.NewFormat("changelog|replica", "changelog or replica")
	datasetFormat   = sink.NewFormat(cloud.ProjectPattern+`/datasets/\w{1,1000}`, "projects/PROJECT/datasets/DATASET")
	changelogFormat = sink.NewFormat(`[\w-]*\{table\}[\w-]*`,
		"a table's name with {table} in it, such as {table}_changelog")
)
