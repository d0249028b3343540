package bigquery

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	rest "google.golang.org/api/bigquery/v2"

	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

const (
	// concurrentTables is well inside BigQuery's 100 API requests a second.
	concurrentTables = 8
	// raceAttempts is how often a table is read again because another worker changed it first.
	raceAttempts = 3

	appendPermission = "bigquery.tables.updateData"

	// ownLabel marks a changelog that Tideline made, or found with all the
	// pipeline's columns. Only such a one is given more.
	ownLabel, ownValue = "tideline", "changelog"
	// viewMark is in the query of every view that Tideline has made.
	viewMark = "ANY_VALUE(_change HAVING MAX CONCAT("
)

// never is the expiry of a table in a dataset that would give it one. The API
// has no way to ask for none.
var never = time.Date(9999, time.January, 1, 0, 0, 0, 0, time.UTC)

// names returns what a source table's changelog and view are called, or its replica and "".
func (s *Sink) names(table string) (changelog, view string, err error) {
	base := strings.ReplaceAll(s.rename.Target(table), ".", "_")
	changelog, view = strings.Replace(s.pattern, "{table}", base, 1), base+"_latest"
	if s.isReplica {
		changelog, view = base, ""
	}
	if !validTable.MatchString(changelog) || changelog == view {
		err = sink.NeedsOperator(nil, "table %q has no name in BigQuery: a name is letters, "+
			"digits, dashes and underscores, and not that of the view; set sink.rename", table)
	}
	return changelog, view, err
}

// distinct refuses a table whose changelog or view is also another's.
func (s *Sink) distinct(table string, all []schema.Table) error {
	changelog, view, _ := s.names(table)
	for _, other := range all {
		// A dataset can be set to ignore letter case.
		otherChangelog, otherView, _ := s.names(other.Name)
		if other.Name != table && (strings.EqualFold(changelog, otherChangelog) ||
			strings.EqualFold(changelog, otherView) || strings.EqualFold(view, otherChangelog)) {
			return sink.NeedsOperator(nil, "tables %q and %q would share a name in BigQuery; set sink.rename for one",
				table, other.Name)
		}
	}
	return nil
}

// inspect returns a table's changelog, or nil if there is none yet, and the columns that it lacks.
func (s *Sink) inspect(
	ctx context.Context, table schema.Table, name string,
) (existing *rest.Table, lacks []*rest.TableFieldSchema, err error) {
	var fields []*rest.TableFieldSchema
	existing, err = s.get(ctx, name)
	switch {
	case err != nil:
		return nil, nil, err
	case existing == nil:
	case existing.Type != "TABLE" || existing.Schema == nil || len(existing.Schema.Fields) == 0:
		return nil, nil, sink.NeedsOperator(nil,
			"%q in BigQuery is not a changelog table; set sink.changelog or sink.rename to use another name", name)
	default:
		fields = existing.Schema.Fields
	}
	lacks, err = missing(table, name, fields)
	switch {
	case err != nil || len(lacks) == 0 || existing == nil && !s.fixedSchema:
		return existing, lacks, err
	case !s.fixedSchema:
		return existing, lacks, s.requireOwn(ctx, table, existing, lacks)
	default:
		return nil, nil, notFixed(name, existing, lacks)
	}
}

// notFixed says what sink.fixedSchema leaves to an operator.
func notFixed(name string, existing *rest.Table, lacks []*rest.TableFieldSchema) error {
	if existing == nil {
		return sink.NeedsOperator(nil, "BigQuery table %q does not exist, and sink.fixedSchema is set; create it", name)
	}
	return sink.NeedsOperator(nil, "BigQuery table %q lacks column %q, and sink.fixedSchema is set; add it as %s",
		name, lacks[0].Name, describe(lacks[0]))
}

// requireOwn refuses to add columns to another tool's changelog, which may lack
// them on purpose: Google's template has ignoreFields.
func (s *Sink) requireOwn(
	ctx context.Context, table schema.Table, existing *rest.Table, lacks []*rest.TableFieldSchema,
) error {
	if existing.Labels[ownLabel] == ownValue {
		return nil
	}
	// A changelog can lose its label, or be older than that.
	name, viewName, _ := s.names(table.Name)
	view, err := s.get(ctx, viewName)
	if err != nil {
		return err
	}
	if query := queryOf(view); strings.Contains(query, viewMark) && strings.Contains(query, s.quoted(name)) {
		return nil
	}
	var columns []string
	for _, field := range lacks {
		columns = append(columns, field.Name+" "+describe(field))
	}
	return sink.NeedsOperator(nil, "BigQuery table %q, which Tideline did not make, lacks columns of table %q: %s; "+
		"exclude them in source.columns if they were left out on purpose, or else add them",
		name, table.Name, strings.Join(columns, ", "))
}

// get returns nil if nothing has the name.
func (s *Sink) get(ctx context.Context, name string) (*rest.Table, error) {
	table, err := s.api.Tables.Get(s.project, s.datasetID, name).View("BASIC").Context(ctx).Do()
	if hasStatus(err, http.StatusNotFound) {
		return nil, nil
	}
	return table, err
}

func queryOf(table *rest.Table) string {
	if table == nil || table.View == nil {
		return ""
	}
	return table.View.Query
}

func (s *Sink) quoted(table string) string {
	return "`" + s.project + "." + s.datasetID + "." + table + "`"
}

// setUp makes a table's replica, or its changelog and view, or adds the columns that it lacks.
func (s *Sink) setUp(ctx context.Context, table schema.Table) (*target, error) {
	name, view, err := s.names(table.Name)
	if err == nil {
		err = s.distinct(table.Name, s.targets.Known())
	}
	if err != nil {
		return nil, sink.InTable(table.Name, err)
	}
	var fields []*rest.TableFieldSchema
	extend := s.extend
	if s.isReplica {
		extend = s.setUpReplica
	}
	for range raceAttempts {
		fields, err = extend(ctx, table, name)
		if !hasStatus(err, http.StatusConflict) && !hasStatus(err, http.StatusPreconditionFailed) {
			break
		}
	}
	if err == nil && !s.fixedSchema && !s.isReplica {
		err = s.createView(ctx, view, name, table.PrimaryKey, fields)
	}
	if err != nil {
		return nil, s.classifyAPI(err, table.Name)
	}
	return newTarget(s.dataset.Name, name, table, fields, s.isReplica), nil
}

func (s *Sink) extend(ctx context.Context, table schema.Table, name string) ([]*rest.TableFieldSchema, error) {
	existing, lacks, err := s.inspect(ctx, table, name)
	if err != nil {
		return nil, err
	}
	labels := map[string]string{ownLabel: ownValue}
	if existing == nil {
		return lacks, s.create(ctx, name, &rest.Table{
			Schema: schemaOf(lacks), Clustering: clustering(table), Labels: labels,
			ForceSendFields: []string{"DefaultCollation"},
		})
	}
	fields := slices.Concat(existing.Schema.Fields, lacks)
	switch {
	case len(lacks) > 0:
		err = s.patch(ctx, name, existing, &rest.Table{Schema: schemaOf(fields), Labels: labels})
	case existing.Labels[ownLabel] != ownValue && !s.fixedSchema:
		// Rows can be written without it, and the view usually says the same.
		_ = s.patch(ctx, name, existing, &rest.Table{Labels: labels})
	}
	return fields, err
}

// create makes a table or a view that stays, whatever the dataset's default expiration.
func (s *Sink) create(ctx context.Context, name string, table *rest.Table) error {
	dataset, err := s.api.Datasets.Get(s.project, s.datasetID).Context(ctx).Do()
	if err != nil {
		return err
	}
	if dataset.DefaultTableExpirationMs > 0 {
		table.ExpirationTime = never.UnixMilli()
	}
	table.TableReference = &rest.TableReference{ProjectId: s.project, DatasetId: s.datasetID, TableId: name}
	_, err = s.api.Tables.Insert(s.project, s.datasetID, table).Context(ctx).Do()
	return err
}

func (s *Sink) patch(ctx context.Context, name string, existing, change *rest.Table) error {
	call := s.api.Tables.Patch(s.project, s.datasetID, name, change)
	call.Header().Set("If-Match", existing.Etag)
	_, err := call.Context(ctx).Do()
	return err
}

// createView leaves alone whatever has the name, since it may be the user's own,
// unless that is Tideline's view, and obeys a collation.
func (s *Sink) createView(
	ctx context.Context, name, changelog string, key []string, fields []*rest.TableFieldSchema,
) error {
	query := latestQuery(uncollated(s.quoted(changelog), key, fields), key, fields)
	view := &rest.Table{View: &rest.ViewDefinition{
		Query: query, UseLegacySql: false, ForceSendFields: []string{"UseLegacySql"}, // whose default is true
	}}
	existing, err := s.get(ctx, name)
	switch {
	case err != nil:
	case existing == nil:
		err = s.create(ctx, name, view)
	case queryOf(existing) != query && queryOf(existing) == latestQuery(s.quoted(changelog), key, fields):
		err = s.patch(ctx, name, existing, view)
	}
	if hasStatus(err, http.StatusConflict) || hasStatus(err, http.StatusPreconditionFailed) {
		// another worker was first
		return nil
	}
	return err
}

// Prepare implements [sink.Preparer].
func (s *Sink) Prepare(ctx context.Context) error {
	tables, err := s.targets.Read(ctx)
	if err != nil {
		return err
	}
	return forEachTable(tables, func(table schema.Table) error {
		if _, err := s.setUp(ctx, table); err != nil && sink.Classify(err).Table == "" {
			return err
		}
		return nil
	})
}

func forEachTable(tables []schema.Table, do func(schema.Table) error) error {
	var group errgroup.Group
	group.SetLimit(concurrentTables)
	for _, table := range tables {
		group.Go(func() error { return do(table) })
	}
	return group.Wait()
}
