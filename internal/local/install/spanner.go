package install

import (
	"context"
	"errors"
	"fmt"
)

const (
	// The Spanner emulator's version is the one whose quirks the reader allows for.
	spannerVersion = "1.5.28"
	// SpannerImage runs the Spanner emulator where its program does not.
	SpannerImage = "gcr.io/cloud-spanner-emulator/emulator:" + spannerVersion
)

var spanner = Emulator{
	Component: "cloud-spanner-emulator",
	Version:   spannerVersion,
	Pattern:   "bin/cloud_spanner_emulator/emulator_main",
	File:      "emulator_main",
	Archives: Archives{"linux_amd64": {
		URL:    SDKComponents + "cloud-spanner-emulator-linux-x86_64-20250103155615.tar.gz",
		SHA256: "5a6d5859f2948814101677a3e2b2105bf58629e3f75eb3fc8402dc17ca5049f2",
	}},
}

// Spanner returns the path of the Spanner emulator's program, or SpannerImage.
func Spanner(ctx context.Context) (string, error) { return thisHost.spanner(ctx, spanner) }

func (h host) spanner(ctx context.Context, e Emulator) (string, error) {
	program, err := h.find(ctx, e)
	if err == nil {
		return program, nil
	}
	// A tag is no checksum, so pulling the image is left to the user.
	if dockerErr := run(ctx, "docker", "image", "inspect", SpannerImage); dockerErr != nil {
		return "", fmt.Errorf("with Docker, run `docker pull %s`; otherwise %w",
			SpannerImage, errors.Join(err, dockerErr))
	}
	return SpannerImage, nil
}
