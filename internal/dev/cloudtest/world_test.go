package main

import (
	"context"
	"crypto/tls"
	"encoding/pem"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/sasl/scram"
	enumspb "go.temporal.io/api/enums/v1"
	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/sdk/client"
	"google.golang.org/protobuf/proto"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/frontend"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/schema"
)

// bystander names a database, a table, a topic and a workflow that no run has
// made, though they look like a run's.
const bystander = "tideline-test-someone-bank"

// A world is local stand-ins for all that the program can be given.
type world struct {
	*testing.T
	// named is the arguments of make, and env the environment that leads every client to loopback.
	named, env []string
	// bin has the two programs, and tmp is the run's temporary directory.
	bin, tmp string

	emulator  *devstack.Spanner
	front     *frontend.Server
	warehouse *warehouse
	brokers   *kfake.Cluster
	signIn    []kgo.Opt
	// temporal is nil unless a namespace is named.
	temporal client.Client
}

// programs are built before any test runs make, so that no two write one file at once.
var programs = sync.OnceValues(func() (map[string]string, error) {
	ctx := context.Background()
	root, rootErr := devstack.CheckoutRoot()
	command, commandErr := testbed.Binary(ctx, "./starter")
	worker, workerErr := testbed.Binary(ctx, "./worker")
	ownErr := devstack.Build(ctx, "./internal/dev/cloudtest", filepath.Join(root, ".tools", "cloudtest"))
	return map[string]string{commandProgram: command, workerProgram: worker},
		errors.Join(rootErr, commandErr, workerErr, ownErr)
})

func newWorld(t *testing.T) *world {
	w := &world{T: t, bin: t.TempDir(), tmp: t.TempDir()}
	paths, err := programs()
	require.NoError(t, err)
	for name, built := range paths {
		require.NoError(t, os.Symlink(built, filepath.Join(w.bin, name)))
	}
	w.named = []string{"BIN=" + w.bin, "PATIENCE=" + testbed.Patience.String()}
	w.env = []string{"MAKEFLAGS=", "TMPDIR=" + w.tmp}
	w.addSpanner()
	w.warehouse = startWarehouse(t)
	w.warehouse.Put(bystander)
	w.named = append(w.named, "BIGQUERY_DATASET="+datasetName)
	w.env = append(w.env, w.warehouse.env...)
	w.addKafka()
	return w
}

// addSpanner puts Google's front end before the simulator, and that before the emulator.
func (w *world) addSpanner() {
	var err error
	w.emulator, err = devstack.StartSpanner(w.Context(), devstack.SpannerOptions{})
	require.NoError(w, err)
	w.Cleanup(w.emulator.Stop)
	_, err = w.emulator.CreateDatabase(w.Context(), bystander, schema.GoogleSQL)
	require.NoError(w, err)
	w.named = append(w.named, "SPANNER_INSTANCE="+w.emulator.Instance)

	streams, err := simulator.Start(simulator.Options{Upstream: w.emulator.Addr})
	require.NoError(w, err)
	w.Cleanup(streams.Stop)
	streams.Meddle(serveBankStream(streams))

	w.front, err = frontend.Start(frontend.Options{Upstream: streams.Addr, OperationTime: 300 * time.Millisecond})
	require.NoError(w, err)
	w.Cleanup(w.front.Stop)
	w.Cleanup(func() { require.Empty(w, w.front.Strays()) })
	w.front.Grant(frontend.Binding{
		Principal: frontend.Principal, Role: frontend.DatabaseAdmin, Resource: w.emulator.Instance,
	})
	w.env = append(w.env, w.front.Env()...)
}

// serveBankStream has the simulator take over a bank's stream as it is created.
// The emulator's would turn on Tideline's workarounds, and this one is read as Spanner's is.
func serveBankStream(streams *simulator.Server) simulator.Meddler {
	return func(_ context.Context, method string, request []byte) *simulator.Outage {
		var change databasepb.UpdateDatabaseDdlRequest
		if method != "UpdateDatabaseDdl" || proto.Unmarshal(request, &change) != nil {
			return nil
		}
		if slices.Equal(change.GetStatements(), bankStream) {
			streams.Attach(change.GetDatabase(), simulator.New(simulator.Config{
				Stream: streamName, Capture: simulator.NewRow, Start: time.Now().Truncate(time.Second),
				Tables: []*simulator.Table{simulator.Accounts, simulator.Transfers}, Mirrored: true,
			}, "A", "B", "C"))
		}
		return nil
	}
}

// addKafka starts brokers that want TLS and a password.
func (w *world) addKafka() {
	const user, password = "tester", "it's s3cr3t"
	certified := httptest.NewTLSServer(nil) // for its certificate, which is valid for loopback
	certified.Close()
	var err error
	w.brokers, err = kfake.NewCluster(kfake.NumBrokers(2), kfake.SeedTopics(1, bystander),
		kfake.TLS(&tls.Config{Certificates: certified.TLS.Certificates}),
		kfake.EnableSASL(), kfake.Superuser("SCRAM-SHA-256", user, password))
	require.NoError(w, err)
	w.Cleanup(w.brokers.Close)
	w.named = append(w.named, "KAFKA_BROKERS="+strings.Join(w.brokers.ListenAddrs(), ", "), "KAFKA_TLS=true",
		"KAFKA_CA_SECRET=ca", "KAFKA_SASL=scram-sha-256", "KAFKA_USERNAME="+user, "KAFKA_PASSWORD_SECRET=kafka")
	authority := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certified.Certificate().Raw})
	w.env = append(w.env, "TIDELINE_SECRET_CA="+string(authority), "TIDELINE_SECRET_KAFKA="+password)
	w.signIn = []kgo.Opt{
		kgo.SeedBrokers(w.brokers.ListenAddrs()...),
		kgo.DialTLSConfig(certified.Client().Transport.(*http.Transport).TLSClientConfig),
		kgo.SASL(scram.Auth{User: user, Pass: password}.AsSha256Mechanism()),
	}
}

func (w *world) nameNamespace() *world {
	// By default a deletion waits for a timer of half a minute.
	server, err := devstack.StartTemporal(w.Context(), devstack.TemporalOptions{
		Settings: []string{"history.transferProcessorEnsureCloseBeforeDelete=false"},
	})
	require.NoError(w, err)
	w.Cleanup(server.Stop)
	w.temporal, err = testbed.Dial(w.Context(), server)
	require.NoError(w, err)
	w.Cleanup(w.temporal.Close)
	options := client.StartWorkflowOptions{ID: bystander, TaskQueue: "tideline"}
	_, err = w.temporal.ExecuteWorkflow(w.Context(), options, "DetectPartitions")
	require.NoError(w, err)
	w.named = append(w.named, server.Env()...)
	return w
}

// replaceCommand puts a script in the place of the tideline command. Its %s is the real one.
func (w *world) replaceCommand(script string) {
	command := filepath.Join(w.bin, commandProgram)
	sound, err := os.Readlink(command)
	require.NoError(w, err)
	require.NoError(w, os.Remove(command))
	// A file that this process had open for writing could be busy when it is run.
	install := exec.Command("sh", "-c", `cat >"$0" && chmod +x "$0"`, command)
	install.Stdin = strings.NewReader(fmt.Sprintf(script, sound))
	require.NoError(w, install.Run())
}

// A session is one `make test-cloud`.
type session struct {
	*devstack.Process
	t   *testing.T
	log string
}

// startMake runs the real recipe, but for the build of the two programs.
func startMake(t *testing.T, env, args []string) session {
	root, err := devstack.CheckoutRoot()
	require.NoError(t, err)
	s := session{t: t, log: filepath.Join(t.TempDir(), "output")}
	s.Process, err = devstack.Start(devstack.Command{
		Path: "make", Args: append([]string{"--assume-old=build", "test-cloud"}, args...), Dir: root, Env: env,
		LogFile: s.log, HaltSignal: syscall.SIGTERM,
	})
	require.NoError(t, err)
	t.Cleanup(func() {
		_ = s.Stop() // the test has judged its status
		t.Logf("make test-cloud printed:\n%s", s.output())
	})
	return s
}

// start takes further arguments, which override the world's.
func (w *world) start(args ...string) session {
	return startMake(w.T, w.env, slices.Concat(w.named, args))
}

func (s session) output() string {
	text, err := os.ReadFile(s.log)
	require.NoError(s.t, err)
	return string(text)
}

// removeLogs fails unless the run has kept its workers' logs, and has said where.
func (s session) removeLogs() {
	logs := regexp.MustCompile(`logs are in (.+)\.\n`).FindStringSubmatch(s.output())
	require.NotNil(s.t, logs)
	require.FileExists(s.t, filepath.Join(logs[1], "worker-1.log"))
	require.NoError(s.t, os.RemoveAll(logs[1]))
}

func (s session) until(what string, condition func() bool) {
	for began := time.Now(); !condition(); time.Sleep(100 * time.Millisecond) {
		require.Nil(s.t, s.State(), "it ended before %s", what)
		require.Less(s.t, time.Since(began), testbed.Patience, "gave up waiting until %s", what)
	}
}

// pressCtrlC signals the whole process group, as a terminal does.
func (s session) pressCtrlC() { require.NoError(s.t, syscall.Kill(-s.Pid(), syscall.SIGINT)) }

func (w *world) databases() (ids []string) {
	admin, err := database.NewDatabaseAdminClient(w.Context(), w.emulator.ClientOptions()...)
	require.NoError(w, err)
	defer admin.Close()
	list := admin.ListDatabases(w.Context(), &databasepb.ListDatabasesRequest{Parent: w.emulator.Instance})
	for db, err := range list.All() {
		require.NoError(w, err)
		ids = append(ids, path.Base(db.GetName()))
	}
	return ids
}

func (w *world) tables() []string { return slices.Sorted(maps.Keys(w.warehouse.Tables())) }

func (w *world) topics() (names []string) {
	c, err := kgo.NewClient(w.signIn...)
	require.NoError(w, err)
	defer c.Close()
	metadata, err := kmsg.NewPtrMetadataRequest().RequestWith(w.Context(), c)
	require.NoError(w, err)
	for _, topic := range metadata.Topics {
		names = append(names, *topic.Topic)
	}
	return names
}

// requireOnlyBystanders fails if a run has left something, or has removed what was not its own.
func (w *world) requireOnlyBystanders() {
	w.Helper()
	require.Equal(w, []string{bystander}, w.databases())
	require.Equal(w, []string{bystander}, w.tables())
	require.Equal(w, []string{bystander}, w.topics())
	files, err := os.ReadDir(w.tmp)
	require.NoError(w, err)
	require.Empty(w, files)
	if w.temporal == nil {
		return
	}
	// Temporal deletes in the background.
	require.EventuallyWithT(w, func(t *assert.CollectT) {
		page, err := w.temporal.ListWorkflow(w.Context(), &workflowservice.ListWorkflowExecutionsRequest{})
		require.NoError(t, err)
		var ids []string
		for _, info := range page.GetExecutions() {
			ids = append(ids, info.GetExecution().GetWorkflowId())
		}
		require.Equal(t, []string{bystander}, ids)
		require.Equal(t, enumspb.WORKFLOW_EXECUTION_STATUS_RUNNING, page.GetExecutions()[0].GetStatus())
	}, testbed.Patience, 200*time.Millisecond)
}
