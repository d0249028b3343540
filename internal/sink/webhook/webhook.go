// Package webhook posts changes to an HTTP endpoint, as Standard Webhooks.
package webhook

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net/http"
	"net/url"
	"strconv"
	"sync/atomic"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/guard"
)

const (
	// maxRequestBytes is nginx's default limit. A larger change goes alone.
	maxRequestBytes = 1 << 20
	// minRequestBytes keeps a stray 413 from ending batching for good.
	minRequestBytes = 16 << 10
	bodyEnd         = "]}"
	idBytes         = 16
)

// A Sink posts to one URL.
type Sink struct {
	url *url.URL
	// bodyStart is the body up to the first change.
	bodyStart string
	env       sink.Env
	config    tideline.SinkConfig
	conflicts conflicts
	// transport is used without a client, so no redirect is ever followed.
	transport *http.Transport
	// requestBytes falls as the receiver answers 413.
	requestBytes atomic.Int64
}

// Open checks the secrets. It sends nothing.
func Open(_ context.Context, env sink.Env, config tideline.SinkConfig) (*Sink, error) {
	target, err := url.Parse(config.URL)
	if err != nil || target.Scheme != "http" && target.Scheme != "https" ||
		target.Hostname() == "" || target.User != nil {
		// The parser's error is left out, as it quotes the URL.
		return nil, sink.NeedsOperator(nil, "sink.url must be an http or https URL without a user or password")
	}
	pipeline, err := json.Marshal(env.Pipeline)
	if err != nil {
		return nil, err
	}
	s := &Sink{
		url:       target,
		bodyStart: `{"pipeline":` + string(pipeline) + `,"changes":[`,
		env:       env, config: config,
		conflicts: conflicts{patience: cmp.Or(time.Duration(config.Timeout), defaultPatience)},
		transport: guard.Transport(),
	}
	s.requestBytes.Store(maxRequestBytes)
	if _, err := readCredentials(config); err != nil {
		return nil, err
	}
	return s, nil
}

// Write posts the changes in order, in as few requests as fit, or if they are
// whole transactions, in one.
func (s *Sink) Write(ctx context.Context, changes []tideline.Change) error {
	if s.env.Atomic(changes) {
		body, _ := s.encode(changes, math.MaxInt)
		err := s.post(ctx, changes, body)
		if statusOf(err) == http.StatusRequestEntityTooLarge {
			return sink.TooLarge(sink.Classify(err).Err,
				"the webhook at %s answered 413 to a request of %d bytes; raise its limit", s.url.Host, len(body))
		}
		return err
	}
	limit := int(s.requestBytes.Load())
	for len(changes) > 0 {
		body, count := s.encode(changes, limit)
		err := s.post(ctx, changes[:count], body)
		switch {
		case err == nil:
			changes = changes[count:]
		case count > 1 && statusOf(err) == http.StatusRequestEntityTooLarge:
			limit = len(body) / 2
			s.requestBytes.Store(int64(max(limit, minRequestBytes)))
		default:
			return err
		}
	}
	return nil
}

// WriteWatermark implements [tideline.WatermarkSink].
func (s *Sink) WriteWatermark(ctx context.Context, through time.Time) error {
	err := s.post(ctx, nil, []byte(s.bodyStart+`],"watermark":"`+sink.TimeText(through)+`"}`))
	if statusOf(err) == http.StatusConflict { // it has had this one
		return nil
	}
	return err
}

// Check posts an empty list of changes, which tries the URL and the credentials.
func (s *Sink) Check(ctx context.Context) error {
	err := s.post(ctx, nil, []byte(s.bodyStart+bodyEnd))
	switch status := statusOf(err); {
	case status == http.StatusConflict: // every check has the same ID
		return nil
	case sink.IsBadChange(err):
		return sink.Warning(fmt.Sprintf("the webhook at %s answered %d to a request without changes. "+
			"That is fine if it only refuses an empty list; "+
			"if it refuses the signature or a header, it will refuse every change, "+
			"so check sink.signingSecret and sink.secretHeaders", s.url.Host, status))
	default:
		return err
	}
}

// Close closes the connections that are kept alive.
func (s *Sink) Close() error {
	s.transport.CloseIdleConnections()
	return nil
}

// encode returns a body with as many of the changes as fit, and at least one.
// The body is not pooled: the transport may read it after the response comes.
func (s *Sink) encode(changes []tideline.Change, limit int) (body []byte, count int) {
	size := len(s.bodyStart)
	for i := 0; i < len(changes) && size < limit; i++ {
		size += sink.JSONSize(&changes[i])
	}
	body = changes[0].AppendJSON(append(make([]byte, 0, size), s.bodyStart...))
	for count = 1; count < len(changes); count++ {
		longer := changes[count].AppendJSON(append(body, ','))
		if len(longer)+len(bodyEnd) > limit {
			break
		}
		body = longer
	}
	return append(body, bodyEnd...), count
}

// messageID is the same whenever a pipeline sends the same changes together, or the same watermark.
func (s *Sink) messageID(changes []tideline.Change, body []byte) string {
	text := []byte(s.bodyStart)
	if len(changes) == 0 {
		text = body
	}
	for i := range changes {
		text = append(append(text, changes[i].ID...), 0)
	}
	sum := sha256.Sum256(text)
	return "msg_" + hex.EncodeToString(sum[:idBytes])
}

func (s *Sink) post(ctx context.Context, changes []tideline.Change, body []byte) error {
	credentials, err := readCredentials(s.config)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, s.url.String(), bytes.NewReader(body))
	if err != nil {
		return sink.NeedsOperator(errors.Unwrap(err), "sink.url is not a valid URL")
	}
	id, now := s.messageID(changes, body), time.Now()
	request.Header = credentials.header
	request.Header.Set(standardwebhooks.HeaderWebhookID, id)
	request.Header.Set(standardwebhooks.HeaderWebhookTimestamp, strconv.FormatInt(now.Unix(), 10))
	if credentials.signer != nil {
		signature, err := credentials.signer.Sign(id, now, body)
		if err != nil {
			return sink.NeedsOperator(err, "cannot sign with sink.signingSecret")
		}
		request.Header.Set(standardwebhooks.HeaderWebhookSignature, signature)
	}
	response, err := s.transport.RoundTrip(request)
	if err != nil {
		return s.classifyFailure(err)
	}
	defer response.Body.Close()
	defer time.AfterFunc(bodyGrace, cancel).Stop()
	return s.classifyResponse(response, changes, credentials)
}
