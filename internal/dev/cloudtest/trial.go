package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline/internal/dev/audit"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/spannerdb"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	namePrefix = "tideline-test-"
	// randomLetters carry 50 bits. With them and a role, a database's ID has at most Spanner's 30 characters.
	randomLetters = 10
	// callTimeout bounds a call that should be answered at once. Google's and
	// Temporal's clients retry an unreachable server until their deadline.
	callTimeout = time.Minute
	// settleTime lets what was just asked for show: a killed worker's last request
	// to create a table, or a new workflow in Temporal's lists.
	settleTime = 3 * time.Second
)

// The roles of the databases, which end their IDs.
const (
	// bankRole is the source.
	bankRole = "bank"
	// booksRole is a replica with the bank's foreign key, which gets whole transactions.
	booksRole = "books"
	// copyRole is a replica that begins with a snapshot. The workers create it.
	copyRole = "copy"
	// metadataRole is shared by all the pipelines. The workers create it too.
	metadataRole = "meta"
)

// A trial is one run of the program.
type trial struct {
	settings
	// name is unique. It starts the name of everything that the trial makes.
	name string
	// bin has the programs, and dir the pipeline files and the workers' logs.
	bin, dir string

	spanner  *instance
	temporal *namespace
	// dataset and cluster are nil unless they were named.
	dataset *dataset
	cluster *cluster

	bank      *bank
	workers   workers
	pipelines pipelines
	teller    *audit.Teller

	made    inventory
	closers []func()
	// results has an entry for each check that has run, in their order.
	results []result
}

func newTrial(named settings, bin string) *trial {
	return &trial{settings: named, bin: bin, name: namePrefix + strings.ToLower(rand.Text()[:randomLetters])}
}

func (t *trial) database(role string) string { return t.instance + "/databases/" + t.name + "-" + role }

// run returns an error if the checks could not all run. What they found is in t.results.
func (t *trial) run(ctx context.Context) error {
	if err := t.prepare(); err != nil {
		return err
	}
	for _, step := range []struct {
		title string
		do    func(context.Context) error
	}{
		{"Reaching what was named", t.reach},
		{"Creating the bank, which can take some minutes", t.create},
		{"Starting the workers and the pipelines, which can take some minutes", t.start},
	} {
		progress("%s", step.title)
		if err := t.patiently(ctx, step.do); err != nil {
			return err
		}
	}
	for _, c := range t.checks() {
		progress("Checking %s", c.name)
		var r result
		r.err = t.patiently(ctx, func(ctx context.Context) (err error) {
			r.found, err = c.run(ctx)
			return err
		})
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		t.results = append(t.results, r)
	}
	return nil
}

func (t *trial) patiently(ctx context.Context, do func(context.Context) error) error {
	ctx, cancel := context.WithTimeoutCause(ctx, t.patience, fmt.Errorf("gave up after %s (PATIENCE)", t.patience))
	defer cancel()
	err := do(ctx)
	if cause := context.Cause(ctx); err != nil && cause != nil && !errors.Is(err, cause) {
		return fmt.Errorf("%w: %w", cause, err)
	}
	return err
}

// prepare does what needs no server.
func (t *trial) prepare() (err error) {
	t.bin, err = filepath.Abs(t.bin)
	if err != nil {
		return err
	}
	for _, program := range []string{commandProgram, workerProgram} {
		if _, err := os.Stat(filepath.Join(t.bin, program)); err != nil {
			return fmt.Errorf("run `make build` first: %w", err)
		}
	}
	t.dir, err = os.MkdirTemp("", t.name+"-")
	if err != nil {
		return err
	}
	t.workers.program, t.workers.dir = filepath.Join(t.bin, workerProgram), t.dir
	if err := forgetUnnamed(t.settings, t.dir); err != nil {
		return err
	}
	return devstack.Setenv([]string{"TIDELINE_TASK_QUEUE=" + t.name})
}

// reach makes sure of every name, and of the credentials, before anything is created.
func (t *trial) reach(ctx context.Context) (err error) {
	t.spanner, err = reachInstance(ctx, t.instance)
	if err != nil {
		return fmt.Errorf("SPANNER_INSTANCE: %w", err)
	}
	t.atEnd(t.spanner.close)
	if t.bigQuery.Type != "" {
		t.dataset, err = reachDataset(ctx, t.bigQuery, t.name)
		if err != nil {
			return fmt.Errorf("BIGQUERY_DATASET: %w", err)
		}
	}
	if t.kafka.Type != "" {
		t.cluster, err = reachCluster(ctx, t.kafka, t.name)
		if err != nil {
			return fmt.Errorf("KAFKA_BROKERS: %w", err)
		}
		t.atEnd(t.cluster.client.Close)
	}
	if err := t.chooseTemporal(ctx); err != nil {
		return err
	}
	t.temporal, err = reachNamespace(ctx, t.name)
	if err != nil {
		return fmt.Errorf("TEMPORAL_NAMESPACE: %w", err)
	}
	t.atEnd(t.temporal.client.Close)
	return nil
}

// chooseTemporal points this process, and so its children, at the named namespace or at a local server.
func (t *trial) chooseTemporal(ctx context.Context) error {
	if t.namespace != "" {
		return devstack.Setenv([]string{"TEMPORAL_ADDRESS=" + t.address, "TEMPORAL_NAMESPACE=" + t.namespace})
	}
	server, err := devstack.StartTemporal(ctx, devstack.TemporalOptions{})
	if err != nil {
		return err
	}
	t.atEnd(server.Stop)
	return devstack.Setenv(server.Env())
}

func (t *trial) create(ctx context.Context) error {
	// The topic is first, so that every broker knows it by the time that a worker asks.
	if t.cluster != nil {
		if err := t.cluster.createTopic(ctx, &t.made); err != nil {
			return err
		}
	}
	// Both creations are asked for before either is awaited, since each takes a while.
	awaitBank, err := t.spanner.create(ctx, &t.made, t.database(bankRole), bankTables)
	if err != nil {
		return err
	}
	awaitBooks, err := t.spanner.create(ctx, &t.made, t.database(booksRole), bankTables)
	if err != nil {
		return err
	}
	if err := errors.Join(awaitBank(), awaitBooks()); err != nil {
		return err
	}
	db, err := t.open(ctx, bankRole)
	if err != nil {
		return err
	}
	t.bank, err = openBank(ctx, db.Client)
	return err
}

func (t *trial) open(ctx context.Context, role string) (*spannerdb.DB, error) {
	db, err := spannerdb.Open(ctx, t.database(role), "")
	if err == nil {
		t.atEnd(db.Close)
	}
	return db, err
}

// start returns once the webhooks and the replicas have caught up. The bank is open
// meanwhile, so that the snapshot is taken of a database that changes.
func (t *trial) start(ctx context.Context) error {
	t.expectFromWorkers()
	if err := t.workers.start(); err != nil {
		return err
	}
	if err := t.until(ctx, "a worker polls", t.temporal.polled); err != nil {
		return err
	}
	if err := t.startTeller(ctx); err != nil {
		return err
	}
	t.definePipelines()
	return t.bank.tradeDuring(ctx, func(ctx context.Context) error {
		// The first creates the metadata database, and finds a fault that all would share.
		if err := t.startPipeline(ctx, t.pipelines.copy); err != nil {
			return err
		}
		others := append(t.pipelines.webhooks(), t.pipelines.books)
		group, starting := errgroup.WithContext(ctx)
		for _, p := range others {
			group.Go(func() error { return t.startPipeline(starting, p) })
		}
		if err := group.Wait(); err != nil {
			return err
		}
		return t.awaitDelivery(ctx, append(others, t.pipelines.copy)...)
	})
}

// expectFromWorkers adds to the inventory what the workers will create.
func (t *trial) expectFromWorkers() {
	t.spanner.expect(&t.made, t.database(metadataRole))
	t.spanner.expect(&t.made, t.database(copyRole))
	if t.namespace != "" {
		t.made.add(t.workflowsText(), func(ctx context.Context) error {
			return t.temporal.removeWorkflows(ctx, t.pipelines.names())
		})
	}
	if t.dataset != nil {
		t.dataset.expect(&t.made)
	}
}

func (t *trial) workflowsText() string {
	return fmt.Sprintf("the workflows of task queue %s, in namespace %q at %s", t.name, t.namespace, t.address)
}

// stopWorkers comes before anything is removed, since a worker would create it again.
func (t *trial) stopWorkers(ctx context.Context) {
	t.workers.killAll()
	if t.teller != nil {
		_ = t.teller.Stop() // the check of transactions reports its error
	}
	if t.workers.started() {
		_ = wait.Sleep(ctx, settleTime) // if ctx has ended, the removals say so
	}
}

func (t *trial) atEnd(closer func()) { t.closers = append(t.closers, closer) }

// close ends the clients and the local servers.
func (t *trial) close() {
	for _, closer := range slices.Backward(t.closers) {
		closer()
	}
}
