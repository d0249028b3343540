// Package kafka produces a record for each change, in Tideline's format or in
// that of Debezium's Spanner connector, as JSON or Avro.
package kafka

import (
	"context"
	"errors"
	"maps"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/puddle/v2"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

const (
	// maxProducers bounds the connections that a worker has to one broker.
	maxProducers = 16
	// metadataPause is how soon a producer looks for a partition's new leader.
	// The client's default is 5 s.
	metadataPause = 250 * time.Millisecond
	// requestRetries is for all but produce requests. With the client's default
	// of 20, a wrong TLS setting would show only as a timeout.
	requestRetries = 2
)

// A Sink writes to the topics of one cluster.
type Sink struct {
	source sink.Source
	topic  pattern
	// key, debezium and avro are nil unless the settings ask for them.
	key      *pattern
	debezium *debezium
	avro     *avro
	limits   limits

	// A write has a producer to itself. A shared one would fail other writes'
	// records along with one that is refused or cancelled, and could send a
	// key's later record after refusing an earlier one.
	producers  *puddle.Pool[*producer]
	unanswered unanswered
}

type producer struct {
	*kgo.Client
	// limits has each topic's limit as the client was first told it, which it keeps.
	limits limits
	closed sync.Once
	// partitions has an *atomic.Int32 for each topic: how many its records were last spread over.
	partitions sync.Map
}

// Open returns a sink that connects when it is first used.
func Open(_ context.Context, env sink.Env, config tideline.SinkConfig) (*Sink, error) {
	options, err := connector{config}.options()
	if err != nil {
		return nil, err
	}
	return open(env, config, options)
}

func open(env sink.Env, config tideline.SinkConfig, options []kgo.Opt) (s *Sink, err error) {
	s = &Sink{
		source: env.Source,
		topic:  parsePattern("sink.topic", topicPattern(env.Pipeline, config)),
		limits: limits{bytes: make(map[string]int32)},
	}
	s.unanswered.topics = make(map[string]*unansweredTopic)
	if config.Key != "" {
		s.key = new(parsePattern("sink.key", config.Key))
	}
	if config.Format == debeziumFormat {
		s.debezium = newDebezium(env, config)
	}
	if config.Avro.Registry != "" {
		s.avro, err = newAvro(env, config, s)
		if err != nil {
			return nil, err
		}
	}
	s.producers, err = puddle.NewPool(&puddle.Config[*producer]{
		MaxSize:     maxProducers,
		Constructor: func(context.Context) (*producer, error) { return newProducer(options) },
		Destructor:  func(p *producer) { p.Close() },
	})
	return s, err
}

// newProducer keeps the client's defaults of idempotence and acknowledgement by all replicas.
func newProducer(options []kgo.Opt) (p *producer, err error) {
	p = &producer{limits: limits{bytes: make(map[string]int32)}}
	p.Client, err = kgo.NewClient(slices.Concat(options, []kgo.Opt{
		kgo.ClientID("tideline"), kgo.DisableClientMetrics(),
		kgo.MetadataMinAge(metadataPause), kgo.RequestRetries(requestRetries),
		kgo.ManualFlushing(), kgo.MaxBufferedRecords(math.MaxInt32), kgo.StopProducerOnDataLossDetected(),
		kgo.RecordPartitioner(kgo.BasicConsistentPartitioner(p.partitioner)),
		kgo.ProducerBatchMaxBytesFn(func(topic string) int32 {
			if limit, known := p.limits.get(topic); known {
				return limit
			}
			return defaultLimit
		}),
	})...)
	if err != nil {
		return nil, sink.NeedsOperator(err, "cannot make a Kafka client; check sink.brokers")
	}
	return p, nil
}

// Close may be called more than once.
func (p *producer) Close() { p.closed.Do(p.Client.Close) }

func (p *producer) partitioner(topic string) func(*kgo.Record, int) int {
	count := new(atomic.Int32)
	p.partitions.Store(topic, count)
	return func(record *kgo.Record, partitions int) int {
		count.Store(int32(partitions))
		return int(partitionOf(record, partitions))
	}
}

// partitionsOf returns zero if no record of the topic has got as far as a partition.
func (p *producer) partitionsOf(topic string) int {
	if count, ok := p.partitions.Load(topic); ok {
		return int(count.(*atomic.Int32).Load())
	}
	return 0
}

// byKey keeps no state for records that have a key, so all topics can share it.
var byKey = kgo.StickyKeyPartitioner(nil).ForTopic("")

// partitionOf is Kafka's own choice for records with a key. Those without are
// the changes of a table's only row, so they must not be spread.
func partitionOf(record *kgo.Record, partitions int) int32 {
	if isWatermark(record) {
		return record.Partition
	}
	if record.Key == nil {
		return 0
	}
	return int32(byKey.Partition(record, partitions))
}

// Close implements [io.Closer].
func (s *Sink) Close() error {
	s.producers.Close()
	if s.avro != nil {
		s.avro.registry.close()
	}
	return nil
}

// Write implements [tideline.Sink]. It produces nothing if a change is too
// large or has no topic.
func (s *Sink) Write(ctx context.Context, changes []tideline.Change) error {
	b, err := s.encode(ctx, changes)
	if err != nil || len(b.records) == 0 {
		return err
	}
	limits, err := s.checkLimits(ctx, b)
	if err != nil {
		return err
	}
	return s.withProducer(ctx, limits, func(p *producer) error { return s.produce(ctx, p, b) })
}

// checkLimits returns the limits of a batch's topics, if they all exist and every
// record fits. It asks the cluster again before it refuses one.
func (s *Sink) checkLimits(ctx context.Context, b *batch) (map[string]int32, error) {
	limits, doubtful := make(map[string]int32), make(map[string]bool)
	for i := range b.records {
		topic := b.records[i].Topic
		if _, seen := limits[topic]; !seen {
			limits[topic], _ = s.limits.get(topic)
		}
		if sizeOf(&b.records[i]) > int(limits[topic]) {
			doubtful[topic] = true
		}
	}
	if len(doubtful) == 0 {
		return limits, nil
	}
	states, err := s.describe(ctx, slices.Collect(maps.Keys(doubtful)))
	if err != nil {
		return nil, err
	}
	var refusals []error
	for i, change := range b.changes {
		topic := b.records[i].Topic
		switch state := states[topic]; {
		case !doubtful[topic]:
		case state.refusal != nil:
			err := s.classifyTopic(state.refusal, topic, change)
			if !sink.IsBadChange(err) {
				return nil, err
			}
			refusals = append(refusals, err)
		case sizeOf(&b.records[i]) > int(state.limit):
			refusals = append(refusals, sink.InChange(change.ID, sink.BadChange(nil,
				"a record of table %q is over its topic's %s of %d; raise that, or exclude the table's large columns",
				change.Table, limitSetting, state.limit)))
		default:
			limits[topic] = state.limit
		}
	}
	return limits, errors.Join(refusals...)
}

func (s *Sink) describe(ctx context.Context, topics []string) (states map[string]topicState, err error) {
	err = s.withProducer(ctx, nil, func(p *producer) (err error) {
		states, err = describe(ctx, p.Client, topics)
		return err
	})
	for topic, state := range states {
		if state.refusal == nil {
			s.limits.set(topic, state.limit)
		}
	}
	return states, err
}

// withProducer lends a producer that keeps to the limits. After a failure it
// closes that one, so that none of its records is sent behind their retry.
func (s *Sink) withProducer(ctx context.Context, limits map[string]int32, use func(*producer) error) error {
	lent, err := s.producers.Acquire(ctx)
	for err == nil && !lent.Value().adoptLimits(limits) {
		lent.Destroy()
		lent, err = s.producers.Acquire(ctx)
	}
	if err != nil {
		return classify(err)
	}
	err = use(lent.Value())
	if err == nil {
		lent.Release()
		return nil
	}
	lent.Value().Close()
	lent.Hijack()
	// Produce requests are retried until the deadline, whatever the cause. Asking
	// about the topics on a new connection shows the cause.
	s.producers.Reset()
	s.limits.forget()
	return classify(err)
}

// adoptLimits reports false if the producer has another limit for one of the topics.
func (p *producer) adoptLimits(limits map[string]int32) bool {
	for topic, limit := range limits {
		if own, known := p.limits.get(topic); known && own != limit {
			return false
		}
		p.limits.set(topic, limit)
	}
	return true
}

// produce buffers all the records before it sends any. If one is refused, the
// client then fails all that follow it in its partition.
func (s *Sink) produce(ctx context.Context, p *producer, b *batch) error {
	if err := s.fence(ctx, p.Client, b); err != nil {
		return err
	}
	var (
		once    sync.Once
		failure error
		topic   string
	)
	settled := func(record *kgo.Record, err error) {
		if err != nil {
			once.Do(func() { failure, topic = err, record.Topic })
		}
	}
	for i := range b.records {
		p.Produce(context.Background(), &b.records[i], settled)
	}
	if err := p.Flush(ctx); err != nil {
		p.Close()
		s.unanswered.add(p, b)
		return err
	}
	if failure == nil {
		return nil
	}
	return s.classifyTopic(failure, topic,
		b.changes[slices.IndexFunc(b.records, func(r kgo.Record) bool { return r.Topic == topic })])
}
