package pipelinefile

import (
	"cmp"
	"maps"
	"path"
	"regexp"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
)

const (
	// Each shard costs Temporal a workflow and its heartbeats.
	maxShards = 64

	defaultMetadataID   = "tideline"
	defaultMaskSecret   = "mask-key"
	defaultKeysInFlight = 20
	defaultHeldKeys     = 200
	defaultQueuedBytes  = 1 << 30
	// A page of an audit is one read, which this keeps under a minute.
	leastAuditRate = 100
)

// A span is a duration's default and bounds.
type span struct{ standard, least, most time.Duration }

var (
	// Temporal backs off a workflow that continues as new within a second.
	resumeSpan   = span{5 * time.Second, time.Second, time.Hour}
	failoverSpan = span{20 * time.Second, 2 * time.Second, 10 * time.Minute}
	// A shard sends one heartbeat for all of its partitions, so it can afford more.
	shardFailoverSpan = span{6 * time.Second, failoverSpan.least, failoverSpan.most}
	// Spanner's documented bounds.
	heartbeatSpan = span{5 * time.Second, time.Second, 5 * time.Minute}
	auditSpan     = span{least: 10 * time.Second, most: 365 * day}
	watermarkSpan = span{least: time.Second, most: day}
	flushSpan     = span{time.Minute, time.Second, time.Hour}
	stalenessSpan = span{least: time.Second, most: day}
	timeoutSpan   = span{30 * time.Second, time.Millisecond, time.Hour}
)

// A format is the shape of a text field, and how to describe it.
type format struct {
	pattern *regexp.Regexp
	want    string
}

func newFormat(pattern, want string) format {
	return format{regexp.MustCompile("^(?:" + pattern + ")$"), want}
}

// Old projects have a domain in front: example.com:name.
const (
	projectPattern  = `projects/[a-z0-9][a-z0-9.:-]{0,99}`
	instancePattern = projectPattern + `/instances/[a-z][a-z0-9-]{0,63}`
)

var (
	spannerDatabase = newFormat(instancePattern+`/databases/[a-z][a-z0-9_-]{0,29}`,
		"projects/PROJECT/instances/INSTANCE/databases/DATABASE, in lower case")
	// The stream's name becomes part of a function's name in SQL.
	identifier = newFormat(`[A-Za-z][A-Za-z0-9_]{0,127}`,
		"a name of up to 128 letters, digits and underscores that starts with a letter")
	objectName = newFormat(`[\pL\pN_-]+(\.[\pL\pN_-]+)?`,
		"one name as it is in Spanner, without quotes or wildcards; write a list as [A, B]")
	maskedName = newFormat(`[\pL\pN_-]+(\.[^.*\[\]"'$]+)*`, "a column as it is in Spanner, or a path into a JSON "+
		"column such as Details.card.number, which goes through arrays by itself; no quotes, brackets or wildcards")
)

// complete validates p, and fills in its defaults.
func (r *reader) complete(p *tideline.Pipeline) {
	if err := ValidateName(p.Name); p.Name != "" && err != nil {
		r.fail("name", "%v", err)
	}
	r.completeSource(&p.Source)
	r.optional("metadata.database", p.Metadata.Database, spannerDatabase)
	p.Metadata.Database = cmp.Or(p.Metadata.Database, path.Join(path.Dir(p.Source.Database), defaultMetadataID))

	r.completeSink(&p.Sink, p.Source)
	r.completeEvents(p)
	if p.Sink.Type == "spanner" && p.Sink.Database != "" && p.Sink.Database == p.Source.Database {
		r.fail("sink.database", "this is the source database, so each write would come back as a change; name another")
	}

	p.Sequencing = cmp.Or(p.Sequencing, tideline.SequencingAuto)
	r.completeBuffering(p)
	p.OnBadChange = cmp.Or(p.OnBadChange, tideline.Hold)
	if p.Sequencing == tideline.SequencingTransaction && p.OnBadChange == tideline.DeadLetter {
		r.fail("onBadChange", "deadLetter would take one change out of its transaction, "+
			"which `sequencing: transaction` promises never to do; "+
			"use hold, or another sequencing")
	}
	r.completeDuration("resumeDuration", &p.ResumeDuration, resumeSpan)
	failover := shardFailoverSpan
	if p.Sequencing == tideline.SequencingWorkflow {
		failover = failoverSpan
	}
	r.completeDuration("failoverTimeout", &p.FailoverTimeout, failover)
	completeLimit(r, "shards", &p.Shards, protocol.DefaultShards)
	if p.Shards > maxShards {
		r.fail("shards", "%d is out of range; want 1 to %d", p.Shards, maxShards)
	}
	completeLimit(r, "limits.keysInFlight", &p.Limits.KeysInFlight, defaultKeysInFlight)
	completeLimit(r, "limits.heldKeys", &p.Limits.HeldKeys, defaultHeldKeys)
	completeLimit(r, "limits.queuedBytes", &p.Limits.QueuedBytes, defaultQueuedBytes)
	r.checkUpkeep(p)
}

// checkUpkeep leaves the defaults to the keeper, which also serves pipelines that were stored without them.
func (r *reader) checkUpkeep(p *tideline.Pipeline) {
	for _, field := range []string{"backfills", "audit"} {
		if r.given(field) && p.Sink.Type != "" && !builtin.IsTable(p.Sink.Type) {
			r.fail(field, "this is for a replica, and a %s sink keeps none", p.Sink.Type)
		}
	}
	if r.given("audit.every") {
		r.completeDuration("audit.every", &p.Audit.Every, auditSpan)
	}
	if r.given("audit.rate") && p.Audit.Rate < leastAuditRate {
		r.fail("audit.rate", "%d is too few; want at least %d rows a second", p.Audit.Rate, leastAuditRate)
	}
}

func (r *reader) completeSource(s *tideline.Source) {
	r.required("source.database", s.Database, spannerDatabase)
	r.required("source.stream", s.Stream, identifier)
	r.optional("source.role", s.Role, identifier)
	r.completeDuration("source.heartbeatInterval", &s.HeartbeatInterval, heartbeatSpan)

	// A fixed time and a span can be compared only on Spanner's clock.
	var anyNow time.Time
	sameKind := !s.Start.IsZero() && !s.End.IsZero() && s.Start.Relative == s.End.Relative
	if sameKind && s.End.Resolve(anyNow).Before(s.Start.Resolve(anyNow)) {
		r.fail("source.end", "the end is before source.start, on line %d", r.lines["source.start"])
	}

	if s.AcceptRenamesUntil.Relative {
		r.fail("source.acceptRenamesUntil", "want a fixed time, such as the one that `tideline status` gives; "+
			"a span would accept further renames at each start")
	}

	r.checkFilter("source.tables", s.Tables)
	for _, table := range slices.Sorted(maps.Keys(s.Columns)) {
		field := entryField("source.columns", table)
		r.required(field, table, objectName)
		r.checkFilter(field, s.Columns[table])
	}
	r.checkConditions("source.where", s.Where)
	r.checkConditions("source.when", s.When)
	r.completeMasks(s)
}

func (r *reader) checkConditions(section string, byTable map[string]string) {
	for _, table := range slices.Sorted(maps.Keys(byTable)) {
		field := entryField(section, table)
		r.required(field, table, objectName)
		if byTable[table] == "" {
			r.fail(field, `missing; want a condition such as "row.State == 'PAID'"`)
		}
	}
}

// completeEvents is for the settings of the source that depend on the sink.
func (r *reader) completeEvents(p *tideline.Pipeline) {
	driver, _ := builtin.ByType(p.Sink.Type)
	if p.Source.WholeRows == nil && driver.NeedsWholeRows != nil && driver.NeedsWholeRows(p.Sink) {
		p.Source.WholeRows = new(true)
	}
	if len(p.Source.When) > 0 && driver.KeepsRows(p.Sink) {
		r.fail("source.when", "a replica needs every event of its rows; choose rows with source.where")
	}
}

func (r *reader) completeMasks(s *tideline.Source) {
	sink.Problems{Fail: r.fail}.SecretName("source.maskSecret", s.MaskSecret)
	for _, table := range slices.Sorted(maps.Keys(s.Mask)) {
		section := entryField("source.mask", table)
		r.required(section, table, objectName)
		if len(s.Mask[table]) == 0 {
			r.fail(section, "names no column; want such as {Email: redact, Phone: hash}")
		}
		for _, column := range slices.Sorted(maps.Keys(s.Mask[table])) {
			field := entryField(section, column)
			r.required(field, column, maskedName)
			switch s.Mask[table][column] {
			case "":
				r.fail(field, "missing; want redact, hash or pass")
			case tideline.MaskHash:
				s.MaskSecret = cmp.Or(s.MaskSecret, defaultMaskSecret)
			}
		}
	}
}

func (r *reader) checkFilter(field string, filter tideline.Filter) {
	for i, name := range filter.Include {
		r.required(itemField(field+".include", i), name, objectName)
	}
	for i, name := range filter.Exclude {
		r.required(itemField(field+".exclude", i), name, objectName)
	}
}

func (r *reader) required(field, value string, f format) {
	if value == "" {
		r.fail(field, "missing; want %s", f.want)
	}
	r.optional(field, value, f)
}

func (r *reader) optional(field, value string, f format) {
	if value != "" && !f.pattern.MatchString(value) {
		r.fail(field, "want %s", f.want)
	}
}

func (r *reader) completeDuration(field string, d *tideline.Duration, s span) {
	if !r.given(field) {
		*d = tideline.Duration(s.standard)
	} else if value := time.Duration(*d); value < s.least || value > s.most {
		r.fail(field, "%v is out of range; want %v to %v", value, s.least, s.most)
	}
}

// completeLimit refuses 0, which could be meant as "none" or as "no limit".
func completeLimit[N int | int64](r *reader, field string, limit *N, standard N) {
	if !r.given(field) {
		*limit = standard
	} else if *limit == 0 {
		r.fail(field, "want at least 1; leave the field out for the default, %d", standard)
	}
}
