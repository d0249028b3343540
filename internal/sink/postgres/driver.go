package postgres

import (
	"net/url"
	"regexp"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// Driver describes the sink of type postgres.
var Driver = sink.Driver{
	Type: "postgres",
	Fields: []string{
		"url", "passwordSecret", "rename", "naming", "softDelete", "fixedSchema", "allowConstraints", "allowTriggers",
	},
	Validate: func(p sink.Problems, s tideline.SinkConfig) {
		checkURL(p, s.URL)
		p.SecretName("sink.passwordSecret", s.PasswordSecret)
	},
	Destination: func(s tideline.SinkConfig) string { return "postgres " + Destination(s.URL) },
	Open:        sink.Opener(Open),
	Replica:     true,
	Secrets:     func(s tideline.SinkConfig) []string { return []string{s.PasswordSecret} },
}

// inlinePassword also finds one whose / or # would make it parse as a path.
var inlinePassword = regexp.MustCompile(`^[^/]*//[^@?]*:[^@?]*@`)

func checkURL(p sink.Problems, text string) {
	const useSecret = "a password here would be stored in Temporal; remove it, and name a secret in sink.passwordSecret"
	if inlinePassword.MatchString(text) {
		p.Fail("sink.url", useSecret)
		return
	}
	u, err := url.Parse(text)
	var query url.Values
	if err == nil {
		query, err = url.ParseQuery(u.RawQuery)
	}
	if err != nil || !strings.HasPrefix(text, "postgres://") && !strings.HasPrefix(text, "postgresql://") {
		p.Fail("sink.url", "want a URL such as postgres://user@host:5432/database")
		return
	}
	_, hasPassword := u.User.Password()
	for name := range query {
		hasPassword = hasPassword || strings.Contains(strings.ToLower(name), "password")
	}
	if hasPassword {
		p.Fail("sink.url", useSecret)
	}
	if query.Has("passfile") || query.Has("servicefile") {
		p.Fail("sink.url",
			"a pipeline may not read passwords from the worker's files; name a secret in sink.passwordSecret")
	}
}
