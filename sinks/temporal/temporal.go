// Package temporal adds the sink of type temporal to a program that embeds Tideline.
package temporal

import (
	"google.golang.org/grpc"

	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/sink/temporal"
)

func init() { builtin.Link(temporal.Driver) }

// DialOption belongs in the ConnectionOptions.DialOptions of the program's Temporal client. With it
// the sink slows down as soon as Temporal throttles it, and a run takes each signal once. It affects no other call.
func DialOption() grpc.DialOption { return temporal.DialOption() }
