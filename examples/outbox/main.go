// Command outbox shows the outbox pattern. It places an order, and records an
// event in the same Spanner transaction. Tideline turns that event into one
// SendReceipt workflow, which this program's worker then runs.
//
// In this directory, run `tideline run pipeline.yaml --emulator schema.sql`.
// Then, with the variables that it prints, `go run .`.
package main

import (
	"context"
	"crypto/rand"
	"flag"
	"log"

	"cloud.google.com/go/spanner"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/contrib/envconfig"
	"go.temporal.io/sdk/worker"
)

func main() {
	database := flag.String("database", "projects/my-project/instances/main/databases/shop",
		"source.database of the pipeline")
	flag.Parse()
	if err := run(context.Background(), *database); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, database string) error {
	db, err := spanner.NewClient(ctx, database)
	if err != nil {
		return err
	}
	defer db.Close()
	if err := placeOrder(ctx, db, "customer@example.com"); err != nil {
		return err
	}

	c, err := client.Dial(envconfig.MustLoadDefaultClientOptions())
	if err != nil {
		return err
	}
	defer c.Close()
	w := worker.New(c, "receipts", worker.Options{})
	w.RegisterWorkflow(SendReceipt)
	w.RegisterActivity(&mailer{db})
	return w.Run(worker.InterruptCh())
}

// placeOrder does not talk to Temporal. The order and its event commit together
// or not at all, so no crash can leave an order without its workflow.
func placeOrder(ctx context.Context, db *spanner.Client, email string) error {
	order := rand.Text()
	_, err := db.Apply(ctx, []*spanner.Mutation{
		spanner.InsertMap("Orders", map[string]any{"OrderId": order, "Email": email}),
		spanner.InsertMap("Outbox", map[string]any{"EventId": rand.Text(), "OrderId": order}),
	})
	if err == nil {
		log.Printf("placed order %s", order)
	}
	return err
}
