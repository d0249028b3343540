package testbed

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/stretchr/testify/require"
)

// Tideline runs the tideline command in the bed's directory, and returns its
// standard output. If it exits with another code than 0, the error wraps an
// [exec.ExitError] and quotes all that it printed.
func (b *Bed) Tideline(args ...string) ([]byte, error) { return b.TidelineWith(nil, args...) }

// TidelineWith is Tideline with further environment variables.
func (b *Bed) TidelineWith(env []string, args ...string) ([]byte, error) {
	path, err := Binary(context.Background(), "./starter")
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), Patience) // cleanups run it too
	defer cancel()
	var stderr strings.Builder
	command := exec.CommandContext(ctx, path, args...)
	command.Dir = b.Dir
	command.Env = slices.Concat(os.Environ(), b.Env(), env)
	command.Stderr = &stderr
	stdout, err := command.Output()
	if err != nil {
		err = fmt.Errorf("tideline %s: %w\n%s%s", strings.Join(args, " "), err, stdout, &stderr)
	}
	return stdout, err
}

// File saves the present Settings under the pipeline's name, and returns the file's path.
func (b *Bed) File() string {
	b.T.Helper()
	data, err := json.Marshal(b.Settings)
	require.NoError(b.T, err)
	path := filepath.Join(b.Dir, b.Name+".json")
	require.NoError(b.T, os.WriteFile(path, data, 0o600))
	return path
}
