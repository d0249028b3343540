package examples_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/config/pipelinefile"
	_ "github.com/tideline-cdc/tideline/sinks"
)

func TestExamplePipelinesAreValid(t *testing.T) {
	files, err := filepath.Glob("pipelines/*")
	require.NoError(t, err)
	require.NotEmpty(t, files)
	for _, file := range append(files, "ownsink/pipeline.yaml") {
		text, err := os.ReadFile(file)
		require.NoError(t, err)
		_, err = pipelinefile.Parse(text)
		require.NoError(t, err, file)
	}
}
