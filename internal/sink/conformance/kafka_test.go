package conformance

import (
	"net"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tideline-cdc/tideline"
)

func TestKafka(t *testing.T) { runPromises(t, backend{"kafka", prepareKafka}) }

// A frontedListener gives its link's address for its own, so that a broker advertises that.
type frontedListener struct {
	net.Listener
	front *link
}

func (l frontedListener) Addr() net.Addr { return l.front.listener.Addr() }

func (f *fixture) link(target string) *link {
	l, err := newLink()
	require.NoError(f, err)
	f.Cleanup(func() { _ = l.listener.Close() })
	go l.serve(target)
	return l
}

func prepareKafka(f *fixture) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(f, err)
	front := f.link(listener.Addr().String())
	cluster, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.SeedTopics(4, f.id),
		kfake.ListenFn(func(string, string) (net.Listener, error) { return frontedListener{listener, front}, nil }))
	require.NoError(f, err)
	f.Cleanup(cluster.Close)
	f.config = tideline.SinkConfig{Type: "kafka", Brokers: []string{front.addr()}, Topic: f.id}
	f.cut = front.cut
	f.received = func(int) (changes []tideline.Change) {
		var n int64
		for _, partition := range cluster.PartitionInfos(f.id) {
			n += partition.HighWatermark
		}
		consumer, err := kgo.NewClient(kgo.SeedBrokers(front.addr()),
			kgo.ConsumeTopics(f.id), kgo.DisableClientMetrics())
		require.NoError(f, err)
		defer consumer.Close()
		for int64(len(changes)) < n {
			fetches := consumer.PollFetches(f.ctx)
			require.NoError(f, fetches.Err())
			fetches.EachRecord(func(record *kgo.Record) { changes = append(changes, f.parse(record.Value)) })
		}
		return changes
	}
}
