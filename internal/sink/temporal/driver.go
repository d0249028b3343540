package temporal

import (
	"path"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// Driver describes the sink of type temporal. Only that of a real [Connection] opens.
var Driver = sink.Driver{
	Type:   "temporal",
	Fields: []string{"workflow", "taskQueue", "namespace", "signal", "payload", "rate", "naming"},
	Validate: func(p sink.Problems, s tideline.SinkConfig) {
		p.Required("sink.workflow", s.Workflow, nameFormat("the type of your workflow"))
		p.Required("sink.taskQueue", s.TaskQueue, nameFormat("the task queue that your worker polls"))
		p.Optional("sink.namespace", s.Namespace, sink.NewFormat(`[\w.-]{1,255}`, "the name of a Temporal namespace"))
		p.Optional("sink.signal", s.Signal, nameFormat("the name of a signal"))
		p.Optional("sink.payload", s.Payload, sink.NewFormat(`key|change`, "key or change"))
		if s.Rate < 0 {
			p.Fail("sink.rate", "want the most calls a second from one worker, or 0 for no limit")
		}
	},
	// Workflow IDs are unique within a namespace, so only that and the
	// workflow's type say where the changes have gone.
	Destination:    func(s tideline.SinkConfig) string { return "temporal " + path.Join(s.Namespace, s.Workflow) },
	Open:           sink.Opener(Connection{}.Open),
	NoTransactions: "each change goes to a workflow of its own or of its row, and workflows run independently",
}

// Some of Temporal's SQL stores cut names at 255 bytes.
func nameFormat(what string) sink.Format {
	return sink.NewFormat(`[!-~]([ -~]{0,253}[!-~])?`, what+", in at most 255 ASCII characters")
}
