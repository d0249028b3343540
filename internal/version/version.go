// Package version names the build.
package version

import "runtime/debug"

// release is set by the linker in `make build` and `make dist`.
var release string

// String returns the release, or the module's version in a `go install` build.
func String() string {
	if info, ok := debug.ReadBuildInfo(); release == "" && ok {
		return info.Main.Version
	}
	return release
}
