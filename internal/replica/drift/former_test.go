package drift_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
)

func TestChangesFromBeforeARenameToAMaskedNameDoNotPass(t *testing.T) {
	inBothDialects(t, "ALL", func(f *fixture) {
		f.settings.Sink.Type = "webhook"
		f.settings.Source.Mask = map[string]map[string]tideline.Mask{"jobs": {"a": "redact"}}
		f.start()
		before := f.now()
		f.review()

		require.ErrorContains(f, f.guard().Check(f.Context(), "tasks", columns("id", "a"), before),
			`may be an earlier name of "jobs"`)
		require.NoError(f, f.guard().Check(f.Context(), "scratch", columns("id", "x"), before),
			"it has nothing that is masked")

		f.settings.Source.AcceptRenamesUntil.Time = before
		require.NoError(f, f.guard().Check(f.Context(), "tasks", columns("id", "a"), before))
	})
}
