// Package webhook posts changes to an HTTP endpoint, as Standard Webhooks.
package webhook

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"golang.org/x/net/http/httpguts"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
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
	header    http.Header
	signer    *standardwebhooks.Webhook // nil without a signing secret
	// secrets are masked in whatever is kept of a response.
	secrets []string
	// transport is used without a client, so no redirect is ever followed.
	transport *http.Transport
	// requestBytes falls as the receiver answers 413.
	requestBytes atomic.Int64
}

// Open resolves the secrets. It sends nothing.
func Open(_ context.Context, env sink.Env, config tideline.SinkConfig) (*Sink, error) {
	target, err := url.Parse(config.URL)
	if err != nil || target.Scheme != "http" && target.Scheme != "https" || target.Hostname() == "" || target.User != nil {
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
		header:    http.Header{"Content-Type": {"application/json"}, "User-Agent": {"tideline"}},
		transport: guard{refuses: isLinkLocal, proxy: http.ProxyFromEnvironment, lookup: net.DefaultResolver.LookupNetIP}.transport(),
	}
	s.requestBytes.Store(maxRequestBytes)
	if err := s.setHeaders(config); err != nil {
		return nil, err
	}
	if config.SigningSecret != "" {
		secret, err := s.secret(config.SigningSecret)
		if err != nil {
			return nil, err
		}
		if s.signer, err = standardwebhooks.NewWebhook(secret); err != nil {
			return nil, sink.NeedsOperator(err, "secret %q must be base64, with or without whsec_ in front; `openssl rand -base64 32` makes one", config.SigningSecret)
		}
	}
	return s, nil
}

// secret drops the line end that a secret read from a file often has.
func (s *Sink) secret(name string) (string, error) {
	value, err := sink.Secret(name)
	// A receiver may quote a token without the "Bearer" before it.
	if words := strings.Fields(value); len(words) > 0 {
		s.secrets = append(s.secrets, strings.TrimSpace(value), words[len(words)-1])
	}
	return strings.TrimSpace(value), err
}

func (s *Sink) setHeaders(config tideline.SinkConfig) error {
	for name, value := range config.Headers {
		s.header.Set(name, value)
	}
	for name, secret := range config.SecretHeaders {
		value, err := s.secret(secret)
		if err != nil {
			return err
		}
		s.header.Set(name, value)
	}
	for name := range s.header {
		if !httpguts.ValidHeaderFieldName(name) || !httpguts.ValidHeaderFieldValue(s.header.Get(name)) {
			return sink.NeedsOperator(nil, "header %q has a character that HTTP does not allow in its name or value", name)
		}
	}
	return nil
}

// Write posts the changes in order, in as few requests as fit.
func (s *Sink) Write(ctx context.Context, changes []tideline.Change) error {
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

// Check posts an empty list of changes, which tries the URL and the credentials.
func (s *Sink) Check(ctx context.Context) error {
	err := s.post(ctx, nil, []byte(s.bodyStart+bodyEnd))
	// A receiver is free to find an empty list invalid.
	if err != nil && !sink.IsBadChange(err) {
		return err
	}
	return nil
}

// Close closes the connections that are kept alive.
func (s *Sink) Close() error {
	s.transport.CloseIdleConnections()
	return nil
}

// encode returns a body with as many of the changes as fit, and at least one.
// The body is not pooled: the transport may read it after the response comes.
func (s *Sink) encode(changes []tideline.Change, limit int) (body []byte, count int) {
	body = changes[0].AppendJSON([]byte(s.bodyStart))
	for count = 1; count < len(changes); count++ {
		longer := changes[count].AppendJSON(append(body, ','))
		if len(longer)+len(bodyEnd) > limit {
			break
		}
		body = longer
	}
	return append(body, bodyEnd...), count
}

// messageID is the same whenever a pipeline sends the same changes together.
func (s *Sink) messageID(changes []tideline.Change) string {
	text := []byte(s.bodyStart)
	for i := range changes {
		text = append(append(text, changes[i].ID...), 0)
	}
	sum := sha256.Sum256(text)
	return "msg_" + hex.EncodeToString(sum[:idBytes])
}

func (s *Sink) post(ctx context.Context, changes []tideline.Change, body []byte) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, s.url.String(), bytes.NewReader(body))
	if err != nil {
		return sink.NeedsOperator(errors.Unwrap(err), "sink.url is not a valid URL")
	}
	id, now := s.messageID(changes), time.Now()
	request.Header = s.header.Clone()
	request.Header.Set(standardwebhooks.HeaderWebhookID, id)
	request.Header.Set(standardwebhooks.HeaderWebhookTimestamp, strconv.FormatInt(now.Unix(), 10))
	if s.signer != nil {
		signature, err := s.signer.Sign(id, now, body)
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
	return s.classifyResponse(response)
}
