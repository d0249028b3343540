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
	"go.temporal.io/sdk/temporal"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

var screenshots = flag.String("screenshots", "", "a directory to save the UI's pages in")

// noDetails is what a page shows when its query has failed, until it is told to ask
// again. Temporal lets one query wait for a busy workflow, and a page sends two.
const noDetails = "No Current Details"

func TestTheTemporalUIShowsWhatIsBlockedAndItsButtonsWork(t *testing.T) {
	t.Parallel()
	b := testbed.New(t, tideline.SequencingWorkflow)
	b.Name = "orders"
	tl := shopTimeline()
	b.Simulate(tl)
	worker := b.StartWorker()
	status := holdFirstOrder(b)
	key, partition := status.Held[0].WorkflowID, protocol.PartitionWorkflowID(b.Name, metadata.PartitionID("C"))

	br := startBrowser(b)
	br.shows("list", "?query="+url.QueryEscape(`TaskQueue="orders" AND ExecutionStatus="Running"`), "DetectPartitions", key, partition)
	const cause = "the webhook at .* answered 422"
	br.shows("pipeline", br.page(b.Name, "user-metadata"), "Watermark: "+tl.At(1).UTC().Format(time.DateTime), `Lag: 1?\dm[\d.]+s`,
		"1 key held", key, "3 changes queued since .*"+cause)
	br.shows("key", br.page(key, "user-metadata"), "Blocked: "+cause, "3 changes of one row of Orders", "Signal retry")
	br.shows("", br.page(key, "history"), "Failed")
	br.click("Failed")
	br.untilShows(cause)
	br.shows("partition", br.page(partition, "timeline"), "Stream partition "+metadata.PartitionID("C"))

	// The page that is opened now is the same run after many passes and two orders.
	console := br.page(b.Name, "user-metadata")
	for _, order := range [][2]string{{protocol.SignalPause, "Paused as of"}, {protocol.SignalResume, "Running and needs attention"}} {
		br.shows("", console, "More Actions")
		br.click("More Actions")
		br.click("Send a Signal")
		br.choose("[data-testid=signal-select-button]", order[0])
		br.click("Submit")
		b.UntilStatus("the order is carried out", func(s protocol.Status) bool {
			return (s.State == protocol.Paused) == (order[0] == protocol.SignalPause)
		})
		br.shows("", console, order[1])
	}
	require.Equal(t, console, br.page(b.Name, "user-metadata"))

	// A page that opens while another query waits for the worker is refused its own.
	worker.Freeze()
	b.Signal(b.Name, protocol.SignalWake)
	waiting, leave := context.WithTimeout(t.Context(), testbed.Patience)
	defer leave()
	go func() { _, _ = b.Client.QueryWorkflow(waiting, b.Name, "", protocol.QueryStatus) }()
	br.shows("", console, noDetails)
	worker.Thaw()
	br.untilShows("Running and needs attention")

	br.click("Request Cancellation")
	br.click("Confirm")
	_, err := b.Result()
	require.True(t, temporal.IsCanceledError(err), err)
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

// untilShows waits for the open page's text. It has a page without details ask again,
// as the operations guide tells users to.
func (br *browser) untilShows(patterns ...string) {
	br.t.Helper()
	br.until(fmt.Sprintf("the page matches %q", patterns), func() bool {
		text := br.text()
		missing := slices.ContainsFunc(patterns, func(pattern string) bool { return !regexp.MustCompile(pattern).MatchString(text) })
		if missing && strings.Contains(text, noDetails) {
			br.press("r")
		}
		return !missing
	})
}
