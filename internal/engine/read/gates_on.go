//go:build !nogate

package read

const hasGates = true
