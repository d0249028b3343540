// Command ownsink is a Temporal worker of your own that runs Tideline with a
// sink of your own. Run it, then `tideline start pipeline.yaml`.
package main

import (
	"log"

	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/contrib/envconfig"
	"go.temporal.io/sdk/worker"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/activities"
	"github.com/tideline-cdc/tideline/workflows"
)

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	c, err := client.Dial(envconfig.MustLoadDefaultClientOptions())
	if err != nil {
		return err
	}
	defer c.Close()

	// Every worker on this task queue must know the sink.
	w := worker.New(c, "tideline", worker.Options{})
	workflows.Register(w)
	stop, err := activities.Register(c, w, activities.Options{Sinks: map[string]tideline.OpenSink{"printer": openPrinter}})
	if err != nil {
		return err
	}
	defer stop()
	return w.Run(worker.InterruptCh())
}
