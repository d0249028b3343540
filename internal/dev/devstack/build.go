package devstack

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/tideline-cdc/tideline/internal/local"
	"github.com/tideline-cdc/tideline/internal/local/install"
)

// A Release is the commit of a release, whose users today's code must not break.
type Release string

// The releases, oldest first.
const (
	FirstRelease  Release = "5b6b57b"
	SecondRelease Release = "ba82ea6"
)

// Build builds the main package at pkg, relative to the checkout, as output.
func Build(ctx context.Context, pkg, output string, tags ...string) error {
	root, err := CheckoutRoot()
	if err != nil {
		return err
	}
	return BuildIn(ctx, root, pkg, output, tags...)
}

// BuildIn is Build for the module at root.
func BuildIn(ctx context.Context, root, pkg, output string, tags ...string) error {
	output, err := filepath.Abs(output)
	if err != nil {
		return err
	}
	// Debugging information is most of a link's time; profiles and stacks need none.
	// A stamp of the commit would have the program linked again after each edit.
	return local.Run(ctx, Command{Path: "go", Dir: root, Args: []string{
		"build", "-ldflags=-w", "-buildvcs=false", "-tags=" + strings.Join(tags, ","), "-o", output, pkg,
	}})
}

// CheckoutRoot returns the root of the Tideline checkout that holds the
// working directory. It looks past nested modules, such as the tools.
func CheckoutRoot() (string, error) {
	dir, err := os.Getwd()
	if err != nil {
		return "", err
	}
	for ; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "tools", "temporal", "go.mod")); err == nil {
			return dir, nil
		}
	}
	return "", errors.New("the working directory is not in a Tideline checkout")
}

// Root returns a directory with the release's source, from git's history.
// It is always the same one, since Go's build cache goes by path.
func (r Release) Root(ctx context.Context) (string, error) {
	root, err := CheckoutRoot()
	if err != nil {
		return "", err
	}
	module, err := install.Cached(ctx, "release-"+string(r), "go.mod", func(dir string) error {
		archive := filepath.Join(dir, "source.tar")
		err := local.Run(ctx, Command{Path: "git", Args: []string{"archive", "-o", archive, string(r)}, Dir: root})
		if err != nil {
			return fmt.Errorf(
				"the release is not in this checkout's history; run `git fetch --unshallow`, or clone it: %w", err)
		}
		return local.Run(ctx, Command{Path: "tar", Args: []string{"-xf", archive}, Dir: dir})
	})
	return filepath.Dir(module), err
}
