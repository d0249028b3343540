package kafka

import (
	"context"
	"errors"
	"maps"
	"math"
	"slices"
	"sync"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
)

// A request that got no answer may still be on its way, or in a broker's queue.
// If it landed after its retry and a newer change, a compacted topic would keep
// the old value. Kafka checks order only within a producer ID, and the retry has
// another. But a partition that has seen an epoch of an ID refuses its earlier
// ones. So the next write to the partition sends its first record under the old
// ID and a later epoch. That is the fence: the old request lands before it, or never.

// An identity is a producer as the brokers know it.
type identity struct {
	id    int64
	epoch int16
}

// unanswered has the partitions that need a fence. It stays small, since a write
// can add to a partition's producers only after fencing those that it found.
type unanswered struct {
	mu     sync.Mutex
	topics map[string]*unansweredTopic
}

type unansweredTopic struct {
	// partitions is how many the topic had.
	partitions int
	// epochs has, by partition and producer ID, the last epoch that was used.
	epochs map[int32]map[int64]int16
}

// A fence is a record of a batch, to be sent as a producer that was given up on.
type fence struct {
	identity
	record     int
	partition  int32
	partitions int
}

// add notes the partitions of a batch that a closed producer may have sent.
func (u *unanswered) add(p *producer, b *batch) {
	id, epoch, _ := p.ProducerID(context.Background()) // a closed client does no I/O
	if id < 0 {
		return
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	for i := range b.records {
		record := &b.records[i]
		partitions := p.partitionsOf(record.Topic)
		if partitions == 0 {
			continue
		}
		topic := u.topics[record.Topic]
		if topic == nil || topic.partitions != partitions {
			topic = &unansweredTopic{partitions: partitions, epochs: make(map[int32]map[int64]int16)}
			u.topics[record.Topic] = topic
		}
		partition := partitionOf(record, partitions)
		if topic.epochs[partition] == nil {
			topic.epochs[partition] = make(map[int64]int16)
		}
		topic.epochs[partition][id] = epoch
	}
}

// fencesFor returns the fences that must stand before a batch is sent. They have no epochs yet.
func (u *unanswered) fencesFor(b *batch) (fences []fence) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if len(u.topics) == 0 {
		return nil
	}
	type spot struct {
		topic     string
		partition int32
	}
	seen := make(map[spot]bool)
	for i := range b.records {
		record := &b.records[i]
		topic := u.topics[record.Topic]
		if topic == nil {
			continue
		}
		at := spot{record.Topic, partitionOf(record, topic.partitions)}
		if seen[at] {
			continue
		}
		seen[at] = true
		for id := range topic.epochs[at.partition] {
			fences = append(fences, fence{identity{id: id}, i, at.partition, topic.partitions})
		}
	}
	return fences
}

// nextEpoch returns an epoch of its own for each attempt at a fence, since that
// can go unanswered too. It reports false if another write has set the fence.
func (u *unanswered) nextEpoch(topic string, f fence) (epoch int16, needed bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	epochs := u.epochsOf(topic, f.partition)
	epoch, needed = epochs[f.id]
	if !needed || epoch == math.MaxInt16 {
		return 0, false
	}
	epochs[f.id] = epoch + 1
	return epoch + 1, true
}

// fenced forgets a producer, unless a later attempt at its fence is under way.
func (u *unanswered) fenced(topic string, f fence) {
	u.mu.Lock()
	defer u.mu.Unlock()
	epochs := u.epochsOf(topic, f.partition)
	if epochs[f.id] != f.epoch {
		return
	}
	delete(epochs, f.id)
	if len(epochs) == 0 {
		delete(u.topics[topic].epochs, f.partition)
	}
	if len(u.topics[topic].epochs) == 0 {
		delete(u.topics, topic)
	}
}

func (u *unanswered) forget(topic string) {
	u.mu.Lock()
	defer u.mu.Unlock()
	delete(u.topics, topic)
}

func (u *unanswered) epochsOf(topic string, partition int32) map[int64]int16 {
	if t := u.topics[topic]; t != nil {
		return t.epochs[partition]
	}
	return nil
}

// fence sets the fences that a batch needs, and takes their records out of it.
func (s *Sink) fence(ctx context.Context, client *kgo.Client, b *batch) error {
	fences := s.unanswered.fencesFor(b)
	if len(fences) == 0 {
		return nil
	}
	routes, written := make(map[string]route), make(map[int]bool)
	for _, f := range fences {
		record := &b.records[f.record]
		to, known := routes[record.Topic]
		if !known {
			var err error
			to, err = findRoute(ctx, client, record.Topic)
			if err != nil {
				return s.classifyTopic(err, record.Topic, b.changes[f.record])
			}
			routes[record.Topic] = to
		}
		if len(to.leaders) != f.partitions { // keys have moved, and have no order to keep
			s.unanswered.forget(record.Topic)
			continue
		}
		var needed bool
		f.epoch, needed = s.unanswered.nextEpoch(record.Topic, f)
		if !needed {
			continue
		}
		err := produceAs(ctx, client, f.identity, to, f.partition, record)
		switch {
		case err == nil:
			written[f.record] = true
		case errors.Is(err, kerr.InvalidProducerEpoch): // another write's fence came first, and serves too
		default:
			return s.classifyTopic(err, record.Topic, b.changes[f.record])
		}
		s.unanswered.fenced(record.Topic, f)
	}
	for _, i := range slices.Backward(slices.Sorted(maps.Keys(written))) {
		b.records = slices.Delete(b.records, i, i+1)
		b.changes = slices.Delete(b.changes, i, i+1)
	}
	return nil
}
