package install

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A bareHost has an empty cache, and only the programs that a test gives it.
type bareHost struct {
	host
	t    *testing.T
	home string
}

func newBareHost(t *testing.T) *bareHost {
	home := t.TempDir()
	t.Setenv("PATH", filepath.Join(home, "bin"))
	t.Setenv("HOME", home)
	t.Setenv("XDG_CACHE_HOME", home)
	return &bareHost{host: host{platform: "linux_amd64", notices: io.Discard}, t: t, home: home}
}

// program adds a script that records its call.
func (h *bareHost) program(name, script string) string {
	file := filepath.Join(h.home, "bin", name)
	require.NoError(h.t, os.MkdirAll(filepath.Dir(file), 0o755))
	require.NoError(h.t,
		os.WriteFile(file, []byte("#!/bin/sh\necho "+name+` "$@" >>"$HOME/calls"`+"\n"+script+"\n"), 0o755))
	return file
}

func (h *bareHost) calls() []string {
	calls, _ := os.ReadFile(filepath.Join(h.home, "calls"))
	return strings.FieldsFunc(string(calls), func(r rune) bool { return r == '\n' })
}

const condaInstalls = `/bin/mkdir -p "$5/bin" && echo conda >"$5/bin/temporal"`

// A mirror serves an archive whose files each hold their own name.
type mirror struct {
	archives  Archives
	body      atomic.Pointer[[]byte]
	downloads atomic.Int32
}

func newMirror(t *testing.T, names ...string) *mirror {
	var buffer bytes.Buffer
	zipped := gzip.NewWriter(&buffer)
	files := tar.NewWriter(zipped)
	for _, name := range names {
		require.NoError(t, files.WriteHeader(&tar.Header{Name: name, Size: int64(len(name))}))
		_, err := io.WriteString(files, name)
		require.NoError(t, err)
	}
	require.NoError(t, files.Close())
	require.NoError(t, zipped.Close())
	m, body := new(mirror), buffer.Bytes()
	m.body.Store(&body)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		m.downloads.Add(1)
		if body := m.body.Load(); body != nil {
			_, _ = w.Write(*body)
		} else {
			http.NotFound(w, r)
		}
	}))
	t.Cleanup(server.Close)
	m.archives = Archives{"linux_amd64": {server.URL, fmt.Sprintf("%x", sha256.Sum256(body))}}
	return m
}

func read(t *testing.T, file string) string {
	text, err := os.ReadFile(file)
	assert.NoError(t, err)
	return string(text)
}

func TestTemporalComesFromPathThenCondaThenItsMakers(t *testing.T) {
	for name, c := range map[string]struct {
		programs         map[string]string
		content          string
		calls, downloads int
	}{
		"PATH":         {map[string]string{"temporal": "own", "micromamba": condaInstalls}, "own", 0, 0},
		"micromamba":   {map[string]string{"micromamba": condaInstalls}, "conda", 1, 0},
		"broken conda": {map[string]string{"micromamba": condaInstalls + "; exit 1"}, "./temporal", 1, 1},
		"bare":         {nil, "./temporal", 0, 1},
	} {
		t.Run(name, func(t *testing.T) {
			h, m := newBareHost(t), newMirror(t, "LICENSE", "./temporal")
			for name, script := range c.programs {
				h.program(name, script)
			}
			var finders sync.WaitGroup
			for range 4 {
				finders.Go(func() {
					cli, err := h.temporal(t.Context(), m.archives)
					assert.NoError(t, err)
					assert.Contains(t, read(t, cli), c.content)
				})
			}
			finders.Wait()
			require.Len(t, h.calls(), c.calls, "one of the four installs it")
			require.EqualValues(t, c.downloads, m.downloads.Load())
			for _, call := range h.calls() {
				require.Regexp(t, `temporalio-cli\[version=[0-9.]+,sha256=[0-9a-f]{64}\]$`, call)
			}
		})
	}
}

func TestAMissingTemporalSaysWhatToInstall(t *testing.T) {
	h := newBareHost(t)
	h.program("micromamba", condaInstalls+"; echo the link broke; exit 1")
	for range 2 { // a half-done install is not taken for a finished one
		_, err := h.temporal(t.Context(), nil)
		require.ErrorContains(t, err, "brew install temporal")
		require.ErrorContains(t, err, "the link broke")
	}
}

func TestADownloadWithAnotherChecksumIsNotUnpacked(t *testing.T) {
	h, m := newBareHost(t), newMirror(t, "temporal")
	m.body.Store(newMirror(t, "other/temporal").body.Load())
	_, err := h.temporal(t.Context(), m.archives)
	require.ErrorContains(t, err, "should be "+m.archives["linux_amd64"].SHA256)
	left, err := filepath.Glob(filepath.Join(h.home, "tideline", "*", "*"))
	require.NoError(t, err)
	require.Empty(t, left)
}

func TestSpannerComesFromTheSDKThenTheArchiveThenDocker(t *testing.T) {
	h, m := newBareHost(t), newMirror(t, "bin/gateway_main", "bin/emulator_main")
	e := spanner
	e.Archives = m.archives
	find := func() string {
		program, err := h.spanner(t.Context(), e)
		require.NoError(t, err)
		return program
	}

	h.program("gcloud", "")
	h.program("docker", "echo no engine; exit 1")
	body := m.body.Swap(nil)
	for _, c := range []struct{ platform, cause string }{{"darwin_arm64", "darwin_arm64"}, {"linux_amd64", "404"}} {
		h.platform = c.platform
		_, err := h.spanner(t.Context(), e)
		for _, text := range []string{
			c.cause, "no engine", "docker pull", "gcloud components install cloud-spanner-emulator",
		} {
			require.ErrorContains(t, err, text)
		}
	}
	h.program("docker", "")
	require.Equal(t, SpannerImage, find())

	m.body.Store(body)
	require.Equal(t, "bin/emulator_main", read(t, find()))
	m.body.Store(nil)
	require.Equal(t, "bin/emulator_main", read(t, find()), "the download is kept")

	inSDK, err := filepath.EvalSymlinks(h.program("cloud_spanner_emulator/emulator_main", ""))
	require.NoError(t, err)
	require.Equal(t, inSDK, find())
}
