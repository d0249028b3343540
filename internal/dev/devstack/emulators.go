package devstack

import (
	"context"
	"errors"
	"fmt"
	"os/exec"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/tideline-cdc/tideline/internal/dev/emulators"
	"github.com/tideline-cdc/tideline/internal/local"
)

// An Emulator is Google's emulator of Bigtable, Firestore or Pub/Sub.
type Emulator struct {
	*Server
	variable string
}

// Env returns the variable that points Google's clients at the emulator.
func (e *Emulator) Env() []string { return []string{e.variable + "=" + e.Addr} }

// StartBigtable starts Google's Bigtable emulator.
func StartBigtable(ctx context.Context) (*Emulator, error) {
	program, err := emulators.Bigtable.Find(ctx)
	if err != nil {
		return nil, err
	}
	return startEmulator(ctx, "bigtable", "BIGTABLE_EMULATOR_HOST", program)
}

// StartFirestore starts Google's Firestore emulator.
func StartFirestore(ctx context.Context) (*Emulator, error) {
	jar, err := emulators.Firestore.Find(ctx)
	if err != nil {
		return nil, err
	}
	return startJava(ctx, "firestore", "FIRESTORE_EMULATOR_HOST",
		"-cp", jar, "com.google.cloud.datastore.emulator.firestore.CloudFirestore", "start")
}

// StartPubSub starts Google's Pub/Sub emulator.
func StartPubSub(ctx context.Context) (*Emulator, error) {
	jar, err := emulators.PubSub.Find(ctx)
	if err != nil {
		return nil, err
	}
	return startJava(ctx, "pubsub", "PUBSUB_EMULATOR_HOST", "-jar", jar)
}

func startJava(ctx context.Context, name, variable string, args ...string) (*Emulator, error) {
	java, err := exec.LookPath("java")
	if err != nil {
		return nil, fmt.Errorf("the %s emulator needs Java: run `make setup`", name)
	}
	// A short-lived JVM spends more on its optimising compiler than it gains.
	return startEmulator(ctx, name, variable, java,
		append([]string{"-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"}, args...)...)
}

func startEmulator(ctx context.Context, name, variable, program string, args ...string) (*Emulator, error) {
	server, err := local.NewServer(name, speaksGRPC)
	if err != nil {
		return nil, err
	}
	err = server.Listen(ctx, func(port string) Command {
		return Command{Path: program, Args: append(args, "--host="+local.Loopback, "--port="+port), Dir: server.Dir}
	})
	if err != nil {
		return nil, err
	}
	return &Emulator{Server: server, variable: variable}, nil
}

func speaksGRPC(ctx context.Context, addr string) error {
	conn, err := grpc.NewClient("passthrough:///"+addr, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	conn.Connect()
	for state := conn.GetState(); state != connectivity.Ready; state = conn.GetState() {
		if state == connectivity.TransientFailure || !conn.WaitForStateChange(ctx, state) {
			return errors.New("no gRPC server answers")
		}
	}
	return nil
}
