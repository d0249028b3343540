package main

import (
	"context"
	"fmt"
	"io"
	"os"

	"github.com/tideline-cdc/tideline"
)

type printer struct {
	to     io.Writer
	prefix string
}

func openPrinter(_ context.Context, _ string, config tideline.SinkConfig) (tideline.Sink, error) {
	return printer{to: os.Stdout, prefix: config.Options["prefix"]}, nil
}

// Write gets each row's changes oldest first. After an error they come again.
func (p printer) Write(_ context.Context, changes []tideline.Change) error {
	for _, c := range changes {
		if _, err := fmt.Fprintf(p.to, "%s %s %s %s %s\n", p.prefix, c.Op, c.Table, c.Key, c.New); err != nil {
			return err
		}
	}
	return nil
}
