//go:build nogate

package read

// A build without gates reorders changes. It exists so that the chaos test can
// show that its checker notices.
const hasGates = false
