// Package install finds the programs of the local servers, and puts the missing
// ones in the user's cache. Whatever it downloads is pinned by its checksum.
package install

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"time"

	"github.com/gofrs/flock"
)

// Platform is the OS_ARCH that this program runs on.
const Platform = runtime.GOOS + "_" + runtime.GOARCH

// A Way puts a program into an empty directory.
type Way func(dir string) error

type host struct {
	platform string
	// notices says why a start is about to take long.
	notices io.Writer
}

var thisHost = host{platform: Platform, notices: os.Stderr}

// Cached returns the path of a file in the named directory of the user's cache.
// Unless an earlier call finished, it tries each way until one works.
func Cached(ctx context.Context, name, file string, ways ...Way) (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, "tideline", name)
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return "", err
	}
	// Test packages run in parallel.
	lock := flock.New(dir + ".lock")
	if _, err := lock.TryLockContext(ctx, 25*time.Millisecond); err != nil {
		return "", err
	}
	defer lock.Close()

	file, marker := filepath.Join(dir, file), filepath.Join(dir, ".installed")
	if exists(marker) && exists(file) {
		return file, nil
	}
	var failures error
	for _, way := range ways {
		if err := errors.Join(os.RemoveAll(dir), os.Mkdir(dir, 0o755)); err != nil {
			return "", err
		}
		err := way(dir)
		if err == nil {
			_, err = os.Stat(file)
		}
		if err == nil {
			return file, os.WriteFile(marker, nil, 0o644)
		}
		failures = errors.Join(failures, err)
	}
	return "", errors.Join(failures, os.RemoveAll(dir))
}

func exists(file string) bool {
	_, err := os.Stat(file)
	return err == nil
}

// run quotes the output of a command that fails.
func run(ctx context.Context, program string, args ...string) error {
	if output, err := exec.CommandContext(ctx, program, args...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", program, err, output)
	}
	return nil
}
