// Package promises_test holds Tideline to its promises on simulated streams,
// with real workers, a real Temporal server and metadata on Google's emulator.
package promises_test

import (
	"testing"

	"github.com/tideline-cdc/tideline/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m, testbed.Options{}) }
