// Command reader prints a change stream, and keeps its position in a file.
//
//	go run . projects/my-project/instances/main/databases/shop Everything
package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log"
	"os"

	"github.com/tideline-cdc/tideline/stream"
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: reader DATABASE STREAM")
	}
	saved, err := os.ReadFile("position")
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		log.Fatal(err)
	}
	config := stream.Config{Database: os.Args[1], Stream: os.Args[2], From: stream.Position(saved)}
	for txn, err := range stream.Read(context.Background(), config) {
		if err != nil {
			log.Fatal(err)
		}
		for _, c := range txn.Changes {
			fmt.Printf("%s %s %s %s\n", c.Op, c.Table, c.Key, c.New)
		}
		if err := save(txn.Position); err != nil {
			log.Fatal(err)
		}
	}
}

// save renames, so that a kill leaves a whole position.
func save(position stream.Position) error {
	if err := os.WriteFile("position.new", []byte(position), 0o644); err != nil {
		return err
	}
	return os.Rename("position.new", "position")
}
