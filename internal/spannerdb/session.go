package spannerdb

import (
	"time"

	"github.com/googleapis/gax-go/v2"
	"google.golang.org/grpc/codes"
)

// sessionPatience is a third of what a command gives one call, so that the cause comes first.
const sessionPatience = 5 * time.Second

// SessionRetry is the call option for making a session, which is a client's first
// call. Left alone, Google's client repeats that until the caller's deadline, and
// then reports a timeout in place of "no such host" or "connection refused".
func SessionRetry() gax.CallOption {
	return gax.WithRetry(func() gax.Retryer {
		// The codes and the first pause are those of Google's client.
		backoff := gax.Backoff{Initial: 250 * time.Millisecond, Max: time.Second}
		return retryUntil{
			Retryer:  gax.OnCodes([]codes.Code{codes.Unavailable, codes.ResourceExhausted}, backoff),
			deadline: time.Now().Add(sessionPatience),
		}
	})
}

type retryUntil struct {
	gax.Retryer
	deadline time.Time
}

func (r retryUntil) Retry(err error) (time.Duration, bool) {
	if time.Now().After(r.deadline) {
		return 0, false
	}
	return r.Retryer.Retry(err)
}
