package webhook

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/guard"
)

const (
	// readBytes of a response are read, so that its connection can be used
	// again, and keptBytes of a refusal are kept.
	readBytes = 64 << 10
	keptBytes = 512
	// bodyGrace is how long a response's body may take after its status line.
	bodyGrace = 100 * time.Millisecond
	// maxRetryAfter keeps a receiver's slip from stopping delivery for days.
	maxRetryAfter = time.Hour
)

// A refusal is a response other than 2xx. Its body may quote row data.
type refusal struct {
	status int
	body   string
}

func (r *refusal) Error() string { return fmt.Sprintf("HTTP %d: %q", r.status, r.body) }

func statusOf(err error) int {
	if r, ok := errors.AsType[*refusal](err); ok {
		return r.status
	}
	return 0
}

// classifyResponse names only the host in a hint: a path or query may hold a token.
func (s *Sink) classifyResponse(response *http.Response, changes []tideline.Change, c *credentials) error {
	// The status is the answer, even if the body breaks off.
	read, _ := io.ReadAll(io.LimitReader(response.Body, readBytes))
	status := response.StatusCode
	if status/100 == 2 {
		s.conflicts.forget(changes)
		return nil
	}
	body := c.mask(string(read))
	class, advice := classOf(status)
	if status == http.StatusConflict && !s.conflicts.lastsTooLong(changes) {
		class = tideline.Transient
		advice = "it may still be working on an earlier attempt, so the request is sent again"
	}
	failure := &tideline.SinkError{
		Class: class,
		Hint: fmt.Sprintf("the webhook at %s answered %s; %s",
			s.url.Host, strings.TrimSpace(fmt.Sprint(status, " ", http.StatusText(status))), advice),
		RetryAfter: retryAfter(response.Header.Get("Retry-After"), time.Now()),
		SlowDown:   status == http.StatusTooManyRequests,
		Err:        &refusal{status: status, body: strings.Clone(body[:min(len(body), keptBytes)])},
	}
	if len(changes) == 1 {
		return sink.InChange(changes[0].ID, failure)
	}
	return failure
}

func classOf(status int) (class tideline.ErrorClass, advice string) {
	switch {
	case status == http.StatusBadRequest, status == http.StatusConflict, status == http.StatusUnprocessableEntity:
		return tideline.BadChange, "make it accept this change, or skip the change"
	case status == http.StatusRequestEntityTooLarge:
		return tideline.BadChange, "one change is too large for it, so raise its limit or skip the change"
	case status == http.StatusTooManyRequests:
		return tideline.Transient, "delivery goes on at the rate that it takes"
	case status == http.StatusRequestTimeout, status == http.StatusTooEarly, status >= 500:
		return tideline.Transient, "delivery resumes by itself when it recovers"
	case status == http.StatusUnauthorized, status == http.StatusForbidden:
		return tideline.NeedsOperator, "check sink.signingSecret and sink.secretHeaders"
	case status/100 == 3:
		return tideline.NeedsOperator, "redirects are not followed, so set sink.url to the final address"
	default:
		return tideline.NeedsOperator, "check that sink.url takes a POST of JSON"
	}
}

// retryAfter reads either form of the header: seconds, or a date.
func retryAfter(header string, now time.Time) time.Duration {
	if seconds, err := strconv.ParseUint(header, 10, 32); err == nil || errors.Is(err, strconv.ErrRange) {
		return min(time.Duration(seconds)*time.Second, maxRetryAfter)
	}
	if at, err := http.ParseTime(header); err == nil {
		return min(max(at.Sub(now), 0), maxRetryAfter)
	}
	return 0
}

// classifyFailure classes a request that got no response.
func (s *Sink) classifyFailure(err error) error {
	host := s.url.Host
	if errors.Is(err, guard.ErrLinkLocal) {
		return sink.NeedsOperator(err,
			"the webhook at %s, or its proxy, has a link-local or metadata address; choose another sink.url", host)
	}
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return sink.NeedsOperator(err, "the certificate of the webhook at %s is not trusted; "+
			"renew it, or give the worker its issuer in SSL_CERT_FILE", host)
	}
	if _, ok := errors.AsType[tls.RecordHeaderError](err); ok {
		return sink.NeedsOperator(err, "the webhook at %s does not speak TLS; check the scheme and port of sink.url",
			host)
	}
	cause := "the connection failed"
	if _, ok := errors.AsType[*net.DNSError](err); ok {
		cause = "the worker cannot resolve its name"
	} else if errors.Is(err, context.DeadlineExceeded) {
		cause = "it did not answer within sink.timeout"
	} else if errors.Is(err, syscall.ECONNREFUSED) {
		cause = "it refuses connections"
	}
	return sink.Transient(err, "cannot reach the webhook at %s: %s; delivery resumes by itself when it recovers",
		host, cause)
}
