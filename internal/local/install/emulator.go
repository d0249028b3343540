package install

import (
	"context"
	"fmt"
	"os/exec"
	"path"
	"path/filepath"
)

// SDKComponents starts the URL of each archive of the Google Cloud SDK.
const SDKComponents = "https://dl.google.com/dl/cloudsdk/channels/rapid/components/google-cloud-sdk-"

// An Emulator is a component of the Google Cloud SDK.
type Emulator struct {
	Component, Version string
	// Pattern matches its file under the SDK's root, whatever the version.
	Pattern string
	// File is its name in the archives.
	File string
	// Archives have the checksums of the SDK's list of components.
	Archives Archives
}

// Find returns the path of the emulator's file. It prefers an installed SDK to a download.
func (e Emulator) Find(ctx context.Context) (string, error) { return thisHost.find(ctx, e) }

func (h host) find(ctx context.Context, e Emulator) (string, error) {
	if gcloud, err := exec.LookPath("gcloud"); err == nil {
		gcloud, err = filepath.EvalSymlinks(gcloud)
		if err != nil {
			return "", err
		}
		if found, _ := filepath.Glob(filepath.Join(filepath.Dir(filepath.Dir(gcloud)), e.Pattern)); len(found) > 0 {
			return found[len(found)-1], nil
		}
	}
	file, err := Cached(ctx, e.Component+"-"+e.Version, e.File, h.download(ctx, e.Archives, e.File))
	if err != nil {
		return "", fmt.Errorf(
			"install the Google Cloud SDK and run `gcloud components install %s`, as %s is missing\n%w",
			e.Component, path.Base(e.Pattern), err)
	}
	return file, nil
}
