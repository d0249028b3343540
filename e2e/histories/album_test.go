package histories_test

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	enumspb "go.temporal.io/api/enums/v1"
	historypb "go.temporal.io/api/history/v1"
	taskqueuepb "go.temporal.io/api/taskqueue/v1"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

// An album collects histories, and writes none until it has them all.
type album struct {
	*testbed.Bed
	files map[string][]byte
}

func checkout(t *testing.T) string {
	root, err := devstack.CheckoutRoot()
	require.NoError(t, err)
	return root
}

func unreleasedDirectory(t *testing.T) string {
	dir := filepath.Join(checkout(t), "workflows", "testdata", version)
	require.NotContains(t, released, version, "a release holds these histories; raise the version in record_test.go")
	return dir
}

func (a *album) history(workflowID, runID string) *historypb.History {
	history := new(historypb.History)
	events := a.Client.GetWorkflowHistory(a.T.Context(), workflowID,
		runID, false, enumspb.HISTORY_EVENT_FILTER_TYPE_ALL_EVENT)
	for events.HasNext() {
		event, err := events.Next()
		require.NoError(a.T, err)
		history.Events = append(history.Events, event)
	}
	return history
}

// untilNextPass returns once the detector has looked at the pipeline again.
func (a *album) untilNextPass() {
	now := time.Now()
	a.UntilStatus("a pass", func(s protocol.Status) bool { return s.At.After(now) })
}

// mentions searches the binary form, in which payloads are plain text.
func mentions(t *testing.T, history *historypb.History, text string) bool {
	encoded, err := proto.Marshal(history)
	require.NoError(t, err)
	return bytes.Contains(encoded, []byte(text))
}

// keep writes one event a line.
func (a *album) keep(name string, history *historypb.History) {
	require.NoError(a.T, protorange.Range(history.ProtoReflect(), anonymise))
	host, err := os.Hostname()
	require.NoError(a.T, err)
	for _, local := range []string{"@" + host, host + ":", a.Dir, checkout(a.T)} {
		require.False(a.T, mentions(a.T, history, local), "%s mentions %s", name, local)
	}
	var lines [][]byte
	for _, event := range history.GetEvents() {
		text, err := protojson.Marshal(event)
		require.NoError(a.T, err)
		var line bytes.Buffer
		require.NoError(a.T, json.Compact(&line, text))
		lines = append(lines, line.Bytes())
	}
	a.files[name+".json"] = slices.Concat([]byte("{\"events\":[\n"), bytes.Join(lines, []byte(",\n")), []byte("\n]}\n"))
}

// anonymise removes what names the recording machine or build. Replay reads none of it.
func anonymise(path protopath.Values) error {
	message, ok := path.Index(-1).Value.Interface().(protoreflect.Message)
	if !ok {
		return nil
	}
	queue, ok := message.Interface().(*taskqueuepb.TaskQueue)
	if ok && queue.GetKind() == enumspb.TASK_QUEUE_KIND_STICKY {
		queue.Name = "sticky"
	}
	for _, name := range []protoreflect.Name{
		"identity", "stack_trace", "worker_version", "binary_checksum",
		"prev_auto_reset_points", "request_id", "task_id",
	} {
		if field := message.Descriptor().Fields().ByName(name); field != nil {
			message.Clear(field)
		}
	}
	return nil
}

func (a *album) save(dir string) {
	require.NoError(a.T, os.RemoveAll(dir))
	require.NoError(a.T, os.MkdirAll(dir, 0o755))
	for name, text := range a.files {
		require.NoError(a.T, os.WriteFile(filepath.Join(dir, name), text, 0o644))
	}
}
