package kafka

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"strings"

	"cloud.google.com/go/auth"
	"github.com/twmb/franz-go/pkg/sr"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/guard"
)

// googleRegistry is the one host to which `google: true` sends the worker's access token.
const googleRegistry = "managedkafka.googleapis.com"

func isGooglesRegistry(address *url.URL) bool {
	return address.Scheme == "https" && address.Host == googleRegistry
}

// A registry is a schema registry with Confluent's API. Its errors have a class.
type registry struct {
	client    *sr.Client
	transport *http.Transport
	// place tells it from other registries, whose IDs differ.
	place string
}

func openRegistry(config tideline.Avro) (*registry, error) {
	if !config.Google {
		return newRegistry(config, nil)
	}
	if address, err := url.Parse(config.Registry); err != nil || !isGooglesRegistry(address) {
		return nil, sink.NeedsOperator(nil, "sink.avro.google is only for https://%s", googleRegistry)
	}
	tokens, err := googleCredentials()
	if err != nil {
		return nil, sink.NeedsOperator(err, "sink.avro.google needs Application Default Credentials on the worker")
	}
	return newRegistry(config, tokens)
}

// newRegistry signs in with the tokens, unless that is nil.
func newRegistry(config tideline.Avro, tokens auth.TokenProvider) (r *registry, err error) {
	signIn := func(request *http.Request) error {
		switch {
		case tokens != nil:
			token, err := tokens.Token(request.Context())
			if err != nil {
				return sink.Transient(err, "the worker cannot get a Google access token; check its credentials")
			}
			request.Header.Set("Authorization", "Bearer "+token.Value)
		case config.PasswordSecret != "":
			password, err := sink.Secret(config.PasswordSecret)
			request.SetBasicAuth(config.Username, password)
			return err
		}
		return nil
	}
	r = &registry{transport: guard.Transport(), place: strings.TrimSuffix(config.Registry, "/") + "/"}
	noRedirects := func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	r.client, err = sr.NewClient(sr.URLs(strings.TrimSuffix(r.place, "/")), sr.UserAgent("tideline"), sr.PreReq(signIn),
		sr.HTTPClient(&http.Client{Transport: r.transport, CheckRedirect: noRedirects}))
	if err != nil {
		return nil, sink.NeedsOperator(nil, "sink.avro.registry is not a valid URL")
	}
	return r, nil
}

func (r *registry) close() { r.transport.CloseIdleConnections() }

// A registered is a schema with its ID. Its JSON is stored.
type registered struct {
	ID     int    `json:"id"`
	Schema string `json:"schema"`
}

// latest returns the zero value if the subject has no schema.
func (r *registry) latest(ctx context.Context, subject string) (registered, error) {
	const subjectNotFound, versionNotFound = 40401, 40402
	found, err := r.client.SchemaByVersion(ctx, subject, -1)
	answer, _ := errors.AsType[*sr.ResponseError](err)
	if answer != nil && (answer.ErrorCode == subjectNotFound || answer.ErrorCode == versionNotFound) {
		return registered{}, nil
	}
	return registered{found.ID, found.Schema.Schema}, classifyRegistry(err, subject)
}

func (r *registry) register(ctx context.Context, subject, schema string) (registered, error) {
	id, err := r.client.RegisterSchema(ctx, subject, sr.Schema{Schema: schema}, -1, -1)
	return registered{id, schema}, classifyRegistry(err, subject)
}

// classifyRegistry may quote the registry, which has been sent names and types, and no row.
func classifyRegistry(err error, subject string) error {
	answer, answered := errors.AsType[*sr.ResponseError](err)
	switch {
	case err == nil, isA[*tideline.SinkError](err):
		return err
	case errors.Is(err, guard.ErrLinkLocal):
		return sink.NeedsOperator(err, "sink.avro.registry is a link-local or metadata address, which is refused")
	case !answered, answer.StatusCode >= http.StatusInternalServerError,
		answer.StatusCode == http.StatusTooManyRequests:
		return sink.Transient(err, "the schema registry is unreachable or busy; delivery resumes by itself")
	case answer.StatusCode == http.StatusUnauthorized, answer.StatusCode == http.StatusForbidden:
		return sink.NeedsOperator(err, "the schema registry refuses the sign-in, or the use of subject %q; "+
			"check sink.avro, and the user's rights", subject)
	case answer.StatusCode == http.StatusConflict, answer.StatusCode == http.StatusUnprocessableEntity:
		return sink.NeedsOperator(err, "the schema registry refuses the schema of subject %q: %.300q; "+
			"relax the subject's compatibility, and delivery resumes by itself", subject, answer.Message)
	default:
		return sink.NeedsOperator(err, "the schema registry answers %d; check that sink.avro.registry is its URL",
			answer.StatusCode)
	}
}
