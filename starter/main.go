// Command tideline starts and operates Tideline's pipelines.
package main

import (
	"os"

	"github.com/tideline-cdc/tideline/internal/cli"
)

func main() { os.Exit(cli.Main(os.Args[1:])) }
