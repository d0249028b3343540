package source_test

import (
	"encoding/base64"
	"fmt"
	"slices"
	"strings"
	"testing"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"
	enumspb "go.temporal.io/api/enums/v1"
	"go.temporal.io/api/workflowservice/v1"
	"google.golang.org/protobuf/proto"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/schema"
)

// plain is in every value of the masked column.
const plain = "do-not-tell"

// histories returns every event of every run, with its payloads as they are.
func (b *bed) histories() string {
	var all strings.Builder
	request := &workflowservice.ListWorkflowExecutionsRequest{Query: fmt.Sprintf("TaskQueue = '%s'", b.Name)}
	for more := true; more; more = len(request.NextPageToken) > 0 {
		page, err := b.Client.ListWorkflow(b.T.Context(), request)
		require.NoError(b.T, err)
		for _, run := range page.GetExecutions() {
			id := run.GetExecution()
			for events := b.Client.GetWorkflowHistory(b.T.Context(), id.GetWorkflowId(),
				id.GetRunId(), false, enumspb.HISTORY_EVENT_FILTER_TYPE_ALL_EVENT); events.HasNext(); {
				event, err := events.Next()
				require.NoError(b.T, err)
				encoded, err := proto.Marshal(event)
				require.NoError(b.T, err)
				all.Write(encoded)
			}
		}
		request.NextPageToken = page.GetNextPageToken()
	}
	return all.String()
}

// metadata returns every cell of every table, and what those in base64 decode to.
func (b *bed) metadata() string {
	var all strings.Builder
	db := b.client(b.Metadata)
	for _, table := range b.query(db, "SELECT table_name FROM information_schema.tables WHERE table_schema = ''") {
		for _, cell := range slices.Concat(b.query(db, "SELECT * FROM "+table[0])...) {
			decoded, _ := base64.StdEncoding.DecodeString(cell) // most cells are not
			all.WriteString(cell + string(decoded))
		}
	}
	return all.String()
}

func (b *bed) received() (lines []string) {
	for _, c := range b.Sink.Changes() {
		if line := fmt.Sprintf("%s %s %s %s", c.Op, c.Key, c.New, c.Old); !slices.Contains(lines, line) {
			lines = append(lines, line)
		}
	}
	return lines
}

func TestAMaskedValueIsNowhereEvenWhileTheFilterFailsOnItsRow(t *testing.T) {
	t.Parallel()
	for _, sequencing := range sequencings {
		t.Run(string(sequencing), func(t *testing.T) {
			testbed.LongIf(t, sequencing != tideline.SequencingExpress)
			t.Parallel()
			b := newBed(t, sequencing, schema.GoogleSQL,
				"FOR ALL OPTIONS (value_capture_type = 'NEW_ROW_AND_OLD_VALUES')", "Orders")
			config := &b.Settings.Source
			config.Start.Time = b.apply(put("Orders", 1, "PAID", 1, plain+"1"))
			config.Snapshot = true
			config.Columns = map[string]tideline.Filter{"Orders": {Include: []string{"Email"}}}
			config.Mask = map[string]map[string]tideline.Mask{"Orders": {"Email": tideline.MaskHash}}
			// CEL's own error for row 2 quotes the key that the map lacks.
			config.Where = map[string]string{"Orders": "row.State == 'PAID' || {'': true}[row.Email]"}
			b.apply(spanner.Update("Orders", []string{"Id", "Email"}, []any{1, plain + "2"}))
			b.apply(put("Orders", 2, "OPEN", 1, plain+"3"))
			b.EndAt(b.apply(spanner.Delete("Orders", spanner.Key{2})))
			b.StartWorker()
			b.Start()
			b.untilStatusSays("source.where.Orders fails on this row")
			held := b.metadata()
			if sequencing != tideline.SequencingTransaction { // which queues nothing
				require.Contains(t, held, hashOf(plain+"3"), "the search sees the queue")
			}

			config.Where["Orders"] = "row.Email != ''"
			b.Stop()
			b.Start()
			b.Complete()
			email := func(n string) string { return `{"Email":"` + hashOf(plain+n) + `"}` }
			got := b.received()
			require.Len(t, got, 4)
			require.Subset(t, got, []string{
				`insert {"Id":"1"} ` + email("1") + " ", `update {"Id":"1"} ` + email("2") + " " + email("1"),
				`insert {"Id":"2"} ` + email("3") + " ",
			})
			require.Contains(t, got[3], `delete {"Id":"2"}`)

			histories := b.histories()
			require.Contains(t, histories, b.Source, "the search sees payloads")
			for place, text := range map[string]string{
				"Temporal":     histories,
				"the metadata": held + b.metadata(),
				"the log":      b.WorkerLogs(),
				"the sink":     strings.Join(got, ""),
			} {
				require.False(t, strings.Contains(text, plain) || strings.Contains(text, maskKey),
					"a plain value or the key is in %s", place)
			}
		})
	}
}
