package kafka

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/auth"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

var shopTopics = kfake.SeedTopics(1, "shop.Orders", "shop.sales.Lines")

// selfSigned returns a certificate for the loopback address, with its key.
func selfSigned(t *testing.T) (text string, pair tls.Certificate, pool *x509.CertPool) {
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	require.NoError(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	require.NoError(t, err)
	both := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...)
	pair, err = tls.X509KeyPair(both, both)
	require.NoError(t, err)
	pool = x509.NewCertPool()
	pool.AddCert(pair.Leaf)
	return string(both), pair, pool
}

func TestTLSChecksBothSides(t *testing.T) {
	brokers, brokersPair, _ := selfSigned(t)
	workers, _, workersPool := selfSigned(t)
	t.Setenv("TIDELINE_SECRET_CA", brokers)
	t.Setenv("TIDELINE_SECRET_ME", workers)
	t.Setenv("TIDELINE_SECRET_JUNK", "s3cr3t")
	cluster := startCluster(t, shopTopics, kfake.TLS(&tls.Config{
		Certificates: []tls.Certificate{brokersPair},
		ClientAuth:   tls.RequireAndVerifyClientCert,
		ClientCAs:    workersPool,
	}))
	require.NoError(t, write(t, shopSink(t, cluster, tideline.SinkConfig{
		TLS:               true,
		CASecret:          "ca",
		CertificateSecret: "me",
	}), order(1, "eu", "a")))
	require.EqualValues(t, 1, cluster.PartitionInfo("shop.Orders", 0).HighWatermark)

	check := func(config tideline.SinkConfig) error { return shopSink(t, cluster, config).Check(t.Context()) }
	refusal(t, check(tideline.SinkConfig{TLS: true, CASecret: "me", CertificateSecret: "me"}),
		tideline.NeedsOperator, "not trusted")
	require.Contains(t, sink.Classify(check(tideline.SinkConfig{TLS: true, CASecret: "ca"})).Hint, "sink.tls")
	require.Contains(t, sink.Classify(check(tideline.SinkConfig{})).Hint, "sink.tls")
	for _, config := range []tideline.SinkConfig{{CASecret: "junk"}, {CertificateSecret: "junk"}} {
		_, err := Open(t.Context(), sink.Env{}, config)
		refusal(t, err, tideline.NeedsOperator, `"junk"`, "PEM")
	}
}

func TestSASLSignsInAndFollowsARotatedPassword(t *testing.T) {
	ca, pair, _ := selfSigned(t)
	t.Setenv("TIDELINE_SECRET_CA", ca)
	for _, mechanism := range []string{"plain", "scram-sha-256", "scram-sha-512"} {
		t.Run(mechanism, func(t *testing.T) {
			cluster := startCluster(t, shopTopics, kfake.TLS(&tls.Config{Certificates: []tls.Certificate{pair}}),
				kfake.EnableSASL(), kfake.Superuser(strings.ToUpper(mechanism), "tideline", "new"))
			// As a real broker answers a wrong password. This one would hang up.
			cluster.ControlKey(int16(kmsg.SASLAuthenticate), func(r kmsg.Request) (kmsg.Response, error, bool) {
				answer := r.ResponseKind().(*kmsg.SASLAuthenticateResponse)
				answer.ErrorCode = kerr.SaslAuthenticationFailed.Code
				return answer, nil, true
			})
			t.Setenv("TIDELINE_SECRET_PASS", "s3cr3t")
			s := shopSink(t, cluster, tideline.SinkConfig{
				TLS:            true,
				CASecret:       "ca",
				SASL:           mechanism,
				Username:       "tideline",
				PasswordSecret: "pass",
			})
			refusal(t, s.Check(t.Context()), tideline.NeedsOperator, "refuses the sign-in")
			t.Setenv("TIDELINE_SECRET_PASS", "new")
			require.NoError(t, write(t, s, order(1, "eu", "a")))
			require.EqualValues(t, 1, cluster.PartitionInfo("shop.Orders", 0).HighWatermark)
		})
	}
}

func TestAUserNeedsOnlyTheRightToWrite(t *testing.T) {
	grant := func(topic string, operation kmsg.ACLOperation) kfake.ACL {
		return kfake.ACL{
			Resource:  kmsg.ACLResourceTypeTopic,
			Name:      topic,
			Pattern:   kmsg.ACLResourcePatternTypeLiteral,
			Operation: operation,
			Allow:     true,
		}
	}
	cluster := startCluster(t, shopTopics, kfake.EnableSASL(), kfake.EnableACLs(),
		kfake.User("SCRAM-SHA-256", "tideline",
			"pass", grant("shop.Orders", kmsg.ACLOperationWrite), grant("shop.sales.Lines", kmsg.ACLOperationRead)))
	t.Setenv("TIDELINE_SECRET_PASS", "pass")
	s := shopSink(t, cluster, tideline.SinkConfig{SASL: "scram-sha-256", Username: "tideline", PasswordSecret: "pass"})
	require.Equal(t, "sales.Lines",
		refusal(t, s.Check(t.Context()), tideline.NeedsOperator, `"shop.sales.Lines"`, "grant Write").Table)
	require.NoError(t, write(t, s, order(1, "eu", "a")))
}

type fixedToken auth.Token

func (f *fixedToken) Token(context.Context) (*auth.Token, error) { return (*auth.Token)(f), nil }

func TestGooglesSignInWrapsTheAccessToken(t *testing.T) {
	cluster := startCluster(t, shopTopics)
	var given atomic.Value
	cluster.Control(func(r kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		switch request := r.(type) {
		case *kmsg.SASLHandshakeRequest:
			return r.ResponseKind(), nil, request.Mechanism == "OAUTHBEARER"
		case *kmsg.SASLAuthenticateRequest:
			given.Store(string(request.SASLAuthBytes))
			return r.ResponseKind(), nil, true
		}
		return nil, nil, false
	})
	token := &fixedToken{Value: "ya29.?>token", Expiry: time.Unix(2_000_000_000, 0)}
	s, err := open(sink.Env{Pipeline: "shop", Source: shop}, tideline.SinkConfig{},
		[]kgo.Opt{
			kgo.SeedBrokers(cluster.ListenAddrs()...),
			kgo.SASL(googleMechanism(token, "worker@p.iam.gserviceaccount.com")),
		})
	require.NoError(t, err)
	defer s.Close()
	require.NoError(t, write(t, s, order(1, "eu", "a")))

	var parts []string
	for part := range strings.SplitSeq(
		strings.TrimSuffix(strings.TrimPrefix(given.Load().(string), "n,,\x01auth=Bearer "), "\x01\x01"), ".") {
		decoded, err := base64.RawURLEncoding.DecodeString(part)
		require.NoError(t, err)
		parts = append(parts, string(decoded))
	}
	require.Len(t, parts, 3)
	require.JSONEq(t, `{"typ":"JWT","alg":"GOOG_OAUTH2_TOKEN"}`, parts[0])
	var claims struct {
		Exp, Iat int64
		Iss, Sub string
	}
	require.NoError(t, json.Unmarshal([]byte(parts[1]), &claims))
	require.Equal(t, []any{token.Expiry.Unix(), "Google", "worker@p.iam.gserviceaccount.com", token.Value},
		[]any{claims.Exp, claims.Iss, claims.Sub, parts[2]})
	require.Positive(t, claims.Iat)
}

func TestGooglesTokenGoesToNoOtherBrokerEvenIfOneIsAdvertised(t *testing.T) {
	cluster := startCluster(t)
	_, err := connector{tideline.SinkConfig{SASL: googleSASL}}.dial(t.Context(), "tcp", cluster.ListenAddrs()[0])
	refusal(t, classify(err), tideline.NeedsOperator, "one of Google's")
}
