package run_test

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
)

func TestADumpWithRolesAndAProtoBundleRunsOnTheEmulator(t *testing.T) {
	t.Parallel()
	b := testbed.New(t, tideline.SequencingAuto)
	// As PowerShell saves it.
	dump, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(strings.Join([]string{
		"CREATE ROLE reader;",
		"CREATE PROTO BUNDLE (google.protobuf.Duration);",
		"CREATE TABLE notes (id UUID DEFAULT (NEW_UUID()), " +
			"note STRING(MAX), keep google.protobuf.Duration) PRIMARY KEY (id);",
		"GRANT SELECT ON TABLE notes TO ROLE reader;",
	}, "\r\n"))
	require.NoError(t, err)
	file := protodesc.ToFileDescriptorProto(durationpb.File_google_protobuf_duration_proto)
	descriptors, err := proto.Marshal(&descriptorpb.FileDescriptorSet{File: []*descriptorpb.FileDescriptorProto{file}})
	require.NoError(t, err)
	launch(b, nil, "init", "shop.yaml").exits(0, "tideline run")
	run := []string{"run", "shop.yaml", "--emulator", write(t, b.Dir, "schema.sql", dump)}

	launch(b, nil, run...).exits(2, "(?s)line 2: a proto bundle needs.*--proto-descriptors")
	launch(b, nil, append(run, "--proto-descriptors", "schema.sql")...).exits(2, "schema.sql holds no descriptors")
	c := launch(b, nil, append(run, "--proto-descriptors", write(t, b.Dir, "types.pb", string(descriptors)))...)

	c.says("(?s)line 1: skipped CREATE ROLE.*line 3: made UUID a string.*line 4: skipped GRANT")
	status, rows := answer(http.Post(c.says(`curl (\S+) -d`), "application/x-www-form-urlencoded", strings.NewReader(
		`INSERT INTO notes (note) VALUES ('a'), ('b\u009b'); SELECT note, keep FROM notes ORDER BY note`)))
	require.Equal(t, http.StatusOK, status, rows)
	require.Equal(t, `{"note":"a","keep":null}`+"\n"+`{"note":"b\u009b","keep":null}`+"\n", rows)
	b.Until("the change is in the file", func() bool {
		text, _ := os.ReadFile(filepath.Join(b.Dir, "changes.jsonl")) // the worker may be yet to create it
		return strings.Contains(string(text), `"note":"a"`)
	})
	c.interrupt()
	c.exits(0, "Stopped shop")
}
