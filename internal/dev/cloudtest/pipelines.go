package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/audit"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// pollPause is between two looks at a pipeline. Temporal Cloud bills each as an action.
	pollPause = 500 * time.Millisecond
	// failoverTimeout is the default of two sequencings, and spares the third a wait of 20 s.
	failoverTimeout = 6 * time.Second
)

// A pipeline is one of the trial's.
type pipeline struct {
	tideline.Pipeline
	// label is the end of its name.
	label string
	// receiver is nil unless the sink is a webhook.
	receiver *receiver
}

// pipelines all read the bank's stream, on the same workers.
type pipelines struct {
	// workflow, express and transaction go to a webhook each, under the sequencing of that name.
	workflow, express, transaction *pipeline
	copy, books                    *pipeline
	// These are nil unless they were named. They start late, and read a backlog.
	bigQuery, bigQueryReplica, kafka *pipeline
}

func (p pipelines) webhooks() []*pipeline { return []*pipeline{p.workflow, p.express, p.transaction} }

func (p pipelines) names() (names []string) {
	for _, each := range append(p.webhooks(), p.copy, p.books, p.bigQuery, p.bigQueryReplica, p.kafka) {
		if each != nil {
			names = append(names, each.Name)
		}
	}
	return names
}

func (t *trial) definePipelines() {
	p := &t.pipelines
	p.workflow = t.webhookPipeline(tideline.SequencingWorkflow)
	p.express = t.webhookPipeline(tideline.SequencingExpress)
	p.transaction = t.webhookPipeline(tideline.SequencingTransaction)

	replica := func(role string) tideline.SinkConfig {
		return tideline.SinkConfig{Type: "spanner", Database: t.database(role)}
	}
	p.books = t.pipeline(booksRole, tideline.SequencingTransaction, replica(booksRole))
	p.copy = t.pipeline(copyRole, tideline.SequencingExpress, replica(copyRole))
	p.copy.Source.Snapshot = true
	p.copy.Source.Start = tideline.Moment{}

	if t.dataset != nil {
		p.bigQuery = t.pipeline("bigquery", tideline.SequencingExpress, t.dataset.sink)
		// Any other table would get a changelog that is not in the inventory.
		p.bigQuery.Source.Tables.Include = audit.BankTables
		p.bigQueryReplica = t.pipeline("bigquery-replica", tideline.SequencingExpress, t.dataset.sink)
		p.bigQueryReplica.Source.Tables.Include = audit.BankTables
		p.bigQueryReplica.Sink.Mode = "replica"
		p.bigQueryReplica.Sink.MaxStaleness = tideline.Duration(replicaStaleness)
	}
	if t.cluster != nil {
		p.kafka = t.pipeline("kafka", tideline.SequencingExpress, t.cluster.sink)
	}
}

func (t *trial) pipeline(label string, sequencing tideline.Sequencing, sink tideline.SinkConfig) *pipeline {
	return &pipeline{label: label, Pipeline: tideline.Pipeline{
		Name: t.name + "-" + label,
		Source: tideline.Source{
			Database: t.database(bankRole), Stream: streamName, Start: tideline.Moment{Time: t.bank.opened},
			HeartbeatInterval: tideline.Duration(time.Second),
		},
		Metadata:        tideline.Metadata{Database: t.database(metadataRole)},
		Sink:            sink,
		Sequencing:      sequencing,
		Shards:          workerCount,
		ResumeDuration:  tideline.Duration(time.Second),
		FailoverTimeout: tideline.Duration(failoverTimeout),
	}}
}

func (t *trial) webhookPipeline(sequencing tideline.Sequencing) *pipeline {
	r := new(receiver)
	server := httptest.NewServer(r)
	t.atEnd(server.Close)
	p := t.pipeline(string(sequencing), sequencing, tideline.SinkConfig{
		Type: "webhook", URL: server.URL, SecretHeaders: map[string]string{workerHeader: workerSecret},
	})
	p.receiver = r
	return p
}

func (t *trial) startPipeline(ctx context.Context, p *pipeline) error {
	text, err := json.Marshal(p.Pipeline)
	if err != nil {
		return err
	}
	file := p.label + ".json"
	if err := os.WriteFile(filepath.Join(t.dir, file), text, 0o600); err != nil {
		return err
	}
	_, err = t.tideline(ctx, "start", file)
	return err
}

// retire stops pipelines that no later check needs, since each costs while it runs.
func (t *trial) retire(ctx context.Context, pipelines ...*pipeline) {
	for _, p := range pipelines {
		_ = t.temporal.client.CancelWorkflow(ctx, p.Name, "") // if this fails, it ends with the workers
	}
}

// deliverBacklog runs a pipeline until it has caught up.
func (t *trial) deliverBacklog(ctx context.Context, p *pipeline) error {
	defer t.retire(ctx, p)
	if err := t.startPipeline(ctx, p); err != nil {
		return err
	}
	return t.awaitDelivery(ctx, p)
}

// tideline runs the command, and returns its standard output. If it exits with
// another code than 0, the error wraps an [exec.ExitError].
func (t *trial) tideline(ctx context.Context, args ...string) ([]byte, error) {
	command := exec.CommandContext(ctx, filepath.Join(t.bin, commandProgram),
		slices.Concat(args, []string{"--timeout", t.patience.String()})...)
	var stderr strings.Builder
	command.Dir, command.Stderr = t.dir, &stderr
	stdout, err := command.Output()
	if err != nil {
		err = fmt.Errorf("tideline %s: %w\n%s", strings.Join(args, " "), err, &stderr)
	}
	return stdout, err
}

// A finalError is a reason to stop waiting.
type finalError struct{ error }

// until waits for a condition to return nil. Meanwhile its error says what is missing.
func (t *trial) until(ctx context.Context, what string, condition func(context.Context) error) error {
	var missing error
	for {
		if err := t.workers.alive(); err != nil {
			return err
		}
		err := condition(ctx)
		if _, final := errors.AsType[finalError](err); final || err == nil {
			return err
		}
		if missing == nil || ctx.Err() == nil { // the last error may be only the deadline
			missing = err
		}
		if cause := wait.Sleep(ctx, pollPause); cause != nil {
			return fmt.Errorf("%w waiting until %s: %w", cause, what, missing)
		}
	}
}

// awaitDelivery waits for watermarks, and not for the changes themselves. So a
// check that follows also holds a watermark to its promise, and a loss shows at once.
func (t *trial) awaitDelivery(ctx context.Context, pipelines ...*pipeline) error {
	target := t.bank.lastCommit()
	for _, p := range pipelines {
		told := make(map[protocol.Kind]bool)
		err := t.until(ctx, "pipeline "+p.label+" catches up", func(ctx context.Context) error {
			status, err := t.temporal.status(ctx, p.Name)
			if err != nil {
				return err
			}
			for _, cause := range status.Causes {
				if !told[cause.Kind] {
					told[cause.Kind] = true
					progress("  waiting for pipeline %s: %s", p.label, cause.Text)
				}
			}
			return caughtUp(status, target)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func caughtUp(status protocol.Status, target time.Time) error {
	if status.Watermark.After(target) && len(status.Snapshot) == 0 {
		return nil
	}
	reasons := slices.Clone(status.Problems)
	for _, key := range status.Held {
		reasons = append(reasons, "a row of "+key.Table+" is held: "+key.Hint)
	}
	err := fmt.Errorf("%s is %s, with its watermark at %s\n%s",
		status.Pipeline, status.State, status.Watermark.Format(time.RFC3339Nano), strings.Join(reasons, "\n"))
	if status.State == protocol.Stopped {
		return finalError{err}
	}
	return err
}
