package cli

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/spf13/cobra"
	enumspb "go.temporal.io/api/enums/v1"

	"github.com/tideline-cdc/tideline/internal/control/launcher"
	"github.com/tideline-cdc/tideline/internal/control/status"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// queryTimeout is how long status waits for a worker's answer.
	queryTimeout  = 2 * time.Second
	watchInterval = time.Second
	// listedErrors bounds the error texts that a status quotes.
	listedErrors = 3
)

// A statusReport is the detector's status, with what only a client can see.
type statusReport struct {
	protocol.Status
	// Rate hides the status's own, to be absent unless the pipeline runs on a worker.
	Rate      *float64 `json:"rate,omitempty"`
	Source    string   `json:"source,omitempty"`
	Sink      string   `json:"sink,omitempty"`
	Metadata  string   `json:"metadata,omitempty"`
	TaskQueue string   `json:"taskQueue,omitempty"`
	// Errors are in a sink's or a server's own words, and may quote rows.
	Errors []string `json:"errors,omitempty"`

	detector detector
}

func (a *app) statusCommand() *cobra.Command {
	var watch bool
	command := a.namedCommand(&cobra.Command{
		Use: "status NAME", Short: "Show whether a pipeline is healthy",
		Long: "Show a pipeline's state, watermark, lag and problems. It exits with 0 if the pipeline\n" +
			"is completed, or is running and moving with no problem or held key, and with 3 if not.",
	}, func(ctx context.Context, name string, _ []string) error {
		if watch {
			return a.watch(ctx, name)
		}
		r, err := a.gatherStatus(ctx, name)
		if err != nil {
			return err
		}
		if err := a.print(r, renderStatus(r, styleOf(a.stdout))); err != nil || r.Healthy {
			return err
		}
		return errUnhealthy
	})
	command.Flags().BoolVarP(&watch, "watch", "w", false, "keep showing it until Ctrl-C")
	return command
}

// watch outlasts an outage of Temporal, since that is when people watch.
func (a *app) watch(ctx context.Context, name string) error {
	screen := newScreen(a.stdout)
	for first := true; ; first = false {
		r, err := a.gatherStatus(ctx, name)
		switch {
		case ctx.Err() != nil:
			return nil //nolint:nilerr // Ctrl-C is how a watch ends
		case err != nil && (first || codeOf(err) == exitNotFound):
			return err
		case err != nil:
			r = &statusReport{Status: protocol.Status{Pipeline: name, State: unknown, Problems: []string{err.Error()}}}
		}
		if !a.json {
			screen.show(r)
		} else if err := writeJSON(a.stdout, r, false); err != nil {
			return err
		}
		_ = wait.Sleep(ctx, watchInterval) // the next turn sees an interrupt
	}
}

// unknown is the state of a pipeline while neither server can tell it.
const unknown protocol.State = "unknown"

// gatherStatus gathers a pipeline's status. What it cannot read becomes a problem,
// as long as Temporal knows the pipeline.
func (a *app) gatherStatus(ctx context.Context, name string) (*statusReport, error) {
	d, err := a.describe(ctx, name)
	if err != nil {
		return nil, err
	}
	p := &pipeline{name: name, detector: d}
	r := &statusReport{
		Status:    protocol.Status{Pipeline: name, State: protocol.Stopped},
		TaskQueue: d.queue(),
		detector:  d,
	}
	switch err := a.load(ctx, p); {
	case err == nil:
		r.addStored(p)
	case !d.known(), codeOf(err) == exitNotFound && d.database() != "" && !d.open():
		return nil, err
	case d.open() && d.database() == "":
		r.State = protocol.Starting
	case d.database() != "":
		r.State, r.Metadata = unknown, p.database
		r.addProblem(protocol.KindMetadata, err.Error())
	}
	if d.open() {
		a.addLive(ctx, r, p)
	} else if status := d.info.GetStatus(); status == enumspb.WORKFLOW_EXECUTION_STATUS_FAILED ||
		status == enumspb.WORKFLOW_EXECUTION_STATUS_TERMINATED ||
		status == enumspb.WORKFLOW_EXECUTION_STATUS_TIMED_OUT {
		_, err := a.outcome(ctx, d)
		r.addProblem(protocol.KindDetector, fmt.Sprintf("the last start ended badly: %v", err))
	}
	r.Judge()
	return r, nil
}

func (r *statusReport) addProblem(kind protocol.Kind, text string) {
	r.Add(protocol.Cause{Kind: kind, Text: text})
}

func (r *statusReport) has(kind protocol.Kind) bool {
	return slices.ContainsFunc(r.Causes, func(c protocol.Cause) bool { return c.Kind == kind })
}

func (r *statusReport) addStored(p *pipeline) {
	settings, notes := p.survey.Pipeline.Settings, p.survey.Notes
	r.Status, r.Metadata = status.In(p.state, p.survey), p.database
	r.Source = fmt.Sprintf("stream %s of %s", settings.Source.Stream, settings.Source.Database)
	r.Sink = builtin.Destination(settings.Sink)
	if r.State == protocol.Running && !r.has(protocol.KindNoWorker) {
		r.Rate = &r.Status.Rate
	}
	if r.State == protocol.Completed && r.QueuedChanges > 0 {
		r.addProblem(protocol.KindBacklog, fmt.Sprintf("changes were queued after it completed; "+
			"`tideline start FILE` delivers the %s", quantity(r.QueuedChanges, "change")))
	}
	for _, worker := range slices.Sorted(maps.Keys(notes.Sinks)) {
		trouble := notes.Sinks[worker]
		if !trouble.Slowed && (r.has(protocol.KindSink) || r.has(protocol.KindTransaction)) {
			r.addError(trouble.Problem)
		}
	}
	for _, partition := range p.survey.Partitions {
		if partition.State != metadata.Finished {
			r.addError(partition.Problem)
		}
	}
	for _, shard := range p.survey.Shards {
		r.addError(shard.Problem)
	}
}

func (r *statusReport) addError(problem metadata.Problem) {
	text := problem.Error
	if text != "" && text != problem.Hint && len(r.Errors) < listedErrors && !slices.Contains(r.Errors, text) {
		r.Errors = append(r.Errors, text)
	}
}

// addNoWorker is for a task queue that nothing polls, which Temporal can tell
// sooner than a pulse if the workers stopped in good order.
func (r *statusReport) addNoWorker(queue string) {
	if i := slices.IndexFunc(r.Causes, func(c protocol.Cause) bool { return c.Kind == protocol.KindNoWorker }); i >= 0 {
		r.Problems[i] = fmt.Sprintf("%s (none has been seen since %s)", noWorker(queue), formatTime(r.Causes[i].Since))
		r.Causes[i].Text = r.Problems[i]
	} else {
		r.addProblem(protocol.KindNoWorker, noWorker(queue))
	}
	r.Rate = nil
}

// addLive adds what Temporal and the workers, or their absence, say about an open detector.
func (a *app) addLive(ctx context.Context, r *statusReport, p *pipeline) {
	d := p.detector
	defer a.addPending(ctx, r, d)
	if a.abandoned(ctx, d.queue()) {
		r.addNoWorker(d.queue())
		return
	}
	if r.State == protocol.Starting && d.retrying != "" {
		r.addProblem(protocol.KindDetector, "it cannot begin yet: "+d.retrying)
	}
	if r.has(protocol.KindNoWorker) {
		return
	}
	live, err := a.query(ctx, p.name)
	if err != nil {
		return
	}
	r.Pending = live.Pending
	if p.survey == nil && r.State == unknown { // the detector's last view is better than none
		causes := r.Causes
		r.Status = live
		for _, cause := range causes {
			r.Add(cause)
		}
	}
	// The detector's other problems come from a survey that is older than ours.
	for _, cause := range live.Causes {
		if cause.Kind == protocol.KindDetector {
			r.Add(cause)
		}
	}
}

// addPending finds an order that no worker has taken in yet.
func (a *app) addPending(ctx context.Context, r *statusReport, d detector) {
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	if d.stopping {
		r.Pending = protocol.Stopped
	} else if last, err := (launcher.Temporal{Client: a.client}).LastOrder(ctx,
		a.namespace, d.info.GetExecution(), true); err == nil && last != "" {
		r.Pending = last
	}
	if r.Pending == r.State {
		r.Pending = ""
	}
}

func (a *app) query(ctx context.Context, name string) (status protocol.Status, err error) {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	answer, err := a.client.QueryWorkflow(ctx, name, "", protocol.QueryStatus)
	if err == nil {
		err = answer.Get(&status)
	}
	return status, err
}
