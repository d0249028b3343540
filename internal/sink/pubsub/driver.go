package pubsub

import (
	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica/cloud"
)

// Driver describes the sink of type pubsub.
var Driver = sink.Driver{
	Type:   "pubsub",
	Fields: []string{"topic", "endpoint", "orderingKeys", "naming", "watermarks"},
	Validate: func(p sink.Problems, s tideline.SinkConfig) {
		p.Required("sink.topic", s.Topic, topicFormat)
		p.Optional("sink.endpoint", s.Endpoint, endpointFormat)
		if s.Watermarks > 0 && s.OrderingKeys > mostKeysWithWatermarks {
			p.Fail("sink.orderingKeys", "each gets every watermark; with sink.watermarks, want at most %d",
				mostKeysWithWatermarks)
		}
	},
	Destination: func(s tideline.SinkConfig) string { return "pubsub " + s.Topic },
	Open:        sink.Opener(Open),
	NoTransactions: "Pub/Sub delivers messages one by one, " +
		"and in order only within an ordering key, so subscribers would see parts of a transaction",
}

// mostKeysWithWatermarks take a request each, and all must fit in sink.timeout.
const mostKeysWithWatermarks = 1000

var (
	topicFormat = sink.NewFormat(cloud.ProjectPattern+`/topics/[A-Za-z][\w.~+%-]{0,254}`,
		"projects/PROJECT/topics/TOPIC")
	endpointFormat = sink.NewFormat(`[A-Za-z0-9][A-Za-z0-9.-]*(:\d{1,5})?`,
		"a host and port, such as us-east1-pubsub.googleapis.com:443")
)
