package preflight

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/config/pipelinefile"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
)

func TestASinkThatCannotKeepTransactionsIsRefusedWithItsReason(t *testing.T) {
	for sinkType, reason := range map[string]string{
		"bigtable":  "one row at a time",
		"firestore": "10 MiB",
		"pubsub":    "ordering key",
	} {
		settings := tideline.Pipeline{
			Sequencing: tideline.SequencingTransaction,
			Sink:       tideline.SinkConfig{Type: sinkType},
		}
		failure := sink.Classify(Sinks{}.Check(t.Context(), "p", settings, nil))
		require.Equal(t, tideline.NeedsOperator, failure.Class)
		require.Contains(t, failure.Hint, reason)
	}
}

// A notebook is a user's own sink, and a source with no tables.
type notebook struct {
	sink.Source
	tables []string
}

func (*notebook) Tables(context.Context) ([]schema.Table, error) { return nil, nil }

func (n *notebook) Write(_ context.Context, changes []tideline.Change) error {
	n.tables = append(n.tables, changes[0].Table)
	return &tideline.SinkError{Class: tideline.NeedsOperator, Table: changes[0].Table}
}

func TestAUsersOwnSinkGetsNamesInItsNamingAndItsErrorsTheSources(t *testing.T) {
	settings, err := pipelinefile.Parse([]byte(`{source: {database: projects/p/instances/i/databases/d, stream: S},
 sink: {type: notebook, naming: snake_case, options: {a: b}}, sequencing: transaction}`))
	require.NoError(t, err)
	require.Equal(t, "notebook", builtin.Destination(settings.Sink), "a stored pipeline's identity has this")

	own := new(notebook)
	sinks := Sinks{Own: map[string]tideline.OpenSink{
		"notebook": func(context.Context, string, tideline.SinkConfig) (tideline.Sink, error) { return own, nil },
	}}
	opened, err := sinks.Open(t.Context(), "p", settings, own, sink.Hooks{})
	require.NoError(t, err)
	err = opened.Write(t.Context(), []tideline.Change{{Table: "PaidOrders"}})
	require.Equal(t, []string{"paid_orders"}, own.tables)
	require.Equal(t, "PaidOrders", sink.Classify(err).Table)
}
