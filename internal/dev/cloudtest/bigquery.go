package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	rest "google.golang.org/api/bigquery/v2"
	"google.golang.org/api/googleapi"
	"google.golang.org/api/option"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/audit"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/sink/replica/cloud"
)

// The sink's names, as docs/reference/bigquery.md gives them.
const (
	changelogSuffix, viewSuffix = "_changelog", "_latest"

	// replicaStaleness is short, so that a query soon sees all that was written.
	replicaStaleness = time.Second

	metadataPrefix   = "_metadata_"
	modTypeColumn    = "_metadata_spanner_mod_type"
	commitTimeColumn = "_metadata_spanner_commit_timestamp"
)

// A dataset is the BigQuery dataset that the user named, with the trial's tables.
type dataset struct {
	// sink is a pipeline's way to the tables.
	sink               tideline.SinkConfig
	trial, project, id string
	api                *rest.Service
}

// renamed is what the names of a source table's replica, changelog and view start with.
func renamed(trial, table string) string { return strings.ReplaceAll(trial, "-", "_") + "_" + table }

// bigQueryTables names the tables and views that a trial's workers create.
func bigQueryTables(trial string) (names []string) {
	for _, table := range audit.BankTables {
		name := renamed(trial, table)
		names = append(names, name, name+changelogSuffix, name+viewSuffix)
	}
	return names
}

func reachDataset(ctx context.Context, config tideline.SinkConfig, trial string) (*dataset, error) {
	ids, err := cloud.ParseName("dataset", config.Dataset, "projects/P/datasets/D")
	if err != nil {
		return nil, err
	}
	config.Rename = make(map[string]string)
	for _, table := range audit.BankTables {
		config.Rename[table] = renamed(trial, table)
	}
	d := &dataset{sink: config, trial: trial, project: ids[0], id: ids[1]}
	var options []option.ClientOption
	if host := os.Getenv("BIGQUERY_EMULATOR_HOST"); host != "" {
		options = append(options, option.WithEndpoint("http://"+host+"/bigquery/v2/"), option.WithoutAuthentication())
	}
	d.api, err = rest.NewService(context.WithoutCancel(ctx), options...) // it must outlive a Ctrl-C
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if _, err := d.api.Datasets.Get(d.project, d.id).Context(ctx).Do(); err != nil {
		return nil, fmt.Errorf("check that %s exists, and that you have roles/bigquery.dataEditor on it: %w",
			config.Dataset, err)
	}
	dryRun := &rest.QueryRequest{Query: "SELECT 1", UseLegacySql: new(false), DryRun: true}
	if _, err := d.api.Jobs.Query(d.project, dryRun).Context(ctx).Do(); err != nil {
		return nil, fmt.Errorf("reading the tables back needs roles/bigquery.jobUser on project %s: %w", d.project, err)
	}
	return d, nil
}

// expect adds the tables and views to the inventory.
func (d *dataset) expect(made *inventory) {
	for _, table := range bigQueryTables(d.trial) {
		made.add("table "+d.sink.Dataset+"/tables/"+table, func(ctx context.Context) error {
			err := d.api.Tables.Delete(d.project, d.id, table).Context(ctx).Do()
			if refusal, ok := errors.AsType[*googleapi.Error](err); ok && refusal.Code == http.StatusNotFound {
				return nil
			}
			return err
		})
	}
}

// read returns what the changelogs, the views or the replicas hold, oldest first. Only a
// changelog's rows have an Op, and a replica's have no commit time.
func (d *dataset) read(ctx context.Context, suffix string) (events []audit.Event, err error) {
	for _, table := range audit.BankTables {
		rows, err := d.selectAll(ctx, renamed(d.trial, table)+suffix)
		if err != nil {
			return nil, fmt.Errorf("read %s: %w", renamed(d.trial, table)+suffix, err)
		}
		for _, row := range rows {
			event, err := eventOfRow(table, row)
			if err != nil {
				return nil, err
			}
			events = append(events, event)
		}
	}
	slices.SortStableFunc(events, func(a, b audit.Event) int { return a.Commit.Compare(b.Commit) })
	return events, nil
}

// A textRow has a row's values as BigQuery spells them, without its NULLs.
type textRow map[string]string

func eventOfRow(table string, row textRow) (audit.Event, error) {
	id, idErr := strconv.Atoi(row["id"])
	micros, timeErr := strconv.ParseInt(cmp.Or(row[commitTimeColumn], "0"), 10, 64)
	if err := errors.Join(idErr, timeErr); err != nil {
		return audit.Event{}, fmt.Errorf("a row of %s lacks its key or its commit time: %w", table, err)
	}
	event := audit.Event{
		RowID: audit.RowID{Table: table, ID: id}, Op: tideline.Op(strings.ToLower(row[modTypeColumn])),
		Values: make(map[string]string), Commit: time.UnixMicro(micros),
	}
	for column, value := range row {
		if column != "id" && !strings.HasPrefix(column, metadataPrefix) {
			event.Values[column] = value
		}
	}
	return event, nil
}

// rowsOf returns a view's rows as a replica's.
func rowsOf(view []audit.Event) (audit.Rows, error) {
	rows := audit.Rows{}
	for _, event := range view {
		row := simulator.Row{"id": strconv.Itoa(event.ID)}
		for column, value := range event.Values {
			row[column] = value
		}
		if rows[audit.Key(event.Table, row["id"])] != nil {
			return nil, fmt.Errorf("%s is there twice", event.RowID)
		}
		rows.Add(event.Table, row)
	}
	return rows, nil
}

// selectAll runs a query. Listing the rows would be free, but cannot read a view.
func (d *dataset) selectAll(ctx context.Context, table string) (rows []textRow, err error) {
	query := &rest.QueryRequest{
		Query: fmt.Sprintf("SELECT * FROM `%s.%s.%s`", d.project, d.id, table), UseLegacySql: new(false),
	}
	started, err := d.api.Jobs.Query(d.project, query).Context(ctx).Do()
	if err != nil {
		return nil, err
	}
	job := started.JobReference
	if job == nil {
		return nil, errors.New("BigQuery did not name the query's job")
	}
	results := d.api.Jobs.GetQueryResults(d.project, job.JobId).Location(job.Location).
		FormatOptionsUseInt64Timestamp(true)
	for {
		page, err := results.Context(ctx).Do() // it waits up to 10 s for the job
		if err != nil {
			return nil, err
		}
		for _, cells := range page.Rows {
			row := make(textRow)
			for i, cell := range cells.F {
				if text, notNull := cell.V.(string); notNull {
					row[page.Schema.Fields[i].Name] = text
				}
			}
			rows = append(rows, row)
		}
		if page.PageToken != "" {
			results = results.PageToken(page.PageToken)
		} else if page.JobComplete {
			return rows, nil
		}
	}
}
