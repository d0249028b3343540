package sink

import (
	"context"
	"regexp"
	"strings"

	"github.com/tideline-cdc/tideline"
)

// A Driver is all that Tideline knows of one type of sink. Each sink's package
// declares one, and package builtin lists them.
type Driver struct {
	// Type is the value of sink.type.
	Type string
	// Fields are the settings that it takes, besides type and timeout.
	Fields []string
	// Validate reports what is wrong with the settings. It does no I/O.
	Validate func(Problems, tideline.SinkConfig)
	// Destination says where the sink writes, and holds no secret. It is stored
	// as part of a pipeline's identity, so it never changes for given settings,
	// and leaves out those that do not move the data, such as credentials.
	Destination func(tideline.SinkConfig) string
	// Open returns a sink that is also an [io.Closer] and a [Checker].
	Open OpenFunc

	// Replica is true if its sinks are a [Replica].
	Replica bool
	// Sorts is true of a sink that is no replica, if its readers still get each
	// row's latest change whatever the order of writing.
	Sorts bool
	// Upserts, if not nil, reports whether a sink that is no [Replica] keeps only the
	// present state of each row, under a version that stops it from going back.
	Upserts func(tideline.SinkConfig) bool
	// Buffers is true if its sinks are a [tideline.BufferedSink] and a [tideline.WatermarkSink].
	Buffers bool
	// NeedsWholeRows, if not nil, reports whether a partial update would give a wrong result.
	NeedsWholeRows func(tideline.SinkConfig) bool
	// NoTransactions says why it cannot keep the promise of `sequencing:
	// transaction`. It is empty if it can.
	NoTransactions string
	// WorkerOnly, if not nil, says why only a worker can test the sink.
	WorkerOnly func(tideline.SinkConfig) string
	// Secrets, if not nil, names the secrets that Open needs. Empty names are ignored.
	Secrets func(tideline.SinkConfig) []string
}

// KeepsRows reports whether the sink has only the present state of each row.
func (d Driver) KeepsRows(config tideline.SinkConfig) bool {
	return d.Replica || d.Upserts != nil && d.Upserts(config)
}

// Keeps says why the sink cannot keep the promise of a sequencing, if it cannot.
func (d Driver) Keeps(sequencing tideline.Sequencing) error {
	if sequencing != tideline.SequencingTransaction || d.NoTransactions == "" {
		return nil
	}
	return NeedsOperator(nil, "a %s sink cannot keep `sequencing: transaction`: %s; use express or workflow",
		d.Type, d.NoTransactions)
}

// An OpenFunc opens a built-in sink.
type OpenFunc func(context.Context, Env, tideline.SinkConfig) (tideline.Sink, error)

// Opener adapts a package's Open, and keeps its nil pointer from becoming an
// interface that is not nil.
func Opener[S tideline.Sink](open func(context.Context, Env, tideline.SinkConfig) (S, error)) OpenFunc {
	return func(ctx context.Context, env Env, config tideline.SinkConfig) (tideline.Sink, error) {
		opened, err := open(ctx, env, config)
		if err != nil {
			return nil, err
		}
		return opened, nil
	}
}

// Problems gathers what is wrong with a pipeline file. A field is a path such
// as "sink.url". No cause may quote a URL or a header's value.
type Problems struct {
	Fail func(field, cause string, args ...any)
	// Entry returns the path of an entry in a map.
	Entry func(field, name string) string
}

// A Format is the shape of a text field, and how to describe it.
type Format struct {
	pattern *regexp.Regexp
	want    string
}

// NewFormat returns the format of the texts that pattern matches whole.
func NewFormat(pattern, want string) Format {
	return Format{regexp.MustCompile("^(?:" + pattern + ")$"), want}
}

// Required reports a value that is empty or not in the format.
func (p Problems) Required(field, value string, f Format) bool {
	if value == "" {
		p.Fail(field, "missing; want %s", f.want)
		return false
	}
	return p.Optional(field, value, f)
}

// Optional reports a value that is given, and not in the format.
func (p Problems) Optional(field, value string, f Format) bool {
	valid := value == "" || f.pattern.MatchString(value)
	if !valid {
		p.Fail(field, "want %s", f.want)
	}
	return valid
}

var secretName = NewFormat(`[A-Za-z0-9][A-Za-z0-9_-]{0,63}`,
	"a secret's name, not its value: the name my-key stands for TIDELINE_SECRET_MY_KEY on the worker")

// SecretName reports a name that is given, and is not that of a secret.
func (p Problems) SecretName(field, name string) {
	if strings.HasPrefix(name, "whsec_") || strings.HasPrefix(strings.ToUpper(name), "TIDELINE_SECRET_") {
		p.Fail(field, "want %s", secretName.want)
		return
	}
	p.Optional(field, name, secretName)
}
