package activities

import (
	"google.golang.org/grpc"

	"github.com/tideline-cdc/tideline/internal/sink/temporal"
)

// DialOption belongs in the ConnectionOptions.DialOptions of the client that
// [Register] is given. With it the temporal sink slows down as soon as Temporal
// throttles it, and a run takes each signal once. It affects no other call.
func DialOption() grpc.DialOption { return temporal.DialOption() }
