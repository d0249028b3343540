package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/tideline-cdc/tideline/internal/local"
	"github.com/tideline-cdc/tideline/internal/schema"
)

// maxScriptBytes is Spanner's limit for the DDL of one schema change.
const maxScriptBytes = 10 << 20

const protocCommand = "`protoc --include_imports --descriptor_set_out=FILE`"

var emulatorDialects = map[string]schema.Dialect{
	"googlesql":  schema.GoogleSQL,
	"postgresql": schema.PostgreSQL,
}

// startEmulator makes the databases that the file names, and points this process at them.
func (f *foreground) startEmulator(ctx context.Context) error {
	dialect, known := emulatorDialects[strings.ToLower(f.dialect)]
	if !known {
		return failf(exitBadInput, "--dialect: %q is neither googlesql nor postgresql", f.dialect)
	}
	file, err := os.Open(f.schema)
	if err != nil {
		return failf(exitBadInput, "--emulator: %w", err)
	}
	defer file.Close()
	ddl, err := readScript(file)
	if err != nil {
		return failf(exitBadInput, "--emulator %s: %w", f.schema, err)
	}
	descriptors, err := readDescriptors(f.descriptors)
	if err != nil {
		return failf(exitBadInput, "--proto-descriptors: %w", err)
	}
	emulator, err := local.StartSpanner(ctx, local.SpannerOptions{})
	if err != nil {
		return err
	}
	f.keep(ctx, "the Spanner emulator", emulator.Server)
	f.endpoints.Emulator = emulator.Addr
	if err := os.Setenv("SPANNER_EMULATOR_HOST", emulator.Addr); err != nil {
		return err
	}
	source, err := emulator.NewDatabase(ctx, f.settings.Source.Database, dialect)
	if err != nil {
		return err
	}
	f.atEnd(source.Close)
	source.Descriptors = descriptors
	if err := f.createSchema(ctx, source, ddl); err != nil {
		return err
	}
	if sink := f.settings.Sink; sink.Type == "spanner" {
		replica, err := emulator.NewDatabase(ctx, sink.Database, dialect)
		if err != nil {
			return err
		}
		replica.Close()
	}
	if err := emulator.CreateInstance(ctx, f.settings.Metadata.Database); err != nil {
		return err
	}
	return f.serveSQL(source)
}

// readScript also takes UTF-16, which is what PowerShell makes of a command's output.
func readScript(from io.Reader) (string, error) {
	text := transform.NewReader(from, unicode.BOMOverride(transform.Nop))
	script, err := io.ReadAll(io.LimitReader(text, maxScriptBytes+1))
	if len(script) > maxScriptBytes {
		return "", fmt.Errorf("it is larger than the limit of %s", humanize.IBytes(maxScriptBytes))
	}
	return string(script), err
}

// readDescriptors returns nothing if there is no path.
func readDescriptors(path string) ([]byte, error) {
	if path == "" {
		return nil, nil
	}
	encoded, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var set descriptorpb.FileDescriptorSet
	if proto.Unmarshal(encoded, &set) != nil || len(set.GetFile()) == 0 {
		return nil, fmt.Errorf("%s holds no descriptors; write them with %s", path, protocCommand)
	}
	return encoded, nil
}

func (f *foreground) createSchema(ctx context.Context, source *local.Database, ddl string) error {
	stream := f.settings.Source.Stream
	statements, notes, err := source.Load(ctx, ddl, stream)
	for _, note := range notes {
		f.notef("%s, %s: %s", f.schema, listLines(note.Lines), note.Text)
	}
	switch {
	case errors.Is(err, local.ErrNoDescriptors):
		return failf(exitBadInput, "%s, %w.\nDump the schema again with gcloud's --include-proto-descriptors, "+
			"or give --proto-descriptors a file from %s.", f.schema, err, protocCommand)
	case err != nil:
		return failf(exitBadInput, "the emulator refuses %s, read as --dialect %s:\n%w", f.schema, f.dialect, err)
	case statements == 0:
		return failf(exitBadInput, "%s holds no statement; put your CREATE TABLE statements there", f.schema)
	}
	if found, err := source.HasStream(ctx, stream); err != nil || found {
		return err
	}
	create := "CREATE CHANGE STREAM " + stream + " FOR ALL" // a valid stream's name has nothing to escape
	f.notef("%s has no stream named %s, so this was added: %s", f.schema, stream, create)
	_, err = source.Execute(ctx, create)
	return err
}

func listLines(lines []int) string {
	lines = slices.Compact(lines)
	if len(lines) == 1 {
		return fmt.Sprint("line ", lines[0])
	}
	return fmt.Sprintf("line %d and %d more", lines[0], len(lines)-1)
}

// serveSQL lets a newcomer write and read rows with no Spanner client. Like the
// emulator itself, it is open to this machine.
func (f *foreground) serveSQL(source *local.Database) error {
	listener, err := net.Listen("tcp", net.JoinHostPort(local.Loopback, "0"))
	if err != nil {
		return err
	}
	var oneAtATime sync.Mutex // the emulator fails a client's concurrent transactions
	mux := http.NewServeMux()
	mux.HandleFunc("POST /sql", func(w http.ResponseWriter, r *http.Request) {
		script, err := readScript(r.Body)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		oneAtATime.Lock()
		defer oneAtATime.Unlock()
		result, err := source.Execute(r.Context(), script)
		answerSQL(w, result, err)
	})
	// Web pages in the user's browser can reach loopback too.
	server := &http.Server{Handler: http.NewCrossOriginProtection().Handler(mux), ReadHeaderTimeout: 5 * time.Second}
	go func() { _ = server.Serve(listener) }() // it ends only when it is closed
	f.atEnd(func() { _ = server.Close() })
	f.endpoints.SQL = "http://" + listener.Addr().String() + "/sql"
	return nil
}

// answerSQL sends rows as JSON Lines, with nothing else, so that a program can read them.
func answerSQL(w http.ResponseWriter, result local.Result, err error) {
	done := fmt.Sprintf("Ran %s, and changed %s.", quantity(result.Ran, "statement"), quantity(result.Changed, "row"))
	switch {
	case err != nil:
		http.Error(w, safeLines(err.Error())+"\n"+done, http.StatusBadRequest)
	case len(result.Rows) == 0:
		fmt.Fprintln(w, done)
	default:
		w.Header().Set("Content-Type", "application/jsonl")
		for _, row := range result.Rows {
			_ = writeJSON(w, row, false) // it fails only if the client has gone
		}
	}
}
