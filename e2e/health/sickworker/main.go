// Sickworker is a worker whose own sinks misbehave, for the tests of health.
package main

import (
	"context"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/service"
)

type deaf struct{}

func (deaf) Write(context.Context, []tideline.Change) error { select {} }

type panicking struct{}

func (panicking) Write(_ context.Context, changes []tideline.Change) error {
	panic(string(changes[0].New))
}

func opener(sink tideline.Sink) tideline.OpenSink {
	return func(context.Context, string, tideline.SinkConfig) (tideline.Sink, error) { return sink, nil }
}

func main() {
	service.Main(service.Options{
		Sinks: map[string]tideline.OpenSink{"deaf": opener(deaf{}), "panicking": opener(panicking{})},
	})
}
