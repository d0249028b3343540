package embedded_test

import (
	"context"
	"fmt"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/embedded"
	_ "github.com/tideline-cdc/tideline/sinks/jsonl"
)

// A pipeline whose sink the program has not imported is refused before Temporal is reached.
func ExampleStart() {
	_, err := embedded.Start(context.Background(), nil, "shop", tideline.Pipeline{
		Name:   "orders",
		Source: tideline.Source{Database: "projects/my-project/instances/main/databases/shop", Stream: "Everything"},
		Sink:   tideline.SinkConfig{Type: "postgres", URL: "postgres://tideline@db/shop"},
	})
	fmt.Println(strings.ReplaceAll(err.Error(), "; ", ";\n"))
	// Output:
	// pipeline orders: sink.type: this program lacks the postgres sink;
	// add import _ "github.com/tideline-cdc/tideline/sinks/postgres"
}
