package webhook

import (
	"net/http"
	"strings"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"golang.org/x/net/http/httpguts"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// credentials are read for each request, so that a rotated secret is followed.
type credentials struct {
	header http.Header
	signer *standardwebhooks.Webhook // nil without a signing secret
	// secrets are masked in whatever is kept of a response.
	secrets []string
}

func readCredentials(config tideline.SinkConfig) (*credentials, error) {
	c := &credentials{header: http.Header{"Content-Type": {"application/json"}, "User-Agent": {"tideline"}}}
	for name, value := range config.Headers {
		c.header.Set(name, value)
	}
	for name, secret := range config.SecretHeaders {
		value, err := c.secret(secret)
		if err != nil {
			return nil, err
		}
		c.header.Set(name, value)
	}
	for name := range c.header {
		if !httpguts.ValidHeaderFieldName(name) || !httpguts.ValidHeaderFieldValue(c.header.Get(name)) {
			return nil, sink.NeedsOperator(nil,
				"header %q has a character that HTTP does not allow in its name or value", name)
		}
	}
	if config.SigningSecret == "" {
		return c, nil
	}
	secret, err := c.secret(config.SigningSecret)
	if err != nil {
		return nil, err
	}
	c.signer, err = standardwebhooks.NewWebhook(secret)
	if err != nil {
		return nil, sink.NeedsOperator(err, "secret %q must be base64, "+
			"with or without whsec_ in front; `openssl rand -base64 32` makes one", config.SigningSecret)
	}
	return c, nil
}

// secret drops the line end that a secret read from a file often has.
func (c *credentials) secret(name string) (string, error) {
	value, err := sink.Secret(name)
	// A receiver may quote a token without the "Bearer" before it.
	if words := strings.Fields(value); len(words) > 0 {
		c.secrets = append(c.secrets, strings.TrimSpace(value), words[len(words)-1])
	}
	return strings.TrimSpace(value), err
}

func (c *credentials) mask(text string) string {
	for _, secret := range c.secrets {
		text = strings.ReplaceAll(text, secret, "[secret]")
	}
	return text
}
