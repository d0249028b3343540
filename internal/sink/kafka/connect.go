package kafka

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"net"
	"regexp"
	"strings"
	"time"

	"cloud.google.com/go/auth"
	"cloud.google.com/go/auth/credentials"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/oauth"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// dialTimeout is the client's own default, which a custom dialer replaces.
const dialTimeout = 10 * time.Second

// googleHost matches the hosts of Managed Service for Apache Kafka. Others
// under cloud.goog, such as those of Cloud Endpoints, are anybody's.
var googleHost = regexp.MustCompile(`^[a-z0-9.-]+\.managedkafka\.[a-z0-9-]+\.cloud\.goog$`)

const notGoogles = "`sasl: google` sends the worker's access token, so every broker must be one of Google's, " +
	"such as bootstrap.CLUSTER.REGION.managedkafka.PROJECT.cloud.goog:9092"

func isGoogles(address string) bool { return googleHost.MatchString(hostOf(address)) }

// A connector reaches and signs in to a cluster. It reads secrets for each
// connection, so that they can rotate.
type connector struct{ config tideline.SinkConfig }

// options returns the client's options, and fails if a secret is unusable.
func (c connector) options() ([]kgo.Opt, error) {
	options := []kgo.Opt{kgo.SeedBrokers(c.config.Brokers...), kgo.Dialer(c.dial)}
	if _, err := c.tls(); err != nil || c.config.SASL == "" {
		return options, err
	}
	mechanism, err := c.mechanism()
	return append(options, kgo.SASL(mechanism)), err
}

// dial is also given the addresses that brokers advertise.
func (c connector) dial(ctx context.Context, network, address string) (net.Conn, error) {
	google := c.config.SASL == googleSASL
	if google && !isGoogles(address) {
		return nil, sink.NeedsOperator(nil, "%s", notGoogles)
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	if !google && !c.config.TLS {
		return sink.Dial(ctx, new(net.Dialer), network, address)
	}
	config, err := c.tls()
	if err != nil {
		return nil, err
	}
	config.ServerName = hostOf(address)
	conn, err := sink.Dial(ctx, new(net.Dialer), network, address)
	if err != nil {
		return nil, err
	}
	secured := tls.Client(conn, config)
	if err := secured.HandshakeContext(ctx); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return secured, nil
}

func (c connector) tls() (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if name := c.config.CASecret; name != "" {
		pem, err := sink.Secret(name)
		if err != nil {
			return nil, err
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM([]byte(pem)) {
			return nil, sink.NeedsOperator(nil, "secret %q must hold the certificates to trust, as PEM", name)
		}
	}
	if name := c.config.CertificateSecret; name != "" {
		pem, err := sink.Secret(name)
		if err != nil {
			return nil, err
		}
		certificate, err := tls.X509KeyPair([]byte(pem), []byte(pem))
		if err != nil {
			return nil, sink.NeedsOperator(nil, "secret %q must hold a certificate and its private key, as PEM", name)
		}
		config.Certificates = []tls.Certificate{certificate}
	}
	return config, nil
}

func (c connector) mechanism() (sasl.Mechanism, error) {
	user := c.config.Username
	if c.config.SASL == googleSASL {
		found, err := googleCredentials()
		if err != nil {
			return nil, sink.NeedsOperator(err, "`sasl: google` needs Application Default Credentials on the worker")
		}
		return googleMechanism(found, user), nil
	}
	scramAuth := func(context.Context) (scram.Auth, error) {
		password, err := sink.Secret(c.config.PasswordSecret)
		return scram.Auth{User: user, Pass: password}, err
	}
	_, err := sink.Secret(c.config.PasswordSecret)
	switch c.config.SASL {
	case "scram-sha-256":
		return scram.Sha256(scramAuth), err
	case "scram-sha-512":
		return scram.Sha512(scramAuth), err
	default:
		return plain.Plain(func(ctx context.Context) (plain.Auth, error) {
			given, err := scramAuth(ctx)
			return plain.Auth{User: given.User, Pass: given.Pass}, err
		}), err
	}
}

func googleCredentials() (*auth.Credentials, error) {
	return credentials.DetectDefault(&credentials.DetectOptions{
		Scopes: []string{"https://www.googleapis.com/auth/cloud-platform"},
	})
}

// googleMechanism wraps an access token as Google's brokers want it: in the
// shape of a JWT, with the token in the place of the signature.
func googleMechanism(tokens auth.TokenProvider, principal string) sasl.Mechanism {
	return oauth.Oauth(func(ctx context.Context) (oauth.Auth, error) {
		token, err := tokens.Token(ctx)
		if err != nil {
			return oauth.Auth{}, sink.Transient(err,
				"the worker cannot get a Google access token; check its credentials")
		}
		claims, err := json.Marshal(struct {
			Expiry  int64  `json:"exp"`
			Issued  int64  `json:"iat"`
			Issuer  string `json:"iss"`
			Scope   string `json:"scope"`
			Subject string `json:"sub"`
		}{token.Expiry.Unix(), time.Now().Unix(), "Google", "kafka", principal})
		parts := []string{`{"typ":"JWT","alg":"GOOG_OAUTH2_TOKEN"}`, string(claims), token.Value}
		for i, part := range parts {
			parts[i] = base64.RawURLEncoding.EncodeToString([]byte(part))
		}
		return oauth.Auth{Token: strings.Join(parts, ".")}, err
	})
}
