package install

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path"
	"path/filepath"
)

// An Archive is a gzipped tar on the web.
type Archive struct{ URL, SHA256 string }

// Archives are by [Platform].
type Archives map[string]Archive

// download is the way that takes one file from this platform's archive, and
// stores it under the given path.
func (h host) download(ctx context.Context, from Archives, file string) Way {
	return func(dir string) error {
		a, ok := from[h.platform]
		if !ok {
			return fmt.Errorf("there is no download for %s", h.platform)
		}
		fmt.Fprintf(h.notices, "Installing %s, into %s\n", a.URL, dir)
		saved, err := os.CreateTemp(dir, "download-")
		if err != nil {
			return err
		}
		defer os.Remove(saved.Name())
		defer saved.Close()
		if err := a.fetch(ctx, saved); err != nil {
			return fmt.Errorf("download %s: %w", a.URL, err)
		}
		if _, err := saved.Seek(0, io.SeekStart); err != nil {
			return err
		}
		if err := extract(saved, filepath.Join(dir, file)); err != nil {
			return fmt.Errorf("unpack %s from %s: %w", path.Base(file), a.URL, err)
		}
		return nil
	}
}

func (a Archive) fetch(ctx context.Context, to io.Writer) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, a.URL, nil)
	if err != nil {
		return err
	}
	// The checksum is of the bytes as stored, so nothing may unzip them on the way.
	request.Header.Set("Accept-Encoding", "gzip")
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return errors.New(response.Status)
	}
	hash := sha256.New()
	if _, err := io.Copy(io.MultiWriter(to, hash), response.Body); err != nil {
		return err
	}
	if sum := hex.EncodeToString(hash.Sum(nil)); sum != a.SHA256 {
		return fmt.Errorf("its SHA-256 checksum is %s, and should be %s", sum, a.SHA256)
	}
	return nil
}

// extract writes the archive's file that has the target's base name.
func extract(zipped io.Reader, target string) error {
	unzipped, err := gzip.NewReader(zipped)
	if err != nil {
		return err
	}
	files := tar.NewReader(unzipped)
	for found := false; !found; {
		header, err := files.Next()
		if err != nil {
			return err
		}
		found = header.Typeflag == tar.TypeReg && path.Base(header.Name) == filepath.Base(target)
	}
	if err := os.MkdirAll(filepath.Dir(target), 0o755); err != nil {
		return err
	}
	out, err := os.OpenFile(target, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o755)
	if err != nil {
		return err
	}
	_, err = io.Copy(out, files)
	return errors.Join(err, out.Close())
}
