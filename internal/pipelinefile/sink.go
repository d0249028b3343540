package pipelinefile

import (
	"fmt"
	"maps"
	"net/url"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/tideline-cdc/tideline"
)

// SinkTypes are the built-in sinks. Any other type may be a user's own.
var SinkTypes = []string{"jsonl", "webhook", "spanner", "postgres", "bigtable", "firestore", "pubsub"}

// sinkFields are the fields of each built-in type, besides type and timeout.
var sinkFields = map[string][]string{
	"jsonl":     {"path"},
	"webhook":   {"url", "signingSecret", "headers", "secretHeaders"},
	"spanner":   {"database", "rename", "fixedSchema", "allowConstraints"},
	"postgres":  {"url", "passwordSecret", "rename", "fixedSchema", "allowConstraints"},
	"bigtable":  {"table", "appProfile", "rename", "fixedSchema"},
	"firestore": {"database", "rename"},
	"pubsub":    {"topic", "endpoint", "orderingKeys"},
}

var (
	sinkType = newFormat(`[A-Za-z][A-Za-z0-9._-]{0,63}`,
		"one of "+strings.Join(SinkTypes, ", ")+", or the name of a sink of your own")
	secretName = newFormat(`[A-Za-z0-9][A-Za-z0-9_-]{0,63}`,
		"a secret's name, not its value: the name my-key stands for TIDELINE_SECRET_MY_KEY on the worker")
	firestoreDatabase = newFormat(projectPattern+`/databases/(\(default\)|[a-z][a-z0-9-]{0,62})`,
		"projects/PROJECT/databases/DATABASE, where DATABASE may be (default)")
	bigtableTable = newFormat(instancePattern+`/tables/\w[\w.-]{0,49}`, "projects/PROJECT/instances/INSTANCE/tables/TABLE")
	appProfile    = newFormat(`\w[\w.-]{0,49}`, "the ID of a Bigtable app profile")
	pubsubTopic   = newFormat(projectPattern+`/topics/[A-Za-z][\w.~+%-]{0,254}`, "projects/PROJECT/topics/TOPIC")
	endpoint      = newFormat(`[A-Za-z0-9][A-Za-z0-9.-]*(:\d{1,5})?`, "a host and port, such as us-east1-pubsub.googleapis.com:443")

	// inlinePassword also finds one whose / or # would make it parse as a path.
	inlinePassword   = regexp.MustCompile(`^[^/]*//[^@?]*:[^@?]*@`)
	credentialHeader = regexp.MustCompile(`(?i)authorization|cookie|secret|password|credential|api-?key|(^|-)(token|auth)$`)
	// reservedHeader is set by the sink or by HTTP itself.
	reservedHeader = regexp.MustCompile(`(?i)^(host|connection|upgrade|te|trailer|transfer-encoding|content-(length|encoding)|webhook-(id|timestamp|signature))$`)
)

func (r *reader) completeSink(s *tideline.SinkConfig) {
	if builtIn, ok := match(s.Type, SinkTypes); ok {
		s.Type = builtIn
	}
	if r.required("sink.type", s.Type, sinkType); !sinkType.pattern.MatchString(s.Type) {
		return
	}
	r.completeDuration("sink.timeout", &s.Timeout, timeoutSpan)
	r.checkFieldsApply(s)
	switch s.Type {
	case "jsonl":
		r.checkPath(s.Path)
	case "webhook":
		r.checkWebhookURL(s.URL)
		r.checkSecretName("sink.signingSecret", s.SigningSecret)
		r.checkHeaders(s)
	case "spanner":
		r.required("sink.database", s.Database, spannerDatabase)
	case "postgres":
		r.checkPostgresURL(s.URL)
		r.checkSecretName("sink.passwordSecret", s.PasswordSecret)
	case "bigtable":
		r.required("sink.table", s.Table, bigtableTable)
		r.optional("sink.appProfile", s.AppProfile, appProfile)
	case "firestore":
		r.required("sink.database", s.Database, firestoreDatabase)
	case "pubsub":
		r.required("sink.topic", s.Topic, pubsubTopic)
		r.optional("sink.endpoint", s.Endpoint, endpoint)
	}
	r.checkRenames(s.Rename)
}

func (r *reader) checkFieldsApply(s *tideline.SinkConfig) {
	own, builtIn := sinkFields[s.Type]
	advice := ""
	if !builtIn {
		own = []string{"options"}
		if nearest, ok := Nearest(s.Type, SinkTypes); ok {
			advice = fmt.Sprintf("; did you mean the type %q?", nearest)
		} else {
			advice = "; the built-in types are " + strings.Join(SinkTypes, ", ")
		}
	}
	own = append([]string{"timeout"}, own...)
	config := reflect.ValueOf(*s)
	for i, name := range fieldNames(config.Type()) {
		if name != "type" && !config.Field(i).IsZero() && !slices.Contains(own, name) {
			r.fail("sink."+name, "does not apply to a sink of type %s, which takes %s%s", s.Type, strings.Join(own, ", "), advice)
		}
	}
}

// checkPath leaves an absolute path to the worker, which knows its own root.
func (r *reader) checkPath(path string) {
	switch {
	case path == "":
		r.fail("sink.path", "missing; want a file name such as changes.jsonl")
	case !filepath.IsAbs(path) && !filepath.IsLocal(path):
		r.fail("sink.path", "the file must stay under the worker's TIDELINE_FILE_ROOT; set that instead of using ..")
	case strings.HasSuffix(path, "/") || filepath.Clean(path) == ".":
		r.fail("sink.path", "want a file, not a directory")
	case strings.HasPrefix(path, "~/"):
		r.fail("sink.path", "~ is not expanded; give a path under the worker's TIDELINE_FILE_ROOT")
	}
}

func (r *reader) checkWebhookURL(text string) {
	u, err := url.Parse(text)
	switch {
	case err == nil && u.User != nil:
		r.fail("sink.url", "a user and password here would be stored in Temporal; send an Authorization header with sink.secretHeaders")
	case err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "":
		r.fail("sink.url", "want a URL such as https://example.com/changes")
	case u.Port() != "":
		if _, err := strconv.ParseUint(u.Port(), 10, 16); err != nil {
			r.fail("sink.url", "the port is above 65535")
		}
	}
}

func (r *reader) checkPostgresURL(text string) {
	const useSecret = "a password here would be stored in Temporal; remove it, and name a secret in sink.passwordSecret"
	if inlinePassword.MatchString(text) {
		r.fail("sink.url", useSecret)
		return
	}
	u, err := url.Parse(text)
	var query url.Values
	if err == nil {
		query, err = url.ParseQuery(u.RawQuery)
	}
	if err != nil || !strings.HasPrefix(text, "postgres://") && !strings.HasPrefix(text, "postgresql://") {
		r.fail("sink.url", "want a URL such as postgres://user@host:5432/database")
		return
	}
	_, hasPassword := u.User.Password()
	for name := range query {
		hasPassword = hasPassword || strings.Contains(strings.ToLower(name), "password")
	}
	if hasPassword {
		r.fail("sink.url", useSecret)
	}
	if query.Has("passfile") || query.Has("servicefile") {
		r.fail("sink.url", "a pipeline may not read passwords from the worker's files; name a secret in sink.passwordSecret")
	}
}

func (r *reader) checkSecretName(field, name string) {
	if strings.HasPrefix(name, "whsec_") || strings.HasPrefix(strings.ToUpper(name), "TIDELINE_SECRET_") {
		r.fail(field, "want %s", secretName.want)
		return
	}
	r.optional(field, name, secretName)
}

func (r *reader) checkHeaders(s *tideline.SinkConfig) {
	plain := map[string]bool{}
	for _, name := range slices.Sorted(maps.Keys(s.Headers)) {
		field := entryField("sink.headers", name)
		plain[strings.ToLower(name)] = true
		r.checkHeader(field, name, s.Headers[name])
		if credentialHeader.MatchString(name) {
			r.fail(field, "its value would be stored in Temporal; move it to sink.secretHeaders, and give a secret's name")
		}
	}
	for _, name := range slices.Sorted(maps.Keys(s.SecretHeaders)) {
		field := entryField("sink.secretHeaders", name)
		r.checkHeader(field, name, s.SecretHeaders[name])
		r.checkSecretName(field, s.SecretHeaders[name])
		if plain[strings.ToLower(name)] {
			r.fail(field, "this header is in sink.headers too")
		}
	}
}

// checkHeader need not look for line breaks: no value may hold a control character.
func (r *reader) checkHeader(field, name, value string) {
	switch {
	case !httpguts.ValidHeaderFieldName(name):
		r.fail(field, "not a header's name; use letters, digits and dashes")
	case reservedHeader.MatchString(name):
		r.fail(field, "Tideline sets this header itself")
	case value == "":
		r.fail(field, "the value is missing")
	}
}

func (r *reader) checkRenames(rename map[string]string) {
	sources := map[string]string{}
	for _, table := range slices.Sorted(maps.Keys(rename)) {
		field, target := entryField("sink.rename", table), strings.ToLower(rename[table])
		r.required(field, table, objectName)
		if target == "" {
			r.fail(field, "the new name is missing")
		} else if other, taken := sources[target]; taken {
			r.fail(field, "%s has the same new name, so their rows would overwrite each other", other)
		}
		sources[target] = field
	}
}
