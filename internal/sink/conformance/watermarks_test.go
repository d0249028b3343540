package conformance

import (
	"os"
	"path/filepath"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
)

const watermarkJSON = `{"watermark":"2026-12-01T00:00:00.000000005Z"}`

func (f *fixture) writeWatermark() {
	require.NoError(f, f.sink().(tideline.WatermarkSink).WriteWatermark(f.ctx, at(5)))
}

var watermarkPromises = []promise{
	{"a watermark is a line, even the file's first", []string{"jsonl"}, func(f *fixture) {
		change := insert(1, 6, user("Ann", "Oslo"))
		f.writeWatermark()
		require.NoError(f, f.open().Write(f.ctx, []tideline.Change{change}))
		content, err := os.ReadFile(filepath.Join(f.env.FileRoot, f.config.Path))
		require.NoError(f, err)
		require.Equal(f, watermarkJSON+"\n"+string(change.AppendJSON(nil))+"\n", string(content))
	}},
	{"a watermark follows the changes under every ordering key", []string{"pubsub"}, func(f *fixture) {
		f.config.OrderingKeys = 3
		pull := f.subscribe("marks")
		f.write(insert(1, 1, user("Ann", "Oslo")), insert(2, 1, user("Bo", "Bern")))
		f.writeWatermark()
		last := make(map[string]string)
		for _, message := range pull(5) {
			last[message.GetOrderingKey()] = string(message.GetData())
		}
		require.Equal(f, map[string]string{"0": watermarkJSON, "1": watermarkJSON, "2": watermarkJSON}, last)
	}},
}
