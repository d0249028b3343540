package promises_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/simulator"
	"github.com/tideline-cdc/tideline/internal/testbed"
)

var forms = map[string]simulator.Config{
	"GoogleSQL":          {UnknownFields: true, NullParents: true},
	"PostgreSQL":         {Dialect: simulator.PostgreSQL, UnknownFields: true, GroupChildren: true},
	"GoogleSQL mutable":  {Mutable: true, UnknownFields: true},
	"PostgreSQL mutable": {Dialect: simulator.PostgreSQL, Mutable: true},
}

func TestEveryKindOfStreamKeepsOrderThroughCutsAndChunks(t *testing.T) {
	t.Parallel()
	for name, config := range forms {
		t.Run(name, func(t *testing.T) {
			testbed.InBothSettings(t, func(t *testing.T, b *testbed.Bed) {
				workload := simulator.Mixed(config, 1)
				workload.Keys, workload.TableCount = 12, 1
				tl, err := simulator.Generate(workload)
				require.NoError(t, err)
				b.Simulate(tl).SetChaos(simulator.Chaos{Seed: 1, Cut: 0.2, CloseOK: 0.2, CloseCancelled: 0.1, CloseOKWhenBounded: true, Slow: 0.3, Chunk: 0.3})
				b.EndAt(tl.Last())

				summary := b.Run()

				b.RequireDeliveredOnce(tl)
				require.EqualValues(t, tl.Count(), summary.Changes)
				b.UntilAllWorkflowsClose()
			})
		})
	}
}
