package sinktest_test

import (
	"fmt"

	"github.com/tideline-cdc/tideline/sinktest"
)

func ExampleUpdate() {
	type Order struct {
		ID    int64 `spanner:"Id"`
		State string
	}
	c := sinktest.Update("Orders", Order{7, "NEW"}, Order{7, "PAID"})
	fmt.Printf("%s %s %s %s -> %s\n", c.Op, c.Table, c.Key, c.Old, c.New)
	// Output: update Orders {"Id":"7"} {"State":"NEW"} -> {"State":"PAID"}
}
