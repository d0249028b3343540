// Command embedded is a Temporal worker of your own, with Tideline and one sink added to it.
//
//	go run . projects/my-project/instances/main/databases/shop
package main

import (
	"context"
	"log"
	"os"

	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/contrib/envconfig"
	"go.temporal.io/sdk/worker"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/embedded"
	_ "github.com/tideline-cdc/tideline/sinks/jsonl"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: embedded DATABASE")
	}
	if err := run(os.Args[1]); err != nil {
		log.Fatal(err)
	}
}

func run(database string) error {
	c, err := client.Dial(envconfig.MustLoadDefaultClientOptions())
	if err != nil {
		return err
	}
	defer c.Close()
	w := worker.New(c, "shop", worker.Options{}) // with your own workflows and activities

	stop, err := embedded.Register(c, w, embedded.Options{TaskQueue: "shop"})
	if err != nil {
		return err
	}
	defer stop()
	_, err = embedded.Start(context.Background(), c, "shop", tideline.Pipeline{
		Name:   "orders",
		Source: tideline.Source{Database: database, Stream: "Everything", Snapshot: true},
		Sink:   tideline.SinkConfig{Type: "jsonl", Path: "orders.jsonl"},
	})
	if err != nil {
		return err
	}
	return w.Run(worker.InterruptCh())
}
