package worker

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"time"

	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/contrib/envconfig"

	"github.com/tideline-cdc/tideline/activities"
	"github.com/tideline-cdc/tideline/internal/config/secret"
)

const (
	// connectPatience is how long the worker waits for a Temporal server that is
	// starting at the same time.
	connectPatience = 10 * time.Second
	// apiKeyVariable names a file. The key is not among the secrets that a
	// pipeline can name, or a pipeline could send it to a webhook.
	apiKeyVariable = "TIDELINE_TEMPORAL_API_KEY_FILE"
)

// ClientOptions reads the settings that every Temporal client takes from the
// environment. An API key in a file is read for each call, so it can rotate.
func ClientOptions() (client.Options, error) {
	options, err := envconfig.LoadDefaultClientOptions()
	if err != nil {
		return options, fmt.Errorf("read Temporal's client settings: %w", err)
	}
	if file := os.Getenv(apiKeyVariable); file != "" {
		if _, err := secret.ReadFile(file); err != nil {
			return options, fmt.Errorf("%s: %w", apiKeyVariable, err)
		}
		options.Credentials = client.NewAPIKeyDynamicCredentials(func(context.Context) (string, error) {
			return secret.ReadFile(file)
		})
	}
	return options, nil
}

func connect(ctx context.Context, options client.Options) (client.Client, error) {
	dial := &options.ConnectionOptions.DialOptions
	*dial = append(slices.Clip(*dial), activities.DialOption())
	for deadline := time.Now().Add(connectPatience); ; time.Sleep(time.Second) {
		c, err := client.DialContext(ctx, options)
		if err == nil {
			return c, nil
		}
		if ctx.Err() != nil || time.Now().After(deadline) {
			return nil, fmt.Errorf(
				"cannot reach Temporal at %s; set TEMPORAL_ADDRESS, or run `temporal server start-dev`: %w",
				cmp.Or(options.HostPort, client.DefaultHostPort), err)
		}
	}
}
