package kafka

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

func isAny(err error, kinds ...error) bool {
	return slices.ContainsFunc(kinds, func(kind error) bool { return errors.Is(err, kind) })
}

func isA[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}

// classify gives an error that is not about one topic a class and a hint.
func classify(err error) error {
	operation, _ := errors.AsType[*net.OpError](err)
	switch {
	case err == nil || isA[*tideline.SinkError](err):
		return err
	case isAny(err, kerr.SaslAuthenticationFailed, kerr.UnsupportedSaslMechanism, kerr.IllegalSaslState):
		return sink.NeedsOperator(err, "Kafka refuses the sign-in; check sink.sasl, sink.username and the password")
	case isAny(err, kerr.ClusterAuthorizationFailed):
		return sink.NeedsOperator(err,
			"Kafka does not let this user produce idempotently; grant it IdempotentWrite on the cluster")
	case isA[*tls.CertificateVerificationError](err):
		return sink.NeedsOperator(err,
			"a Kafka broker's certificate is not trusted, or is for another host; check sink.brokers and sink.caSecret")
	case isA[tls.RecordHeaderError](err), operation != nil && operation.Op == "remote error":
		return sink.NeedsOperator(err,
			"a Kafka broker refuses the TLS handshake; check sink.tls and sink.certificateSecret")
	case isA[*kgo.ErrFirstReadEOF](err):
		// A broker that is restarting does the same.
		return sink.Transient(err,
			"a Kafka broker closes new connections; if that lasts, check sink.tls, sink.sasl and the password")
	case isAny(err, kerr.MessageTooLarge, kerr.RecordListTooLarge):
		return sink.BadChange(err, "Kafka refuses a record as over the topic's %s; "+
			"raise that, and let this user describe the topic's settings", limitSetting)
	case isAny(err, kerr.InvalidRecord):
		return sink.BadChange(err, "Kafka refuses a record as invalid, as a compacted topic does one without a key")
	case isAny(err, kerr.ThrottlingQuotaExceeded):
		return &tideline.SinkError{
			Class:    tideline.Transient,
			SlowDown: true,
			Err:      err,
			Hint:     "Kafka is limiting this user's rate; delivery goes on at its pace",
		}
	default:
		return sink.Transient(err, "Kafka is unreachable, busy or short of replicas; delivery resumes by itself")
	}
}

// classifyTopic blames the smallest thing that leads to a refused topic: the
// row, its table, or else the whole sink.
func (s *Sink) classifyTopic(err error, topic string, change *tideline.Change) error {
	var advice string
	switch {
	case isAny(err, kerr.UnknownTopicOrPartition, kerr.UnknownTopicID, kerr.InvalidTopicException):
		advice = "does not exist; create it"
	case isAny(err, kerr.TopicAuthorizationFailed):
		advice = "is closed to this user, or does not exist; grant Write on it"
	default:
		return classify(err)
	}
	if len(s.topic.columns) > 0 { // so the name is row data
		return sink.InChange(change.ID, sink.BadChange(fmt.Errorf("topic %q: %w", topic, err),
			"the Kafka topic for this row of table %q %s", change.Table, advice))
	}
	err = sink.NeedsOperator(err, "Kafka topic %q %s", topic, advice)
	if len(s.topic.parts) > 1 {
		return sink.InTable(change.Table, err)
	}
	return err
}
