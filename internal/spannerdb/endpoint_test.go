package spannerdb

import (
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/api/option"
)

func TestAnEndpointIsAHostWithOrWithoutAPort(t *testing.T) {
	for endpoint, want := range map[string]string{
		"spanner.region.example":  "spanner.region.example:443",
		"spanner-psc.example:444": "spanner-psc.example:444",
		"127.0.0.1":               "127.0.0.1:443",
		"[::1]:9010":              "[::1]:9010",
		"::1":                     "[::1]:443",
	} {
		got, err := parseEndpoint(endpoint)
		require.NoError(t, err, endpoint)
		require.Equal(t, want, got)
	}
}

func TestABadEndpointIsRefusedWithItsCause(t *testing.T) {
	t.Setenv(emulatorVariable, "")
	for endpoint, cause := range map[string]string{
		"https://spanner.example/": "no scheme or path",
		"spanner.example/v1":       "no scheme or path",
		"me:hunter2@host:443":      "no valid host",
		":443":                     "no valid host",
		"two words":                "no valid host",
		"host:":                    "no valid port",
		"host:0":                   "no valid port",
		"host:65536":               "no valid port",
	} {
		t.Setenv(EndpointVariable, endpoint)
		_, err := ClientOptions()
		require.ErrorContains(t, err, cause, endpoint)
		require.NotContains(t, err.Error(), "hunter2")
		require.Equal(t, err, SetEndpoint(endpoint))
	}
}

func TestAnEndpointNeverOverridesTheEmulator(t *testing.T) {
	t.Setenv(emulatorVariable, "http://127.0.0.1:9010")
	t.Setenv(EndpointVariable, "127.0.0.1:9011")
	require.ErrorContains(t, SetEndpoint("127.0.0.1:9011"), "unset one")
	options, err := ClientOptions()
	require.NoError(t, err)
	require.Contains(t, options, option.WithEndpoint("passthrough:///127.0.0.1:9010"))
	require.NotContains(t, options, option.WithEndpoint("127.0.0.1:9011"))
}
