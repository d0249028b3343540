// Package emulators pins Google's emulators of the sinks' destinations, which only
// tests and benchmarks run. It is apart from devstack so that setup compiles quickly.
package emulators

import "github.com/tideline-cdc/tideline/internal/local/install"

var (
	// Bigtable is a program.
	Bigtable = install.Emulator{
		Component: "bigtable",
		Version:   "20250530",
		Pattern:   "platform/bigtable-emulator/cbtemulator",
		File:      "cbtemulator",
		Archives: install.Archives{"linux_amd64": {
			URL:    install.SDKComponents + "bigtable-linux-x86_64-20250530172306.tar.gz",
			SHA256: "fe2fb9c8ac715f0a7844c263007acefb303b76b3dbf38abdec71be3e684a698f",
		}},
	}
	// Firestore is a jar. The SDK asks for Java 21 with later versions, and Debian 12 has 17.
	Firestore = install.Emulator{
		Component: "cloud-firestore-emulator",
		Version:   "1.19.7",
		Pattern:   "platform/cloud-firestore-emulator/cloud-firestore-emulator.jar",
		File:      "cloud-firestore-emulator.jar",
		Archives: install.Archives{install.Platform: {
			URL:    install.SDKComponents + "cloud-firestore-emulator-20240524155722.tar.gz",
			SHA256: "0f7a96ab1d83ba0e4f53149c6cfc555dfd80be065a4ca966b101feb27fd2061a",
		}},
	}
	// PubSub is a jar.
	PubSub = install.Emulator{
		Component: "pubsub-emulator",
		Version:   "0.8.22",
		Pattern:   "platform/pubsub-emulator/lib/cloud-pubsub-emulator-*.jar",
		File:      "cloud-pubsub-emulator-0.8.22-all.jar",
		Archives: install.Archives{install.Platform: {
			URL:    install.SDKComponents + "pubsub-emulator-20250725161220.tar.gz",
			SHA256: "b6397d282a608a2f91810d239a3ac4e5b9233cffac88f984046fb02692238bfb",
		}},
	}
)
