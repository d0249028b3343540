package tideline

import (
	"fmt"
	"strings"
	"time"
)

// A Pipeline is the content of a pipeline file, and the input of the
// DetectPartitions workflow. Zero fields take their documented defaults.
type Pipeline struct {
	// Name is the workflow ID that `tideline start` uses.
	Name     string     `json:"name,omitempty"`
	Source   Source     `json:"source"`
	Metadata Metadata   `json:"metadata,omitzero"`
	Sink     SinkConfig `json:"sink"`

	Sequencing  Sequencing      `json:"sequencing,omitempty"`
	OnBadChange BadChangePolicy `json:"onBadChange,omitempty"`
	// Shards is how many workflows share the partitions, and the chunks of a snapshot.
	Shards int `json:"shards,omitempty"`
	// ResumeDuration is the detector's pause between passes.
	ResumeDuration Duration `json:"resumeDuration,omitempty"`
	// FailoverTimeout is how long a worker may be silent before its work
	// goes to another.
	FailoverTimeout Duration `json:"failoverTimeout,omitempty"`
	Limits          Limits   `json:"limits,omitzero"`

	// Backfills and Audit are for a sink that keeps a replica.
	Backfills BackfillPolicy `json:"backfills,omitempty"`
	Audit     Audit          `json:"audit,omitzero"`
}

// BackfillPolicy says who begins a backfill that a replica needs. The default is [BackfillsAuto].
type BackfillPolicy string

const (
	// BackfillsAuto has the pipeline begin it.
	BackfillsAuto BackfillPolicy = "auto"
	// BackfillsManual has it wait for `tideline backfill`.
	BackfillsManual BackfillPolicy = "manual"
)

// An Audit compares every row of a replica with its source, again and again.
type Audit struct {
	// Every is the time from one audit of a table to the next.
	Every Duration `json:"every,omitempty"`
	// Rate is the most rows that it reads in a second.
	Rate int `json:"rate,omitempty"`
	// Repair, if false, has it only report what it finds.
	Repair   *bool `json:"repair,omitempty"`
	Disabled bool  `json:"disabled,omitempty"`
}

// Source names a change stream and the part of it to deliver.
type Source struct {
	// Database is projects/P/instances/I/databases/D.
	Database string `json:"database"`
	Stream   string `json:"stream"`
	// Start defaults to now, and is ignored once a position is stored.
	Start Moment `json:"start,omitzero"`
	// End is inclusive. Without one the pipeline never completes.
	End Moment `json:"end,omitzero"`
	// Snapshot copies the existing rows before the first change.
	Snapshot bool `json:"snapshot,omitempty"`

	Tables Filter `json:"tables,omitzero"`
	// Columns filters columns by table name. Key columns always pass.
	Columns map[string]Filter `json:"columns,omitempty"`
	// Where has, by table name, a CEL expression that a row must match.
	Where map[string]string `json:"where,omitempty"`
	// When has, by table name, a CEL expression that an event must match.
	When map[string]string `json:"when,omitempty"`
	// WholeRows fills each partial update with the rest of its row, as of its commit.
	// If it is nil, that is done where a partial row would give a wrong result.
	WholeRows *bool `json:"wholeRows,omitempty"`
	// Mask hides values, by table name and then column name. A path such as
	// Details.card.number leads into a JSON column.
	Mask map[string]map[string]Mask `json:"mask,omitempty"`
	// MaskSecret names the secret that is the key of [MaskHash].
	MaskSecret string `json:"maskSecret,omitempty"`
	// NewColumns says what happens to a column that is added to a table with a
	// mask. The default is [NewColumnsWithhold].
	NewColumns NewColumnPolicy `json:"newColumns,omitempty"`
	// AcceptRenamesUntil says that the settings are right for the names which
	// tables have taken up to this time. It is a fixed time.
	AcceptRenamesUntil Moment `json:"acceptRenamesUntil,omitzero"`

	// Role is a database role for fine-grained access control.
	Role              string   `json:"role,omitempty"`
	Priority          Priority `json:"priority,omitempty"`
	HeartbeatInterval Duration `json:"heartbeatInterval,omitempty"`
}

// A Filter passes the names in Include (all, if it is empty) that are not in
// Exclude. Letter case does not matter, as in Spanner.
type Filter struct {
	Include []string `json:"include,omitempty"`
	Exclude []string `json:"exclude,omitempty"`
}

// A Mask is what takes the place of a column's values.
type Mask string

const (
	// MaskRedact gives NULL.
	MaskRedact Mask = "redact"
	// MaskHash gives a keyed hash, which is the same in every table.
	MaskHash Mask = "hash"
	// MaskPass leaves the values as they are. It lets through a column that was
	// withheld for being new.
	MaskPass Mask = "pass"
)

// NewColumnPolicy says what happens to a column that is added to a table with a mask.
type NewColumnPolicy string

const (
	// NewColumnsWithhold leaves it out until the settings name it.
	NewColumnsWithhold NewColumnPolicy = "withhold"
	// NewColumnsPass delivers it as it is.
	NewColumnsPass NewColumnPolicy = "pass"
)

// Metadata says where Tideline keeps positions, queues and dead letters.
type Metadata struct {
	// Database defaults to "tideline" in the source's instance.
	Database string `json:"database,omitempty"`
}

// SinkConfig selects a sink. Each field applies to the types named beside it.
// A secret is given by name, and read from TIDELINE_SECRET_<NAME> on the worker.
type SinkConfig struct {
	Type string `json:"type"`
	// Timeout bounds one write, for every type.
	Timeout Duration `json:"timeout,omitempty"`
	// Watermarks is how often a [WatermarkSink] is told how far all has been sent. Zero is never.
	Watermarks Duration `json:"watermarks,omitempty"`
	// FlushInterval is how long a [BufferedSink] may keep a change before it is told to store it.
	FlushInterval Duration `json:"flushInterval,omitempty"`

	Path string `json:"path,omitempty"` // jsonl, parquet

	URL            string            `json:"url,omitempty"`            // webhook, postgres, parquet
	SigningSecret  string            `json:"signingSecret,omitempty"`  // webhook
	Headers        map[string]string `json:"headers,omitempty"`        // webhook
	SecretHeaders  map[string]string `json:"secretHeaders,omitempty"`  // webhook: header to secret name
	PasswordSecret string            `json:"passwordSecret,omitempty"` // postgres, kafka

	Database   string `json:"database,omitempty"`   // spanner, firestore: projects/…/databases/D
	Table      string `json:"table,omitempty"`      // bigtable: projects/P/instances/I/tables/T
	AppProfile string `json:"appProfile,omitempty"` // bigtable

	Topic        string `json:"topic,omitempty"`        // pubsub: projects/P/topics/T; kafka: a pattern
	Endpoint     string `json:"endpoint,omitempty"`     // pubsub: a regional endpoint
	OrderingKeys int    `json:"orderingKeys,omitempty"` // pubsub: how many keys rows are hashed into

	Workflow  string `json:"workflow,omitempty"`  // temporal: the workflow type
	TaskQueue string `json:"taskQueue,omitempty"` // temporal
	Namespace string `json:"namespace,omitempty"` // temporal
	Signal    string `json:"signal,omitempty"`    // temporal: signal one workflow for each key
	Payload   string `json:"payload,omitempty"`   // temporal: key or change
	Rate      int    `json:"rate,omitempty"`      // temporal: the most calls a second from one worker

	Brokers []string `json:"brokers,omitempty"` // kafka: host:port
	Key     string   `json:"key,omitempty"`     // kafka: a pattern for the record's key
	Format  string   `json:"format,omitempty"`  // kafka: tideline or debezium
	// kafka: the name of the Debezium connector
	Connector string `json:"connector,omitempty"`
	// kafka: keySchema, valueSchema, tombstones
	Omit []string `json:"omit,omitempty"`
	// kafka: table to the fields of its Debezium key
	KeyOrder          map[string][]string `json:"keyOrder,omitempty"`
	TLS               bool                `json:"tls,omitempty"`               // kafka
	CASecret          string              `json:"caSecret,omitempty"`          // kafka
	CertificateSecret string              `json:"certificateSecret,omitempty"` // kafka
	SASL              string              `json:"sasl,omitempty"`              // kafka
	Username          string              `json:"username,omitempty"`          // kafka

	Avro Avro `json:"avro,omitzero"` // kafka

	Dataset   string `json:"dataset,omitempty"`   // bigquery: projects/P/datasets/D
	Changelog string `json:"changelog,omitempty"` // bigquery: a pattern for the names of changelog tables
	Mode      string `json:"mode,omitempty"`      // bigquery: changelog or replica
	// bigquery: how far a replica's queries may lag, so that they need not merge
	MaxStaleness Duration `json:"maxStaleness,omitempty"`

	// Rename maps source tables to target names, for the replicas and bigquery.
	Rename map[string]string `json:"rename,omitempty"`
	// Naming respells the tables that Rename does not name, and all columns.
	Naming Naming `json:"naming,omitempty"`
	// SoftDelete keeps a deleted row in a replica, with _deleted_at set.
	SoftDelete bool `json:"softDelete,omitempty"`
	// FixedSchema stops spanner, postgres, bigtable and bigquery from creating
	// tables and columns.
	FixedSchema bool `json:"fixedSchema,omitempty"`
	// AllowConstraints lets spanner and postgres write to tables whose
	// foreign keys, cascades or unique indexes couple one key to another.
	AllowConstraints bool `json:"allowConstraints,omitempty"`
	// AllowTriggers names the triggers that may fire when postgres writes. A table
	// with any other is refused, since a trigger can change or remove what is written.
	AllowTriggers []string `json:"allowTriggers,omitempty"`

	// Options are the settings of a sink of your own.
	Options map[string]string `json:"options,omitempty"`
}

// Avro has Kafka's records written in Avro, with their schemas in a registry.
type Avro struct {
	// Registry is the URL of one with Confluent's API.
	Registry string `json:"registry,omitempty"`
	// Username and PasswordSecret are for basic authentication.
	Username       string `json:"username,omitempty"`
	PasswordSecret string `json:"passwordSecret,omitempty"`
	// Google signs in with the worker's credentials, to Google's managed registry.
	Google bool `json:"google,omitempty"`
}

// Naming is how a target spells the source's names. The zero Naming keeps them.
type Naming string

const (
	// NamingSnakeCase turns OrderID into order_id.
	NamingSnakeCase Naming = "snake_case"
	// NamingLower turns OrderID into orderid.
	NamingLower Naming = "lower"
)

// Limits bound the work that a pipeline keeps outside its sink.
type Limits struct {
	// KeysInFlight caps the healthy key workflows that one worker's readers
	// have open.
	KeysInFlight int `json:"keysInFlight,omitempty"`
	// HeldKeys and QueuedBytes pause reading when reached.
	HeldKeys    int   `json:"heldKeys,omitempty"`
	QueuedBytes int64 `json:"queuedBytes,omitempty"`
}

// Sequencing chooses how a key's changes are kept in order.
type Sequencing string

const (
	// SequencingAuto is SequencingWorkflow while the stream is calm, and otherwise SequencingExpress.
	SequencingAuto Sequencing = "auto"
	// SequencingWorkflow sends every change through its key's child workflow.
	SequencingWorkflow Sequencing = "workflow"
	// SequencingExpress gives a workflow only to keys that fail or stall.
	SequencingExpress Sequencing = "express"
	// SequencingTransaction delivers whole transactions in commit order, one
	// write at a time.
	SequencingTransaction Sequencing = "transaction"
)

// BadChangePolicy says what happens to a change that the sink refuses.
type BadChangePolicy string

const (
	// Hold keeps the change, and its key's later ones, until it is accepted.
	Hold BadChangePolicy = "hold"
	// DeadLetter moves the change to the dead-letter table and goes on.
	DeadLetter BadChangePolicy = "deadLetter"
)

// Priority is the Spanner request priority of reads from the source.
type Priority string

// The priorities that Spanner knows.
const (
	PriorityLow    Priority = "low"
	PriorityMedium Priority = "medium"
	PriorityHigh   Priority = "high"
)

// A Duration is a [time.Duration] that is written as text, such as "5s".
type Duration time.Duration

// MarshalText implements [encoding.TextMarshaler].
func (d Duration) MarshalText() ([]byte, error) {
	return []byte(time.Duration(d).String()), nil
}

// UnmarshalText implements [encoding.TextUnmarshaler].
func (d *Duration) UnmarshalText(text []byte) error {
	parsed, err := time.ParseDuration(string(text))
	*d = Duration(parsed)
	return err
}

// A Moment is a fixed time, or a span before the pipeline starts, which is
// measured on Spanner's clock. The zero Moment is unset.
type Moment struct {
	Time time.Time
	// Relative selects Ago instead of Time. "now" is Relative with no Ago.
	Relative bool
	Ago      time.Duration
}

// IsZero reports whether m is unset.
func (m Moment) IsZero() bool { return !m.Relative && m.Time.IsZero() }

// Resolve returns the time that m means at now, or the zero time if m is unset.
func (m Moment) Resolve(now time.Time) time.Time {
	if m.Relative {
		return now.Add(-m.Ago)
	}
	return m.Time
}

// MarshalText writes an RFC 3339 time, "now", or a span such as "1h0m0s ago".
func (m Moment) MarshalText() ([]byte, error) {
	switch {
	case !m.Relative:
		return m.Time.UTC().MarshalText()
	case m.Ago == 0:
		return []byte("now"), nil
	default:
		return []byte(m.Ago.String() + " ago"), nil
	}
}

// UnmarshalText reads what [Moment.MarshalText] writes.
func (m *Moment) UnmarshalText(text []byte) error {
	*m = Moment{}
	var err error
	if span, ok := strings.CutSuffix(string(text), " ago"); ok {
		m.Relative = true
		m.Ago, err = time.ParseDuration(span)
	} else if string(text) == "now" {
		m.Relative = true
	} else {
		err = m.Time.UnmarshalText(text)
	}
	if err != nil {
		return fmt.Errorf("want an RFC 3339 time, \"now\" or a span such as \"1h ago\": %w", err)
	}
	return nil
}
