// Command parse prints what each pipeline file means, as one line of JSON. It is
// built as a part of the release.
package main

import (
	"encoding/json"
	"log"
	"os"
	"strings"

	"github.com/tideline-cdc/tideline/internal/pipelinefile"
)

func main() {
	for _, file := range os.Args[1:] {
		text, err := os.ReadFile(file)
		if err != nil {
			log.Fatal(err)
		}
		p, _, err := pipelinefile.Expand(text, func(name string) (string, bool) { return strings.ToLower(name), true })
		if err != nil {
			log.Fatal(file, ": ", err)
		}
		if err := json.NewEncoder(os.Stdout).Encode(p); err != nil {
			log.Fatal(err)
		}
	}
}
