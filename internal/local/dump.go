package local

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/descriptorpb"
)

// This file loads the schema of a real database, which has much that the emulator lacks.

var (
	// printedDescriptors heads what `gcloud spanner databases ddl describe --include-proto-descriptors` adds.
	printedDescriptors = regexp.MustCompile(`(?m)^Proto Bundle Descriptors:`)
	// setDescriptors is how a script for the JDBC driver gives them.
	setDescriptors = regexp.MustCompile(`(?i)^SET\s+PROTO_DESCRIPTORS\s*=\s*'([^']*)'$`)
	// psqlCommand ends at its line, with no semicolon.
	psqlCommand = regexp.MustCompile(`^(\\[^\n]*\s*)+`)

	// foreign statements are not sent. They are for a client, or for a real instance.
	foreign = keywords(
		`START BATCH|RUN BATCH|BEGIN|START TRANSACTION|COMMIT|SET|SHOW|USE|ANALYZE|REINDEX|GRANT|REVOKE|` +
			`COMMENT ON|CREATE (?:DATABASE|EXTENSION)|(?:CREATE|ALTER|DROP) ` +
			`(?:ROLE|LOCALITY GROUP|PLACEMENT|STATISTICS)`)
	// rowless statements make nothing that holds rows, so a pipeline can do without them.
	rowless = keywords(`SELECT|ALTER DATABASE|(?:CREATE(?: OR REPLACE)?|ALTER|DROP)(?: UNIQUE)?(?: NULL_FILTERED)? ` +
		`(?:(?:SEARCH |VECTOR )?INDEX|VIEW|PROPERTY GRAPH|MODEL|FUNCTION|SCHEMA|SEQUENCE|CHANGE STREAM)`)
	// rowlessChange is an ALTER TABLE of that kind.
	rowlessChange = pattern(`^ALTER TABLE [\w.]+ (?:ALTER (?:COLUMN )?\w+ )?` +
		`(?:ADD (?:CONSTRAINT|FOREIGN KEY|CHECK)|DROP CONSTRAINT|` +
		`SET (?:OPTIONS|LOCALITY GROUP|COLUMNAR|INTERLEAVE)|OWNER TO)\b`)
)

// pattern compiles an expression that ignores case, and in which a space stands for any white space.
func pattern(expression string) *regexp.Regexp {
	return regexp.MustCompile(`(?is)` + strings.ReplaceAll(expression, " ", `\s+`))
}

func keywords(choices string) *regexp.Regexp { return pattern(`^(?:` + choices + `)\b`) }

// A Note says how the emulator's schema differs from the file's.
type Note struct {
	Text string
	// Lines are where the statements start that it is true of.
	Lines []int
}

// A loader loads one file.
type loader struct {
	*Database
	// needed matches the statements of the pipeline's stream, which cannot be skipped.
	needed *regexp.Regexp
	notes  []Note
}

// Load runs a schema file, for a pipeline that reads the given stream. Of what the emulator
// refuses, it skips a statement that holds no rows, and simplifies a table. It returns how
// many statements the file has, and a note for each difference.
func (d *Database) Load(ctx context.Context, script, stream string) (int, []Note, error) {
	if !strings.Contains(script, "\n") { // or a comment would run to the file's end
		script = strings.ReplaceAll(script, "\r", "\n")
	}
	if at := printedDescriptors.FindStringIndex(script); at != nil {
		if err := d.takePrintedDescriptors(script[at[1]:]); err != nil {
			return 0, nil, fmt.Errorf("the descriptors at the file's end: %w", err)
		}
		script = script[:at[0]]
	}
	needed := pattern(`^\w+ CHANGE STREAM (?:IF NOT EXISTS )?\W?` + regexp.QuoteMeta(stream) + `\b`)
	l := &loader{Database: d, needed: needed}
	all := statements(script, d.dialect)
	for _, s := range all {
		if commands := psqlCommand.FindString(s.sql); commands != "" {
			l.note(s, "skipped a command of psql")
			s = statement{s.sql[len(commands):], s.line + strings.Count(commands, "\n")}
		}
		if err := l.load(ctx, s); err != nil {
			return len(all), l.notes, fmt.Errorf("line %d: %w", s.line, err)
		}
	}
	return len(all), l.notes, nil
}

// takePrintedDescriptors leaves descriptors that the user has given as they are.
func (d *Database) takePrintedDescriptors(text string) (err error) {
	if len(d.Descriptors) > 0 {
		return nil
	}
	var files descriptorpb.FileDescriptorSet
	text = strings.TrimRight(text, "; \t\r\n")
	if err := (prototext.UnmarshalOptions{DiscardUnknown: true}).Unmarshal([]byte(text), &files); err != nil {
		return err
	}
	d.Descriptors, err = proto.Marshal(&files)
	return err
}

func (l *loader) load(ctx context.Context, s statement) (err error) {
	if s.sql == "" {
		return nil
	}
	if set := setDescriptors.FindStringSubmatch(s.sql); set != nil {
		l.Descriptors, err = base64.StdEncoding.DecodeString(set[1])
		return err
	}
	if kind := foreign.FindString(s.sql); kind != "" {
		l.note(s, "skipped "+upper(kind)+", which the emulator has no use for")
		return nil
	}
	_, refusal := l.run(ctx, s.sql)
	if refusal == nil || errors.Is(refusal, ErrNoDescriptors) {
		return refusal
	}
	err = l.loadSimplified(ctx, s, refusal)
	kind := l.skippable(s)
	if err == nil || kind == "" || ctx.Err() != nil {
		return err
	}
	reason, _, _ := strings.Cut(refusal.Error(), "\n")
	l.note(s, "skipped "+kind+", which the emulator refuses: "+reason)
	return nil
}

// loadSimplified takes one thing after another out of a refused statement, until the emulator
// takes it. If nothing more can go, it returns the last refusal.
func (l *loader) loadSimplified(ctx context.Context, s statement, refusal error) error {
	var changes []string
	for sql := s.sql; refusal != nil; {
		simpler, change := simplify(sql, l.dialect, refusal.Error())
		if simpler == sql {
			return refusal
		}
		sql, changes = simpler, append(changes, change)
		_, refusal = l.run(ctx, sql)
	}
	for _, change := range changes {
		l.note(s, change)
	}
	return nil
}

// skippable returns the kind of a statement that the pipeline can do without, and else "".
func (l *loader) skippable(s statement) string {
	switch {
	case l.needed.MatchString(s.sql):
		return ""
	case rowlessChange.MatchString(blank(s.sql, l.dialect)):
		return "ALTER TABLE"
	default:
		return upper(rowless.FindString(s.sql))
	}
}

func (l *loader) note(s statement, text string) {
	i := slices.IndexFunc(l.notes, func(n Note) bool { return n.Text == text })
	if i < 0 {
		i = len(l.notes)
		l.notes = append(l.notes, Note{Text: text})
	}
	l.notes[i].Lines = append(l.notes[i].Lines, s.line)
}

func upper(words string) string { return strings.ToUpper(strings.Join(strings.Fields(words), " ")) }
