package bigquery

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/layout"
)

func TestARefusalThatOutlastsAnyLagCallsForAnOperator(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &Sink{targets: layout.NewCache[*target](nil, nil)}
		refuse := func(table string) tideline.ErrorClass {
			request := &appendBatch{&target{name: table}, []row{{change: &tideline.Change{Table: table}}}}
			return sink.Classify(
				s.classifyAppend(t.Context(), status.Error(codes.InvalidArgument, "no"), request)).Class
		}
		for range 10 {
			require.Equal(t, tideline.Transient, refuse("A"))
			time.Sleep(time.Minute)
		}
		require.Equal(t, tideline.NeedsOperator, refuse("A"))
		require.Equal(t, tideline.Transient, refuse("B"))
		time.Sleep(time.Hour)
		require.Equal(t, tideline.Transient, refuse("A"), "a later change to the table has its own time")
	})
}
