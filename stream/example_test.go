package stream_test

import (
	"context"
	"fmt"
	"log"

	"github.com/tideline-cdc/tideline/decode"
	"github.com/tideline-cdc/tideline/stream"
)

func ExampleRead() {
	config := stream.Config{
		Database: "projects/my-project/instances/main/databases/shop",
		Stream:   "Everything",
		Tables:   []string{"Orders"},
	}
	for txn, err := range stream.Read(context.Background(), config) {
		if err != nil {
			log.Fatal(err)
		}
		for _, change := range txn.Changes {
			var order struct{ ID int64 }
			if err := decode.Key(change, &order); err != nil {
				log.Fatal(err)
			}
			fmt.Println(change.Op, order.ID)
		}
		fmt.Println("to go on from here, set From to", txn.Position)
	}
}
