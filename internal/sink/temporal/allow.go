package temporal

import (
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// allowVariable lists what pipelines may start, as NAMESPACE/TASKQUEUE/WORKFLOW
// with * for any text. The sink acts with the worker's credentials, so the
// worker decides this, and not the pipeline's file.
const allowVariable = "TIDELINE_TEMPORAL_ALLOW"

// systemQueues starts the names of the Temporal server's own task queues.
const systemQueues = "temporal-sys-"

var ownWorkflows = []string{
	protocol.DetectPartitions, protocol.ReadPartition, protocol.ReadShard, protocol.DrainQueues, protocol.SequenceKey,
}

// A target is the workflows that a sink starts.
type target struct{ namespace, taskQueue, workflow string }

// allow refuses a target that the worker does not permit. With no list it
// permits its own namespace, where whoever starts a pipeline can start any
// workflow already.
func (t target) allow(worker Connection) error {
	ownQueue := func(queue string) bool { return t.taskQueue == queue || t.taskQueue == protocol.ReadQueue(queue) }
	if ownQueue(worker.TaskQueue) || ownQueue(protocol.DefaultTaskQueue) ||
		strings.HasPrefix(t.taskQueue, systemQueues) {
		return sink.NeedsOperator(nil, "sink.taskQueue: %q belongs to Tideline or Temporal; "+
			"give your workflow a task queue of its own", t.taskQueue)
	}
	if slices.Contains(ownWorkflows, t.workflow) {
		return sink.NeedsOperator(nil, "sink.workflow: %q is one of Tideline's own workflows; name one of yours",
			t.workflow)
	}
	list := os.Getenv(allowVariable)
	if list == "" && t.namespace == worker.Namespace || slices.ContainsFunc(strings.Split(list, ","), t.matches) {
		return nil
	}
	return sink.NeedsOperator(nil,
		"the worker does not allow this workflow; add %s/%s/%s to its %s, and to this shell's to check it",
		t.namespace, t.taskQueue, t.workflow, allowVariable)
}

// matches compares part by part, so that a slash in a name cannot pass for the
// end of another.
func (t target) matches(entry string) bool {
	patterns := strings.SplitN(strings.TrimSpace(entry), "/", 3)
	return slices.EqualFunc(patterns, []string{t.namespace, t.taskQueue, t.workflow}, func(pattern, name string) bool {
		return regexp.MustCompile("^" + strings.ReplaceAll(regexp.QuoteMeta(pattern), `\*`, ".*") + "$").
			MatchString(name)
	})
}
