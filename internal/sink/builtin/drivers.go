package builtin

import (
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/bigquery"
	"github.com/tideline-cdc/tideline/internal/sink/bigtable"
	"github.com/tideline-cdc/tideline/internal/sink/firestore"
	"github.com/tideline-cdc/tideline/internal/sink/jsonl"
	"github.com/tideline-cdc/tideline/internal/sink/kafka"
	"github.com/tideline-cdc/tideline/internal/sink/parquet"
	"github.com/tideline-cdc/tideline/internal/sink/postgres"
	"github.com/tideline-cdc/tideline/internal/sink/pubsub"
	"github.com/tideline-cdc/tideline/internal/sink/spanner"
	"github.com/tideline-cdc/tideline/internal/sink/temporal"
	"github.com/tideline-cdc/tideline/internal/sink/webhook"
)

// Drivers are the built-in sinks, in the order in which messages and
// pipeline.schema.json list them.
var Drivers = []sink.Driver{
	jsonl.Driver,
	webhook.Driver,
	spanner.Driver,
	postgres.Driver,
	bigtable.Driver,
	firestore.Driver,
	pubsub.Driver,
	temporal.Driver,
	kafka.Driver,
	bigquery.Driver,
	parquet.Driver,
}
