// Strayworker polls one task queue, and leaves the activities' option at another.
package main

import (
	"log"
	"os"

	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/worker"

	"github.com/tideline-cdc/tideline/activities"
	"github.com/tideline-cdc/tideline/workflows"
)

func main() {
	c, err := client.Dial(client.Options{HostPort: os.Getenv("TEMPORAL_ADDRESS")})
	if err != nil {
		log.Fatal(err)
	}
	w := worker.New(c, os.Getenv("TIDELINE_TASK_QUEUE"), worker.Options{})
	workflows.Register(w)
	_, err = activities.Register(c, w, activities.Options{})
	if err == nil {
		err = w.Run(worker.InterruptCh())
	}
	log.Fatal(err)
}
