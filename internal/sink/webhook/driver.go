package webhook

import (
	"encoding/hex"
	"fmt"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
)

// Driver describes the sink of type webhook.
var Driver = sink.Driver{
	Type:   "webhook",
	Fields: []string{"url", "signingSecret", "headers", "secretHeaders", "naming", "watermarks"},
	Validate: func(p sink.Problems, s tideline.SinkConfig) {
		checkURL(p, s.URL)
		p.SecretName("sink.signingSecret", s.SigningSecret)
		checkHeaders(p, s)
	},
	Destination: func(s tideline.SinkConfig) string { return "webhook " + endpoint(s.URL) },
	Open:        sink.Opener(Open),
	Secrets: func(s tideline.SinkConfig) []string {
		return append(slices.Sorted(maps.Values(s.SecretHeaders)), s.SigningSecret)
	},
}

var (
	credentialHeader = regexp.MustCompile(
		`(?i)authorization|cookie|secret|password|credential|api-?key|(^|-)(token|auth)$`)
	// reservedHeader is set by the sink or by HTTP itself.
	reservedHeader = regexp.MustCompile(`(?i)^(host|connection|upgrade|te|trailer|transfer-encoding|` +
		`content-(length|encoding)|webhook-(id|timestamp|signature))$`)
)

// endpoint drops a URL's query and hashes its path, as either can be a token.
func endpoint(text string) string {
	address, err := url.Parse(text)
	if err != nil {
		return ""
	}
	const shownBytes = 4
	digest := replica.DigestOf(strings.TrimPrefix(address.Path, "/"))
	return fmt.Sprintf("%s (path %s)", strings.ToLower(address.Host), hex.EncodeToString(digest[:shownBytes]))
}

func checkURL(p sink.Problems, text string) {
	u, err := url.Parse(text)
	switch {
	case err == nil && u.User != nil:
		p.Fail("sink.url", "a user and password here would be stored in Temporal; "+
			"send an Authorization header with sink.secretHeaders")
	case err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "":
		p.Fail("sink.url", "want a URL such as https://example.com/changes")
	case u.Port() != "":
		if _, err := strconv.ParseUint(u.Port(), 10, 16); err != nil {
			p.Fail("sink.url", "the port is above 65535")
		}
	}
}

func checkHeaders(p sink.Problems, s tideline.SinkConfig) {
	plain := map[string]bool{}
	for _, name := range slices.Sorted(maps.Keys(s.Headers)) {
		field := p.Entry("sink.headers", name)
		plain[strings.ToLower(name)] = true
		checkHeader(p, field, name, s.Headers[name])
		if credentialHeader.MatchString(name) {
			p.Fail(field,
				"its value would be stored in Temporal; move it to sink.secretHeaders, and give a secret's name")
		}
	}
	for _, name := range slices.Sorted(maps.Keys(s.SecretHeaders)) {
		field := p.Entry("sink.secretHeaders", name)
		checkHeader(p, field, name, s.SecretHeaders[name])
		p.SecretName(field, s.SecretHeaders[name])
		if plain[strings.ToLower(name)] {
			p.Fail(field, "this header is in sink.headers too")
		}
	}
}

// checkHeader need not look for line breaks: no value may hold a control character.
func checkHeader(p sink.Problems, field, name, value string) {
	switch {
	case !httpguts.ValidHeaderFieldName(name):
		p.Fail(field, "not a header's name; use letters, digits and dashes")
	case reservedHeader.MatchString(name):
		p.Fail(field, "Tideline sets this header itself")
	case value == "":
		p.Fail(field, "the value is missing")
	}
}
