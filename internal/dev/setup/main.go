// Command setup installs the named servers, so that no test or demo has to wait
// for one. It imports little, to run before the long first compilation.
package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/tideline-cdc/tideline/internal/dev/emulators"
	"github.com/tideline-cdc/tideline/internal/local/install"
)

var servers = map[string]func(context.Context) (string, error){
	"temporal":  func(ctx context.Context) (string, error) { return install.Temporal(ctx, buildTemporal) },
	"spanner":   install.Spanner,
	"bigtable":  emulators.Bigtable.Find,
	"firestore": emulators.Firestore.Find,
	"pubsub":    emulators.PubSub.Find,
}

func main() {
	code := 0
	for _, name := range os.Args[1:] {
		find, known := servers[name]
		if !known {
			fmt.Fprintf(os.Stderr, "setup: no server is named %q\n", name)
			os.Exit(2)
		}
		if _, err := find(context.Background()); err != nil {
			fmt.Fprintf(os.Stderr, "setup: %s: %v\n", name, err)
			code = 1
		}
	}
	os.Exit(code)
}

// buildTemporal needs only Go's module proxy. It runs in the checkout's root.
func buildTemporal(dir string) error {
	fmt.Fprintf(os.Stderr, "Building the Temporal CLI from source, which takes some minutes, into %s\n", dir)
	build := exec.Command("go", "build", "-C", "tools/temporal", "-ldflags=-w",
		"-o", filepath.Join(dir, install.TemporalFile), "github.com/temporalio/cli/cmd/temporal")
	build.Stderr = os.Stderr
	return build.Run()
}
