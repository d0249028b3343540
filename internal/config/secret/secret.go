// Package secret reads the secrets that a pipeline names. Nothing is cached: a
// caller that reads for each connection or request follows a rotation. No error
// holds a secret's value.
package secret

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/dustin/go-humanize"
)

const (
	// Prefix starts the only variables that a pipeline can name, so that it
	// cannot read the rest of a worker's environment.
	Prefix = "TIDELINE_SECRET_"
	// dirVariable lacks the prefix, or it would be a secret itself.
	dirVariable = "TIDELINE_SECRETS_DIR"
	// maxBytes is the limit of Google's Secret Manager.
	maxBytes = 64 << 10
)

// A name has no dot or slash, so it stays in the directory, and clear of the
// ..data entries of a Kubernetes volume.
var validName = regexp.MustCompile(`^[A-Za-z0-9_-]+$`)

// Read returns the value of the variable TIDELINE_SECRET_NAME, or else the
// content of the file with that name in TIDELINE_SECRETS_DIR.
func Read(name string) (string, error) {
	if !validName.MatchString(name) {
		return "", errors.New("a secret's name is letters, digits, dashes and underscores")
	}
	variable := Prefix + strings.ToUpper(strings.ReplaceAll(name, "-", "_"))
	if value := os.Getenv(variable); value != "" {
		return value, nil
	}
	if dir := os.Getenv(dirVariable); dir != "" {
		value, err := ReadFile(filepath.Join(dir, name))
		if err == nil {
			return value, nil
		} else if !errors.Is(err, fs.ErrNotExist) {
			return "", fmt.Errorf("secret %q: %w", name, err)
		}
	}
	return "", fmt.Errorf("secret %q is not set; put it in the file $%s/%[1]s, "+
		"or set %[3]q in the worker's environment", name, dirVariable, variable)
}

// ReadFile returns a file's content, without the line end that editors add. It
// decodes nothing, since a key may be any bytes.
func ReadFile(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, maxBytes+1))
	value := strings.TrimRight(string(content), "\r\n")
	switch {
	case err != nil:
		return "", err
	case len(content) > maxBytes:
		return "", fmt.Errorf("%s is larger than the limit of %s", path, humanize.IBytes(maxBytes))
	case value == "":
		return "", fmt.Errorf("%s is empty", path)
	}
	return value, nil
}
