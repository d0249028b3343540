package upgrade_test

import (
	"go/importer"
	"go/token"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/exp/apidiff"
)

const modulePath = "github.com/tideline-cdc/tideline"

// publicAPI reads the compiler's export data, which the build cache has already.
func publicAPI(t *testing.T, root string) *apidiff.Module {
	var public []string
	for pkg := range strings.FieldsSeq(succeed(t, root, "go", "list", "-f",
		`{{if and .GoFiles (ne .Name "main")}}{{.ImportPath}}{{end}}`, "./...").stdout) {
		if !strings.Contains(pkg, "/internal/") {
			public = append(public, pkg)
		}
	}
	exports := make(map[string]string)
	listing := succeed(t, root,
		"go", append([]string{"list", "-export", "-f", "{{.ImportPath}} {{.Export}}"}, public...)...)
	for line := range strings.Lines(listing.stdout) {
		pkg, file, _ := strings.Cut(strings.TrimSpace(line), " ")
		exports[pkg] = file
	}
	compiled := importer.ForCompiler(token.NewFileSet(), "gc", func(pkg string) (io.ReadCloser, error) {
		return os.Open(exports[pkg])
	})
	module := &apidiff.Module{Path: modulePath}
	for _, path := range public {
		pkg, err := compiled.Import(path)
		require.NoError(t, err)
		module.Packages = append(module.Packages, pkg)
	}
	return module
}

func breaks(before, after *apidiff.Module) (found []string) {
	for _, change := range apidiff.ModuleChanges(before, after).Changes {
		if !change.Compatible {
			found = append(found, change.Message)
		}
	}
	return found
}

func TestProgramsWrittenForTheReleaseStillCompile(t *testing.T) {
	t.Parallel()
	released, checkout := roots(t)
	before, after := publicAPI(t, released), publicAPI(t, checkout)
	require.Len(t, before.Packages, 6)
	assert.Empty(t, breaks(before, after))
	after.Packages = after.Packages[1:]
	assert.NotEmpty(t, breaks(before, after), "a break is seen")
}
