package product_test

import (
	"context"
	"flag"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	commonpb "go.temporal.io/api/common/v1"
	querypb "go.temporal.io/api/query/v1"
	sdkpb "go.temporal.io/api/sdk/v1"
	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/converter"
	"go.temporal.io/sdk/temporal"
	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

var screenshots = flag.String("screenshots", "", "a directory to save the UI's pages in")

func TestTheTemporalUIShowsWhatIsBlockedAndItsButtonsWork(t *testing.T) {
	t.Parallel()
	b := testbed.New(t, tideline.SequencingWorkflow)
	b.Name = "orders"
	tl := shopTimeline()
	b.Simulate(tl)
	b.StartWorker()
	status := holdFirstOrder(b)
	shard := metadata.Definition{}.ShardOf(metadata.PartitionID("C"))
	key, reader := status.Held[0].WorkflowID, protocol.ShardWorkflowID(b.Name, shard)

	br := startBrowser(b)
	const running = `ExecutionStatus="Running"`
	b.Until("Temporal lists the workflows", func() bool {
		ids := b.Workflows(running)
		return slices.Contains(ids, b.Name) && slices.Contains(ids, key) && slices.Contains(ids, reader)
	})
	br.shows("list", "?query="+url.QueryEscape(`TaskQueue="orders" AND `+running), "DetectPartitions", key, reader)
	const cause = "the webhook at .* answered 422"
	console := br.page(b.Name, "user-metadata")
	br.showsDetails("pipeline", b.Name, "Watermark: "+tl.At(1).UTC().Format(time.DateTime), `Lag: 1?\dm[\d.]+s`,
		"1 key held", key, "3 changes queued since .*"+cause)
	br.showsDetails("key", key, "Blocked: "+cause, "3 changes of one row of Orders", "Signal retry")
	br.shows("", br.page(key, "history"), "Failed")
	br.click("Failed")
	br.untilShows(cause)
	br.shows("shard", br.page(reader, "timeline"), "Stream the shard's partitions")

	description, err := b.Client.DescribeWorkflow(t.Context(), b.Name, "")
	require.NoError(t, err)
	firstRun := description.RawResponse.GetWorkflowExecutionInfo().GetFirstRunId()
	firstRound := "/" + b.Name + "/" + firstRun + "/user-metadata"
	br.shows("", firstRound, "This round is over", "its present round")
	br.shows("", "/"+b.Name, "Running", "DetectPartitions")

	br.showsDetails("", b.Name, "Signal pause")
	br.signal(protocol.SignalPause)
	br.showsDetails("", b.Name, "Paused as of", "Signal resume")
	br.signal(protocol.SignalResume)
	br.showsDetails("", b.Name, "Running and needs attention")
	require.Equal(t, console, br.page(b.Name, "user-metadata"), "the run is the same after many passes and two orders")

	br.click("Request Cancellation")
	br.click("Confirm")
	_, err = b.Result()
	require.True(t, temporal.IsCanceledError(err), err)
}

// A page of the UI sends two queries at once and tries neither again, while
// `tideline run` and other pages send theirs.
func TestQueriesThatMeetABusyPipelineAreAllAnswered(t *testing.T) {
	t.Parallel()
	const queries = 8
	b := testbed.New(t, tideline.SequencingWorkflow)
	b.Simulate(shopTimeline())
	worker, err := testbed.Binary(t.Context(), "./worker")
	require.NoError(t, err)
	b.Start() // with no worker, its first task stays outstanding
	var pages errgroup.Group
	for range queries {
		pages.Go(func() error {
			_, err := details(b, b.Name)
			return err
		})
	}
	b.StartProgram(worker)
	require.NoError(t, pages.Wait())
}

// details asks as the UI does. The SDK's own query would hide a refusal by trying again.
func details(b *testbed.Bed, id string) (string, error) {
	ctx, cancel := context.WithTimeout(b.T.Context(), testbed.Patience)
	defer cancel()
	answer, err := b.Client.WorkflowService().QueryWorkflow(ctx, &workflowservice.QueryWorkflowRequest{
		Namespace: client.DefaultNamespace,
		Execution: &commonpb.WorkflowExecution{WorkflowId: id},
		Query:     &querypb.WorkflowQuery{QueryType: "__temporal_workflow_metadata"},
	})
	if err != nil {
		return "", err
	}
	var described sdkpb.WorkflowMetadata
	err = converter.GetDefaultDataConverter().FromPayloads(answer.GetQueryResult(), &described)
	return described.GetCurrentDetails(), err
}

// page returns the path of a tab of a workflow's present run.
func (br *browser) page(id, tab string) string {
	run, err := br.bed.Client.DescribeWorkflow(br.t.Context(), id, "")
	require.NoError(br.t, err)
	return "/" + url.PathEscape(id) + "/" + run.WorkflowExecution.RunID + "/" + tab
}

// shows opens a page, and waits for its text. A page with a name is one of the screenshots.
func (br *browser) shows(name, path string, patterns ...string) {
	br.t.Helper()
	br.open(br.bed.Temporal.UIURL + "/namespaces/default/workflows" + path)
	br.untilShows(patterns...)
	if *screenshots != "" && name != "" {
		time.Sleep(2 * time.Second) // for the animations
		br.saveScreenshot(*screenshots, name)
	}
}

// showsDetails opens a workflow's details once they match. The page asks for them only as it opens.
func (br *browser) showsDetails(name, id string, patterns ...string) {
	br.t.Helper()
	unmark := strings.NewReplacer("**", "", "`", "", `\`, "")
	br.bed.Until(fmt.Sprintf("the details of %s match %q", id, patterns), func() bool {
		markdown, err := details(br.bed, id)
		require.NoError(br.t, err)
		return matchesAll(unmark.Replace(markdown), patterns)
	})
	br.shows(name, br.page(id, "user-metadata"), patterns...)
}

func (br *browser) untilShows(patterns ...string) {
	br.t.Helper()
	br.until(fmt.Sprintf("the page matches %q", patterns), func(text string) bool { return matchesAll(text, patterns) })
}

func matchesAll(text string, patterns []string) bool {
	missing := func(pattern string) bool { return !regexp.MustCompile(pattern).MatchString(text) }
	return !slices.ContainsFunc(patterns, missing)
}

// signal uses the open page's dialog, whose list of signals came with the details.
func (br *browser) signal(name string) {
	br.t.Helper()
	br.click("More Actions")
	br.click("Send a Signal")
	br.choose("[data-testid=signal-select-button]", name)
	br.click("Submit")
	br.untilShows("Workflow signaled")
}
