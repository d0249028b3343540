package fakebigquery

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	rest "google.golang.org/api/bigquery/v2"
)

// A table's metadata may be changed five times in ten seconds.
const (
	maxUpdates   = 5
	updateWindow = 10 * time.Second
)

var (
	columnName = regexp.MustCompile(`^[A-Za-z_]\w{0,299}$`)
	tableName  = regexp.MustCompile(`^[\pL\pM\pN_ -]+$`)
)

// A refusal is an error as the API writes it.
type refusal struct {
	code            int
	reason, message string
}

func invalid(format string, args ...any) *refusal {
	return &refusal{http.StatusBadRequest, "invalid", fmt.Sprintf(format, args...)}
}

var (
	notFound = &refusal{http.StatusNotFound, "notFound", "Not found"}
	denied   = &refusal{http.StatusForbidden, "accessDenied", "Access Denied"}
)

// A tableBody is a request's table. The library's own type cannot tell
// an absent useLegacySql from false, or an absent collation from an empty one.
type tableBody struct {
	TableReference   rest.TableReference
	Schema           *struct{ Fields []fieldBody }
	DefaultCollation *string
	ExpirationTime   int64 `json:",string"`
	Labels           map[string]string
	Clustering       *rest.Clustering
	TableConstraints *rest.TableConstraints
	MaxStaleness     string
	View             *struct {
		Query        string
		UseLegacySQL *bool
	}
}

type fieldBody struct {
	Name, Type, Mode string
	Precision, Scale int64 `json:",string"`
	Collation        *string
}

// schema gives the table's collation to each new STRING column that does not name its own.
func (b tableBody) schema(old []*rest.TableFieldSchema, collation string) *rest.TableSchema {
	if b.Schema == nil {
		return nil
	}
	schema := new(rest.TableSchema)
	for _, given := range b.Schema.Fields {
		field := &rest.TableFieldSchema{
			Name: given.Name, Type: given.Type, Mode: given.Mode, Precision: given.Precision, Scale: given.Scale,
		}
		switch existing := findField(old, given.Name); {
		case given.Collation != nil:
			field.Collation = *given.Collation
		case existing != nil:
			field.Collation = existing.Collation
		case given.Type == "STRING":
			field.Collation = collation
		}
		schema.Fields = append(schema.Fields, field)
	}
	return schema
}

func (s *Server) routes() http.Handler {
	mux := http.NewServeMux()
	route := func(method, path string, handle func(*Dataset, *http.Request, tableBody) (any, *refusal)) {
		mux.HandleFunc(method+" /bigquery/v2/projects/{project}/datasets/{dataset}"+path,
			func(w http.ResponseWriter, r *http.Request) {
				var body tableBody
				if err := json.NewDecoder(r.Body).Decode(&body); err != nil && method != http.MethodGet {
					http.Error(w, err.Error(), http.StatusBadRequest)
					return
				}
				s.mu.Lock()
				defer s.mu.Unlock()
				var answer any
				refused := notFound
				if d := s.datasets["projects/"+r.PathValue("project")+"/datasets/"+r.PathValue("dataset")]; d != nil {
					answer, refused = handle(d, r, body)
				}
				if refused != nil {
					w.WriteHeader(refused.code)
					answer = map[string]any{"error": map[string]any{
						"code":    refused.code,
						"message": refused.message,
						"errors":  []map[string]string{{"reason": refused.reason}},
					}}
				}
				_ = json.NewEncoder(w).Encode(answer) // the client may have gone
			})
	}
	route(http.MethodGet, "", func(d *Dataset, _ *http.Request, _ tableBody) (any, *refusal) { return d.defaults, nil })
	route(http.MethodGet, "/tables/{table}", (*Dataset).get)
	route(http.MethodPost, "/tables", (*Dataset).insert)
	route(http.MethodPatch, "/tables/{table}", (*Dataset).patch)
	route(http.MethodPost, "/tables/{table}", (*Dataset).permissions)
	return mux
}

func (d *Dataset) get(r *http.Request, _ tableBody) (any, *refusal) {
	if t := d.tables[r.PathValue("table")]; t != nil {
		return t.Table, nil
	}
	return nil, notFound
}

func (d *Dataset) permissions(r *http.Request, _ tableBody) (any, *refusal) {
	if name, ok := strings.CutSuffix(r.PathValue("table"), ":testIamPermissions"); !ok || d.tables[name] == nil {
		return nil, notFound
	}
	if d.faults.ReadOnly {
		return rest.TestIamPermissionsResponse{}, nil
	}
	return rest.TestIamPermissionsResponse{Permissions: []string{"bigquery.tables.updateData"}}, nil
}

func (d *Dataset) insert(_ *http.Request, body tableBody) (any, *refusal) {
	name := body.TableReference.TableId
	collation := *cmp.Or(body.DefaultCollation, &d.defaults.DefaultCollation)
	t := &table{unknown: d.faults.TableLag, Table: rest.Table{
		Type: "TABLE", Etag: "0", Schema: body.schema(nil, collation), Clustering: body.Clustering,
		Labels: body.Labels, DefaultCollation: collation, ExpirationTime: body.ExpirationTime,
		TableConstraints: body.TableConstraints, MaxStaleness: body.MaxStaleness,
	}}
	if t.ExpirationTime == 0 && d.defaults.DefaultTableExpirationMs > 0 {
		t.ExpirationTime = time.Now().UnixMilli() + d.defaults.DefaultTableExpirationMs
	}
	switch {
	case d.faults.ReadOnly:
		return nil, denied
	case !tableName.MatchString(name):
		return nil, invalid("Invalid table ID %q", name)
	case d.tables[name] != nil:
		return nil, &refusal{http.StatusConflict, "duplicate", "Already Exists"}
	case body.View != nil && (body.View.UseLegacySQL == nil || *body.View.UseLegacySQL):
		return nil, invalid("The view is not legacy SQL")
	case body.View != nil:
		t.Type, t.View = "VIEW", &rest.ViewDefinition{Query: body.View.Query}
	default:
		if refused := checkSchema(t.Schema, t.Clustering); refused != nil {
			return nil, refused
		}
		if refused := t.checkKey(); refused != nil {
			return nil, refused
		}
		t.visible = t.Schema.Fields
	}
	d.tables[name] = t
	return t.Table, nil
}

func checkSchema(schema *rest.TableSchema, clustering *rest.Clustering) *refusal {
	if schema == nil {
		return invalid("The table has no schema")
	}
	for i, field := range schema.Fields {
		if !columnName.MatchString(field.Name) || protoKinds[field.Type] == nil ||
			findField(schema.Fields[:i], field.Name) != nil {
			return invalid("Invalid or duplicate field %q of type %s", field.Name, field.Type)
		}
	}
	if clustering == nil {
		return nil
	}
	for i, name := range clustering.Fields {
		field := findField(schema.Fields, name)
		if i >= 4 || field == nil || field.Mode == "REPEATED" || field.Collation != "" ||
			slices.Contains([]string{"FLOAT", "BYTES", "JSON"}, field.Type) {
			return invalid("Field %q cannot be used for clustering", name)
		}
	}
	return nil
}

// patch adds labels and columns, or replaces a view's query.
func (d *Dataset) patch(r *http.Request, body tableBody) (any, *refusal) {
	t := d.tables[r.PathValue("table")]
	switch match := r.Header.Get("If-Match"); {
	case t == nil:
		return nil, notFound
	case d.faults.ReadOnly:
		return nil, denied
	case match != "" && match != t.Etag:
		return nil, &refusal{http.StatusPreconditionFailed, "conditionNotMet", "Precondition check failed"}
	case len(t.updates) >= maxUpdates && time.Since(t.updates[len(t.updates)-maxUpdates]) < updateWindow:
		return nil, &refusal{
			http.StatusForbidden,
			"rateLimitExceeded",
			"Exceeded rate limits: too many table update operations for this table",
		}
	}
	if body.Schema != nil && t.Schema != nil {
		schema := body.schema(t.Schema.Fields, t.DefaultCollation)
		if refused := checkExtension(t.Schema, schema); refused != nil {
			return nil, refused
		}
		t.Schema, t.lag = schema, d.faults.SchemaLag
	}
	if body.View != nil && t.View != nil {
		t.View = &rest.ViewDefinition{Query: body.View.Query}
	}
	labels := make(map[string]string)
	maps.Copy(labels, t.Labels)
	maps.Copy(labels, body.Labels)
	t.updates = append(t.updates, time.Now())
	t.Labels, t.Etag = labels, strconv.Itoa(len(t.updates))
	return t.Table, nil
}

// checkExtension allows only new columns, at the end and not as REQUIRED.
func checkExtension(before, after *rest.TableSchema) *refusal {
	old, fields := before.Fields, after.Fields
	same := func(a, b *rest.TableFieldSchema) bool {
		return a.Name == b.Name && a.Type == b.Type && a.Mode == b.Mode && a.Collation == b.Collation
	}
	if len(fields) < len(old) || !slices.EqualFunc(old, fields[:len(old)], same) ||
		slices.ContainsFunc(fields[len(old):], func(f *rest.TableFieldSchema) bool { return f.Mode == "REQUIRED" }) {
		return invalid("Provided Schema does not match Table")
	}
	return checkSchema(after, nil)
}

func findField(fields []*rest.TableFieldSchema, name string) *rest.TableFieldSchema {
	for _, field := range fields {
		if strings.EqualFold(field.Name, name) {
			return field
		}
	}
	return nil
}
