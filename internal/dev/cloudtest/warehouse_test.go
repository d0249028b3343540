package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	rest "google.golang.org/api/bigquery/v2"

	"github.com/tideline-cdc/tideline/internal/dev/fakebigquery"
)

const (
	datasetName = "projects/local/datasets/scratch"
	// pageRows is small, so that every result has several pages.
	pageRows = 7
)

var selectAll = regexp.MustCompile("^SELECT \\* FROM `local\\.scratch\\.(\\w+)`$")

// A warehouse adds to the fake BigQuery what only this program asks for: to delete
// a table, and to select all of one. A job's ID is the name of its table.
type warehouse struct {
	*fakebigquery.Dataset
	env []string
	// refuseViews denies each request to delete a view.
	refuseViews atomic.Bool
}

func startWarehouse(t *testing.T) *warehouse {
	fake, err := fakebigquery.Start()
	require.NoError(t, err)
	t.Cleanup(fake.Stop)
	w := &warehouse{Dataset: fake.CreateDataset(datasetName)}
	mux := http.NewServeMux()
	mux.Handle("/", httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: fake.HTTPAddr}))
	mux.HandleFunc("DELETE /bigquery/v2/"+datasetName+"/tables/{table}", w.delete)
	mux.HandleFunc("POST /bigquery/v2/projects/local/queries", w.query)
	mux.HandleFunc("GET /bigquery/v2/projects/local/queries/{table}", w.results)
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	w.env = append(fake.Env(), "BIGQUERY_EMULATOR_HOST="+server.Listener.Addr().String())
	return w
}

func (w *warehouse) delete(answer http.ResponseWriter, request *http.Request) {
	name := request.PathValue("table")
	switch _, exists := w.Tables()[name]; {
	case strings.HasSuffix(name, viewSuffix) && w.refuseViews.Load():
		http.Error(answer, "Access Denied", http.StatusForbidden)
	case !exists:
		http.NotFound(answer, request)
	default:
		w.Drop(name)
		answer.WriteHeader(http.StatusNoContent)
	}
}

// query never has the result at once, as is BigQuery's right.
func (w *warehouse) query(answer http.ResponseWriter, request *http.Request) {
	var body rest.QueryRequest
	err := json.NewDecoder(request.Body).Decode(&body)
	table := selectAll.FindStringSubmatch(body.Query)
	switch {
	case err != nil || body.UseLegacySql == nil || *body.UseLegacySql || table == nil && !body.DryRun:
		http.Error(answer, "Invalid query", http.StatusBadRequest)
	case body.DryRun:
		_ = json.NewEncoder(answer).Encode(rest.QueryResponse{}) // the client may have gone
	default:
		job := &rest.JobReference{JobId: table[1], Location: "EU"}
		_ = json.NewEncoder(answer).Encode(rest.QueryResponse{JobReference: job})
	}
}

func (w *warehouse) results(answer http.ResponseWriter, request *http.Request) {
	name, tables := request.PathValue("table"), w.Tables()
	if _, exists := tables[name]; !exists || request.FormValue("location") != "EU" {
		http.NotFound(answer, request)
		return
	}
	changelog := strings.Replace(name, viewSuffix, changelogSuffix, 1)
	rows := w.Rows(changelog)
	slices.Reverse(rows) // a result has no order
	if tables[name].View != nil {
		rows = latest(rows)
	}
	from, _ := strconv.Atoi(request.FormValue("pageToken")) // the first page has none
	page := rest.GetQueryResultsResponse{JobComplete: true, Schema: tables[changelog].Schema}
	if from+pageRows < len(rows) {
		page.PageToken = strconv.Itoa(from + pageRows)
	}
	for _, row := range rows[from:min(from+pageRows, len(rows))] {
		cells := new(rest.TableRow)
		for _, field := range page.Schema.Fields {
			cells.F = append(cells.F,
				cell(row, field.Name, request.FormValue("formatOptions.useInt64Timestamp") == "true"))
		}
		page.Rows = append(page.Rows, cells)
	}
	_ = json.NewEncoder(answer).Encode(page) // the client may have gone
}

func cell(row fakebigquery.Row, column string, int64Timestamp bool) *rest.TableCell {
	at, isTime := row[column].(time.Time)
	switch {
	case row[column] == nil:
		return new(rest.TableCell)
	case isTime && int64Timestamp:
		return &rest.TableCell{V: fmt.Sprint(at.UnixMicro())}
	case isTime:
		return &rest.TableCell{V: fmt.Sprintf("%E", float64(at.UnixMicro())/1e6)}
	default:
		return &rest.TableCell{V: fmt.Sprint(row[column])}
	}
}

// latest does what a view's SQL is meant to. Only the real BigQuery runs that.
func latest(changelog []fakebigquery.Row) (rows []fakebigquery.Row) {
	slices.SortFunc(changelog, func(a, b fakebigquery.Row) int {
		return a[commitTimeColumn].(time.Time).Compare(b[commitTimeColumn].(time.Time))
	})
	byID := make(map[int64]fakebigquery.Row)
	for _, row := range changelog {
		byID[row["id"].(int64)] = row
	}
	for _, id := range slices.Sorted(maps.Keys(byID)) {
		if byID[id][modTypeColumn] != "DELETE" {
			rows = append(rows, byID[id])
		}
	}
	return rows
}
