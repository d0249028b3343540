//go:build !nogate

package reader

const gatesHold = true
