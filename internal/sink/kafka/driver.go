package kafka

import (
	"maps"
	"net"
	"net/url"
	"slices"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// Driver describes the sink of type kafka.
var Driver = sink.Driver{
	Type: "kafka",
	Fields: []string{
		"brokers", "topic", "key", "format", "connector", "omit", "keyOrder",
		"tls", "caSecret", "certificateSecret", "sasl", "username", "passwordSecret", "naming", "watermarks", "avro",
	},
	Validate: func(p sink.Problems, s tideline.SinkConfig) {
		checkRecords(p, s)
		checkBrokers(p, s)
		checkSignIn(p, s)
		checkAvro(p, s)
	},
	Destination: func(s tideline.SinkConfig) string {
		return "kafka " + strings.ToLower(strings.Join(slices.Sorted(slices.Values(s.Brokers)), ",")) +
			"/" + topicPattern("NAME", s)
	},
	Open: sink.Opener(Open),
	Secrets: func(s tideline.SinkConfig) []string {
		return []string{s.PasswordSecret, s.CASecret, s.CertificateSecret, s.Avro.PasswordSecret}
	},
	NeedsWholeRows: func(s tideline.SinkConfig) bool { return s.Format == debeziumFormat },
	NoTransactions: "Kafka keeps order only within a partition, and a transaction's rows go to several",
}

const (
	debeziumFormat = "debezium"
	googleSASL     = "google"

	omitKeySchema   = "keySchema"
	omitValueSchema = "valueSchema"
	omitTombstones  = "tombstones"
)

var (
	brokerFormat = sink.NewFormat(
		`([A-Za-z0-9][\w.-]*|\[[0-9A-Fa-f:]+\]):([1-5]?\d{1,4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])`,
		"a host and port, such as kafka-1.example.com:9092; for several, use a list")
	topicFormat = sink.NewFormat(`([\w.-]|\{\w+\}){1,249}`,
		"a topic of letters, digits, dots, dashes and underscores, in which {table} and {Column} may stand")
	keyFormat = sink.NewFormat(`([^{}]|\{\w+\})+`,
		"a text in which {table} and {Column} may stand, and no other braces")
)

func checkRecords(p sink.Problems, s tideline.SinkConfig) {
	if p.Optional("sink.topic", s.Topic, topicFormat) && strings.HasPrefix(s.Topic, internalTopics) {
		p.Fail("sink.topic", "topics that start with %s are Kafka's own", internalTopics)
	}
	if s.Watermarks > 0 && len(parsePattern("", s.Topic).columns) > 0 {
		p.Fail("sink.watermarks",
			"watermarks go to every topic, and those that sink.topic makes of values are not known")
	}
	p.Optional("sink.key", s.Key, keyFormat)
	p.Optional("sink.format", s.Format, sink.NewFormat(`tideline|debezium`, "tideline or debezium"))
	if s.Format != debeziumFormat {
		if s.Connector != "" || len(s.Omit) > 0 || len(s.KeyOrder) > 0 {
			p.Fail("sink.format", "connector, omit and keyOrder apply only to `format: debezium`")
		}
		return
	}
	if s.Key != "" {
		p.Fail("sink.key", "`format: debezium` has its own keys; remove one of the two")
	}
	p.Optional("sink.connector", s.Connector,
		sink.NewFormat(`[^{}_][^{}]{0,199}`, "the name of the Debezium connector"))
	for _, part := range s.Omit {
		p.Required("sink.omit", part,
			sink.NewFormat(`keySchema|valueSchema|tombstones`, "any of keySchema, valueSchema and tombstones"))
	}
	for _, table := range slices.Sorted(maps.Keys(s.KeyOrder)) {
		if len(s.KeyOrder[table]) == 0 {
			p.Fail(p.Entry("sink.keyOrder", table), "want the table's key columns, in the order of Debezium's keys")
		}
	}
}

func checkBrokers(p sink.Problems, s tideline.SinkConfig) {
	if len(s.Brokers) == 0 {
		p.Required("sink.brokers", "", brokerFormat)
	}
	for _, broker := range s.Brokers {
		if p.Required("sink.brokers", broker, brokerFormat) && s.SASL == googleSASL && !isGoogles(broker) {
			p.Fail("sink.brokers", "%s", notGoogles)
		}
	}
}

func checkSignIn(p sink.Problems, s tideline.SinkConfig) {
	p.SecretName("sink.passwordSecret", s.PasswordSecret)
	p.SecretName("sink.caSecret", s.CASecret)
	p.SecretName("sink.certificateSecret", s.CertificateSecret)
	if !p.Optional("sink.sasl", s.SASL,
		sink.NewFormat(`plain|scram-sha-256|scram-sha-512|google`, "plain, scram-sha-256, scram-sha-512 or google")) {
		return
	}
	switch {
	case s.SASL == googleSASL:
		p.Required("sink.username", s.Username,
			sink.NewFormat(`\S+`, "the e-mail address of the worker's service account"))
		if s.PasswordSecret != "" || s.CASecret != "" || s.CertificateSecret != "" {
			p.Fail("sink.sasl", "google uses the worker's credentials and the system's certificates; "+
				"remove passwordSecret, caSecret and certificateSecret")
		}
	case s.SASL == "" && (s.Username != "" || s.PasswordSecret != ""):
		p.Fail("sink.sasl", "missing; say how to sign in: plain, scram-sha-256 or scram-sha-512")
	case s.SASL != "" && (s.Username == "" || s.PasswordSecret == ""):
		p.Fail("sink.sasl", "%s needs username and passwordSecret", s.SASL)
	case !s.TLS && s.SASL == "plain":
		p.Fail("sink.tls", "plain sends the password itself; set `tls: true`, or use SCRAM")
	case !s.TLS && (s.CASecret != "" || s.CertificateSecret != ""):
		p.Fail("sink.tls", "certificates need `tls: true`")
	}
}

func hostOf(address string) string {
	host, _, _ := net.SplitHostPort(address) // one that does not split fails to dial
	return host
}

func checkAvro(p sink.Problems, s tideline.SinkConfig) {
	avro := s.Avro
	if avro == (tideline.Avro{}) {
		return
	}
	p.SecretName("sink.avro.passwordSecret", avro.PasswordSecret)
	switch address, err := url.Parse(avro.Registry); {
	case err == nil && address.User != nil:
		p.Fail("sink.avro.registry", "a password here would be stored in Temporal; use username and passwordSecret")
	case err != nil, address.Scheme != "http" && address.Scheme != "https",
		address.Hostname() == "", address.RawQuery != "":
		p.Fail("sink.avro.registry", "want a URL such as https://registry.example.com")
	case avro.Google && (!isGooglesRegistry(address) || avro.Username != ""):
		p.Fail("sink.avro.google", "this sends the worker's access token, "+
			"so it takes no username, and a registry at https://%s", googleRegistry)
	case (avro.Username == "") != (avro.PasswordSecret == ""):
		p.Fail("sink.avro", "want both username and passwordSecret, or neither")
	}
	if slices.Contains(s.Omit, omitKeySchema) || slices.Contains(s.Omit, omitValueSchema) {
		p.Fail("sink.omit", "Avro's records carry no schema; only tombstones can be omitted")
	}
}
