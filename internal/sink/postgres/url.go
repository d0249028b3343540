package postgres

import (
	"cmp"
	"net/url"
	"strings"

	"github.com/tideline-cdc/tideline/internal/sink"
)

const defaultPort = "5432"

func parseURL(text string) (*url.URL, error) {
	address, err := url.Parse(text)
	// The parser's error would quote the URL, and so any password in it.
	if err != nil || address.Scheme != "postgres" && address.Scheme != "postgresql" {
		return nil, sink.NeedsOperator(nil, "sink.url must have the form postgres://USER@HOST:PORT/DATABASE")
	}
	query := address.Query()
	if _, has := address.User.Password(); has || query.Has("password") || query.Has("sslpassword") {
		return nil, sink.NeedsOperator(nil,
			"sink.url holds a password, which Temporal would store; use sink.passwordSecret")
	}
	for _, name := range []string{"passfile", "servicefile", "service"} {
		if query.Has(name) {
			return nil, sink.NeedsOperator(nil, "sink.url may not set %s, "+
				"which reads credentials from the worker's files; use sink.passwordSecret", name)
		}
	}
	return address, nil
}

// Destination returns the server, database and search path of a URL, without
// the user or any other parameter. It returns "" for a malformed URL.
func Destination(text string) string {
	address, err := url.Parse(text)
	if err != nil {
		return ""
	}
	query := address.Query()
	host := cmp.Or(query.Get("host"), strings.ToLower(address.Hostname()))
	port := cmp.Or(query.Get("port"), address.Port(), defaultPort)
	name := cmp.Or(query.Get("dbname"), query.Get("database"),
		strings.TrimPrefix(address.Path, "/"), address.User.Username())
	destination := host + ":" + port + "/" + name
	if path := query.Get("search_path"); path != "" {
		destination += "?search_path=" + path
	}
	return destination
}
