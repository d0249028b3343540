// Package sinks adds every built-in sink to a program that embeds Tideline. Import it with a
// blank name. For a smaller program, import only the packages below it that you need.
package sinks

import (
	_ "github.com/tideline-cdc/tideline/sinks/bigquery"
	_ "github.com/tideline-cdc/tideline/sinks/bigtable"
	_ "github.com/tideline-cdc/tideline/sinks/firestore"
	_ "github.com/tideline-cdc/tideline/sinks/jsonl"
	_ "github.com/tideline-cdc/tideline/sinks/kafka"
	_ "github.com/tideline-cdc/tideline/sinks/parquet"
	_ "github.com/tideline-cdc/tideline/sinks/postgres"
	_ "github.com/tideline-cdc/tideline/sinks/pubsub"
	_ "github.com/tideline-cdc/tideline/sinks/spanner"
	_ "github.com/tideline-cdc/tideline/sinks/temporal"
	_ "github.com/tideline-cdc/tideline/sinks/webhook"
)
