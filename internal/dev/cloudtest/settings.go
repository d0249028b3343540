package main

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/config/pipelinefile"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/bigquery"
	"github.com/tideline-cdc/tideline/internal/sink/kafka"
	"github.com/tideline-cdc/tideline/internal/sink/replica/cloud"
)

// defaultPatience leaves room for Spanner's schema changes, which take minutes.
const defaultPatience = 20 * time.Minute

var instanceFormat = regexp.MustCompile("^" + cloud.InstancePattern + "$")

// settings are what the user has named. They come from the arguments alone, so
// that a shell which is set up for production sends nothing there.
type settings struct {
	instance           string
	address, namespace string
	// bigQuery and kafka have no Type unless they were named.
	bigQuery, kafka tideline.SinkConfig
	// patience bounds each step.
	patience time.Duration
}

// parseSettings reads arguments of the form NAME=VALUE. An empty value names nothing.
func parseSettings(args []string) (settings, error) {
	s := settings{patience: defaultPatience}
	var brokers, useTLS, patience string
	fields := map[string]*string{
		"SPANNER_INSTANCE":         &s.instance,
		"TEMPORAL_ADDRESS":         &s.address,
		"TEMPORAL_NAMESPACE":       &s.namespace,
		"BIGQUERY_DATASET":         &s.bigQuery.Dataset,
		"KAFKA_BROKERS":            &brokers,
		"KAFKA_TLS":                &useTLS,
		"KAFKA_SASL":               &s.kafka.SASL,
		"KAFKA_USERNAME":           &s.kafka.Username,
		"KAFKA_PASSWORD_SECRET":    &s.kafka.PasswordSecret,
		"KAFKA_CA_SECRET":          &s.kafka.CASecret,
		"KAFKA_CERTIFICATE_SECRET": &s.kafka.CertificateSecret,
		"PATIENCE":                 &patience,
	}
	for _, arg := range args {
		name, value, _ := strings.Cut(arg, "=")
		value = strings.TrimSpace(value)
		if fields[name] == nil {
			return s, unknownSetting(name, slices.Sorted(maps.Keys(fields)))
		}
		*fields[name] = value
		if strings.HasPrefix(name, "KAFKA_") && value != "" {
			s.kafka.Type = kafka.Driver.Type
		}
	}
	if s.bigQuery.Dataset != "" {
		s.bigQuery.Type = bigquery.Driver.Type
	}
	s.kafka.Brokers = strings.Fields(strings.ReplaceAll(brokers, ",", " "))
	var err error
	if useTLS != "" {
		s.kafka.TLS, err = strconv.ParseBool(useTLS)
		if err != nil {
			return s, fmt.Errorf("KAFKA_TLS: %q is neither true nor false", useTLS)
		}
	}
	if patience != "" {
		s.patience, err = time.ParseDuration(patience)
		if err != nil || s.patience <= 0 {
			return s, fmt.Errorf("PATIENCE: %q is not a duration such as 30m", patience)
		}
	}
	return s, errors.Join(s.checkSpanner(), s.checkTemporal(),
		checkSink(bigquery.Driver, s.bigQuery), checkSink(kafka.Driver, s.kafka))
}

// unknownSetting does not quote the value, which may be a password.
func unknownSetting(name string, known []string) error {
	if name == "KAFKA_PASSWORD" || strings.HasPrefix(name, "TIDELINE_") || name == "TEMPORAL_API_KEY" {
		return fmt.Errorf("%q is not for the command line; endpoints and credentials come from the environment", name)
	}
	if nearest, found := pipelinefile.Nearest(name, known); found {
		return fmt.Errorf("%q is no setting; did you mean %s?", name, nearest)
	}
	return fmt.Errorf("%q is no setting; they are %s", name, strings.Join(known, ", "))
}

func (s settings) checkSpanner() error {
	const form = "projects/PROJECT/instances/INSTANCE"
	switch {
	case s.instance == "":
		return errors.New("name a Spanner instance: make test-cloud SPANNER_INSTANCE=" + form)
	case !instanceFormat.MatchString(s.instance):
		return fmt.Errorf("SPANNER_INSTANCE: %q is not of the form %s", s.instance, form)
	default:
		return nil
	}
}

func (s settings) checkTemporal() error {
	if s.address == "" && s.namespace == "" {
		return nil
	}
	if s.address == "" || s.namespace == "" {
		return errors.New("name both TEMPORAL_ADDRESS and TEMPORAL_NAMESPACE, or neither for a local server")
	}
	host, port, _ := net.SplitHostPort(s.address) // both are empty if it fails
	if _, err := strconv.ParseUint(port, 10, 16); err != nil || host == "" {
		return fmt.Errorf("TEMPORAL_ADDRESS: %q is not of the form HOST:PORT", s.address)
	}
	return nil
}

var wordStart = regexp.MustCompile(`[A-Z]`)

// checkSink applies the rules of a pipeline file, and calls a field by its
// setting's name: sink.caSecret is KAFKA_CA_SECRET.
func checkSink(driver sink.Driver, config tideline.SinkConfig) error {
	if config.Type == "" {
		return nil
	}
	var problems []error
	driver.Validate(sink.Problems{Fail: func(field, cause string, args ...any) {
		words := wordStart.ReplaceAllString(strings.TrimPrefix(field, "sink."), "_$0")
		problems = append(problems,
			fmt.Errorf("%s: %s", strings.ToUpper(driver.Type+"_"+words), fmt.Sprintf(cause, args...)))
	}}, config)
	return errors.Join(problems...)
}
