package secret

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func write(t *testing.T, path, content string) {
	t.Helper()
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
}

func requireValue(t *testing.T, want, name string) {
	t.Helper()
	value, err := Read(name)
	require.NoError(t, err)
	require.Equal(t, want, value)
}

func TestAFileIsReadAgainWhenKubernetesRotatesIt(t *testing.T) {
	dir := t.TempDir()
	t.Setenv(dirVariable, dir)
	require.NoError(t, os.Symlink("..data/db-password", filepath.Join(dir, "db-password")))
	for version, value := range map[string]string{"..1": " old ", "..2": "new"} {
		write(t, filepath.Join(dir, version, "db-password"), value+"\r\n")
		require.NoError(t, os.Symlink(version, filepath.Join(dir, "..next")))
		require.NoError(t, os.Rename(filepath.Join(dir, "..next"), filepath.Join(dir, "..data")))
		requireValue(t, value, "db-password")
	}
	t.Setenv("TIDELINE_SECRET_DB_PASSWORD", "variable")
	requireValue(t, "variable", "db-password")
}

func TestASecretThatCannotBeReadSaysWhyWithoutItsValue(t *testing.T) {
	root := t.TempDir()
	t.Setenv(dirVariable, filepath.Join(root, "secrets"))
	t.Setenv("OTHER", "hunter2")
	write(t, filepath.Join(root, "outside"), "hunter2")
	write(t, filepath.Join(root, "secrets", "empty"), "\n")
	write(t, filepath.Join(root, "secrets", "large"), strings.Repeat("hunter2", maxBytes))
	write(t, filepath.Join(root, "secrets", "folder", "inner"), "hunter2")
	for name, cause := range map[string]string{
		"other": `$TIDELINE_SECRETS_DIR/other, or set "TIDELINE_SECRET_OTHER"`,
		"empty": "is empty", "large": "64 KiB", "folder": "is a directory",
		"../outside": "name is", "folder/inner": "name is", "": "name is",
	} {
		value, err := Read(name)
		require.ErrorContains(t, err, cause, name)
		require.NotContains(t, value+err.Error(), "hunter2")
	}
}
