package spannerdb

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"regexp"
	"strconv"
	"strings"

	"google.golang.org/api/option"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/tideline-cdc/tideline/internal/version"
)

const (
	// EndpointVariable names a regional or private endpoint of Spanner. A pipeline
	// cannot name one, or whoever starts it could have the worker's token sent there.
	EndpointVariable = "TIDELINE_SPANNER_ENDPOINT"
	// EndpointUsage is the help of the flag that stands for EndpointVariable.
	EndpointUsage = "Spanner's regional or private endpoint, as host or host:port (" + EndpointVariable + ")"

	emulatorVariable = "SPANNER_EMULATOR_HOST"
)

var (
	hostName = regexp.MustCompile(`^[\w-]+(\.[\w-]+)*\.?$`)
	// emulatorScheme is what Google's clients allow in front of the emulator's address.
	emulatorScheme = regexp.MustCompile(`^(https?://|passthrough:///)`)
)

// OnEmulator reports whether this process's clients go to SPANNER_EMULATOR_HOST.
func OnEmulator() bool { return os.Getenv(emulatorVariable) != "" }

// SetEndpoint checks an endpoint, and has every client that this process opens
// from now on use it. The empty one is Google's global endpoint.
func SetEndpoint(endpoint string) error {
	if endpoint != "" {
		if _, err := parseEndpoint(endpoint); err != nil {
			return err
		}
		if OnEmulator() {
			return fmt.Errorf("both a Spanner endpoint (--spanner-endpoint, %s) and %s are set; unset one",
				EndpointVariable, emulatorVariable)
		}
	}
	return os.Setenv(EndpointVariable, endpoint)
}

// ClientOptions say where Spanner is and who calls. Every client of Spanner is made with them.
func ClientOptions() ([]option.ClientOption, error) {
	options := []option.ClientOption{option.WithUserAgent("tideline/" + version.String())}
	// The emulator comes first: `tideline run --emulator` must never reach the service.
	if OnEmulator() {
		address := emulatorScheme.ReplaceAllString(os.Getenv(emulatorVariable), "")
		return append(options,
			option.WithEndpoint("passthrough:///"+address),
			option.WithoutAuthentication(),
			option.WithGRPCDialOption(grpc.WithTransportCredentials(insecure.NewCredentials())),
		), nil
	}
	endpoint := os.Getenv(EndpointVariable)
	if endpoint == "" {
		return options, nil
	}
	address, err := parseEndpoint(endpoint)
	if err != nil {
		return nil, err
	}
	return append(options, option.WithEndpoint(address)), nil
}

// parseEndpoint returns an endpoint as host:port. Its errors do not quote the
// endpoint, since a URL may hold a password.
func parseEndpoint(endpoint string) (string, error) {
	host, port, err := net.SplitHostPort(endpoint)
	if err != nil {
		host, port = endpoint, "443"
	}
	if err := cmp.Or(checkHost(endpoint, host), checkPort(port)); err != nil {
		return "", fmt.Errorf("the Spanner endpoint (--spanner-endpoint, %s) %w; "+
			"write host or host:port, such as spanner.me-central2.rep.googleapis.com", EndpointVariable, err)
	}
	return net.JoinHostPort(host, port), nil
}

func checkHost(endpoint, host string) error {
	if strings.Contains(endpoint, "/") {
		return errors.New("takes no scheme or path, and always uses TLS")
	}
	if _, err := netip.ParseAddr(host); err != nil && !hostName.MatchString(host) {
		return errors.New("has no valid host")
	}
	return nil
}

func checkPort(port string) error {
	if number, err := strconv.ParseUint(port, 10, 16); err != nil || number == 0 {
		return errors.New("has no valid port")
	}
	return nil
}
