package install

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
)

const (
	temporalVersion = "1.7.0"
	// TemporalFile is where a Way puts the Temporal CLI in its directory.
	TemporalFile = "bin/temporal"
	// temporalPackage is conda-forge's build for linux_amd64.
	temporalPackage = "temporalio-cli[version=" + temporalVersion +
		",sha256=e9f74c86435a94c29c3dd4118c68743d0e6ab871fb58a1413899a79a3b97eb72]"

	temporalReleases = "https://github.com/temporalio/cli/releases/download/v" +
		temporalVersion + "/temporal_cli_" + temporalVersion
)

var temporalArchives = Archives{
	"linux_amd64": {
		URL:    temporalReleases + "_linux_amd64.tar.gz",
		SHA256: "8b5de72e622f4ae062d0d5d948ca398de6212d63b2f25766a1cb810a3dc2d0ed",
	},
	"linux_arm64": {
		URL:    temporalReleases + "_linux_arm64.tar.gz",
		SHA256: "f78d8cf0353b4e04c9024f11e66eaba372f07efe9956de0f41cf03bd31c302f3",
	},
	"darwin_amd64": {
		URL:    temporalReleases + "_darwin_amd64.tar.gz",
		SHA256: "a289156e464bdbb667a125b5e94abeab98a74814771ea4828731970cab4e907c",
	},
	"darwin_arm64": {
		URL:    temporalReleases + "_darwin_arm64.tar.gz",
		SHA256: "88a59ea7b1a51309a873e2a914360865123d5b36528d55f8d7c34c6d79007fda",
	},
}

// Temporal returns the path of the Temporal CLI: the one on PATH, or else
// conda-forge's if there is micromamba, or its makers', or one from further ways.
func Temporal(ctx context.Context, further ...Way) (string, error) {
	return thisHost.temporal(ctx, temporalArchives, further...)
}

func (h host) temporal(ctx context.Context, from Archives, further ...Way) (string, error) {
	if cli, err := exec.LookPath("temporal"); err == nil {
		return cli, nil
	}
	ways := append([]Way{h.fromConda(ctx), h.download(ctx, from, TemporalFile)}, further...)
	cli, err := Cached(ctx, "temporal-"+temporalVersion, TemporalFile, ways...)
	if err != nil {
		return "", fmt.Errorf("no Temporal CLI: run `brew install temporal`, or put the program from "+
			"https://github.com/temporalio/cli/releases on PATH\n%w", err)
	}
	return cli, nil
}

func (h host) fromConda(ctx context.Context) Way {
	return func(dir string) error {
		if _, err := exec.LookPath("micromamba"); err != nil || h.platform != "linux_amd64" {
			return errors.New("conda-forge's build needs micromamba, on linux_amd64")
		}
		fmt.Fprintf(h.notices, "Installing the Temporal CLI from conda-forge, into %s\n", dir)
		// micromamba wants to make the directory itself.
		if err := os.Remove(dir); err != nil {
			return err
		}
		return run(ctx, "micromamba", "create", "-y", "-q", "-p", dir,
			"--override-channels", "-c", "conda-forge", "--no-deps", temporalPackage)
	}
}
