package preflight

import (
	"fmt"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

func warnings(settings tideline.Pipeline, stream source.Stream) (texts []string) {
	if builtin.KeepsRows(settings.Sink) && len(stream.Omits) > 0 {
		texts = append(texts,
			fmt.Sprintf("stream %s leaves changes out (%s), so the replica will come to differ from the source; "+
				"unless that is meant, use a stream without those options",
				stream.Name, strings.Join(stream.Omits, ", ")))
	}
	return texts
}

func restartWarnings(settings tideline.Pipeline, stored *metadata.Pipeline) []string {
	if !settings.Source.Snapshot || !stored.SnapshotAt.IsZero() {
		return nil
	}
	advice := "only a new pipeline can copy the existing rows"
	if builtin.KeepsRows(settings.Sink) {
		advice = fmt.Sprintf("`tideline backfill %s TABLE...` copies the existing rows", stored.Pipeline)
	}
	return []string{"source.snapshot is ignored, since the pipeline began without one; " + advice}
}
