package local

import (
	"context"
	"fmt"
	"strings"
	"syscall"
	"time"

	"cloud.google.com/go/spanner"
	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"cloud.google.com/go/spanner/admin/instance/apiv1/instancepb"
	"google.golang.org/api/option"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline/internal/local/install"
	"github.com/tideline-cdc/tideline/internal/schema"
)

const (
	// Project is the Google Cloud project of every emulator.
	Project     = "local"
	ownInstance = "projects/" + Project + "/instances/dev"
)

// SpannerOptions change how the Spanner emulator behaves.
type SpannerOptions struct {
	// ChurnEvery splits or merges partitions at this interval, in whole
	// seconds; the default is 20.
	ChurnEvery time.Duration
	// ShortRetention allows a change stream a retention as short as 1s.
	ShortRetention bool
}

func (o SpannerOptions) flags() []string {
	flags := []string{"--override_max_databases_per_instance=10000"}
	if o.ChurnEvery > 0 {
		every := o.ChurnEvery.String()
		flags = append(flags, "--change_stream_churning_interval="+every,
			"--change_stream_churn_thread_sleep_interval="+every)
	}
	if o.ShortRetention {
		flags = append(flags, "--cloud_spanner_emulator_disable_cs_retention_check")
	}
	return flags
}

// Spanner is Google's Spanner emulator, with one instance.
type Spanner struct {
	*Server
	// Instance is projects/P/instances/I.
	Instance string
}

// StartSpanner starts the emulator, and installs it first if need be.
func StartSpanner(ctx context.Context, options SpannerOptions) (*Spanner, error) {
	emulator, err := install.Spanner(ctx)
	if err != nil {
		return nil, err
	}
	server, err := NewServer("spanner", func(ctx context.Context, addr string) error {
		return createInstance(ctx, addr, ownInstance)
	})
	if err != nil {
		return nil, err
	}
	err = server.Listen(ctx, func(port string) Command {
		command := spannerCommand(emulator, port)
		command.Args = append(command.Args, options.flags()...)
		return command
	})
	if err != nil {
		return nil, err
	}
	return &Spanner{Server: server, Instance: ownInstance}, nil
}

func spannerCommand(emulator, port string) Command {
	if emulator != install.SpannerImage {
		return Command{Path: emulator, Args: []string{"--host_port", Loopback + ":" + port}}
	}
	return Command{
		Path: "docker",
		Args: []string{"run", "--rm", "--init", "--pull=never", "--publish", Loopback + ":" + port + ":9010",
			emulator, "./emulator_main", "--host_port", "0.0.0.0:9010"},
		// The client passes this on; killing it would leave the container running.
		HaltSignal: syscall.SIGTERM,
	}
}

func plaintext() grpc.DialOption { return grpc.WithTransportCredentials(insecure.NewCredentials()) }

// createInstance is also the test of readiness, so a restart has the instance too.
func createInstance(ctx context.Context, addr, name string) error {
	project, id, _ := strings.Cut(name, "/instances/")
	conn, err := grpc.NewClient("passthrough:///"+addr, plaintext())
	if err != nil {
		return err
	}
	defer conn.Close()
	// The emulator finishes the operation before it answers.
	_, err = instancepb.NewInstanceAdminClient(conn).CreateInstance(ctx, &instancepb.CreateInstanceRequest{
		Parent:     project,
		InstanceId: id,
		Instance:   &instancepb.Instance{Config: project + "/instanceConfigs/emulator-config", NodeCount: 1},
	})
	if status.Code(err) == codes.AlreadyExists {
		return nil
	}
	return err
}

// Env returns the variables that point a process at the emulator.
func (s *Spanner) Env() []string {
	return []string{"SPANNER_EMULATOR_HOST=" + s.Addr, "SPANNER_DISABLE_BUILTIN_METRICS=true"}
}

// ClientOptions point a Google client at this server, without credentials.
func (s *Server) ClientOptions() []option.ClientOption {
	return []option.ClientOption{
		option.WithEndpoint("passthrough:///" + s.Addr),
		option.WithoutAuthentication(),
		option.WithGRPCDialOption(plaintext()),
	}
}

// Client returns a client of the database, which the caller closes.
func (s *Spanner) Client(ctx context.Context, database string) (*spanner.Client, error) {
	config := spanner.ClientConfig{DisableNativeMetrics: true}
	return spanner.NewClientWithConfig(context.WithoutCancel(ctx), database, config, s.ClientOptions()...)
}

// CreateDatabase makes a database with the given schema, and returns its full name.
func (s *Spanner) CreateDatabase(
	ctx context.Context, id string, dialect schema.Dialect, ddl ...string,
) (string, error) {
	name := s.Instance + "/databases/" + id
	err := s.create(ctx, name, dialect)
	// The PostgreSQL dialect takes no statements with CREATE DATABASE.
	if err == nil && len(ddl) > 0 {
		err = s.UpdateDDL(ctx, name, ddl...)
	}
	if err != nil {
		return "", fmt.Errorf("create %s: %w", name, err)
	}
	return name, nil
}

// CreateInstance makes sure of the instance that a database's full name lies in.
func (s *Spanner) CreateInstance(ctx context.Context, databaseName string) error {
	instance, _, _ := strings.Cut(databaseName, "/databases/")
	return createInstance(ctx, s.Addr, instance)
}

// create makes an empty database with the given full name.
func (s *Spanner) create(ctx context.Context, name string, dialect schema.Dialect) error {
	instance, id, _ := strings.Cut(name, "/databases/")
	return s.withAdmin(ctx, func(admin *database.DatabaseAdminClient) error {
		op, err := admin.CreateDatabase(ctx, &databasepb.CreateDatabaseRequest{
			Parent:          instance,
			CreateStatement: "CREATE DATABASE " + dialect.Quote(id),
			DatabaseDialect: databasepb.DatabaseDialect(databasepb.DatabaseDialect_value[string(dialect)]),
		})
		if err == nil {
			_, err = op.Wait(ctx)
		}
		return err
	})
}

// UpdateDDL changes the schema of the database with the given full name.
func (s *Spanner) UpdateDDL(ctx context.Context, name string, ddl ...string) error {
	return s.updateDDL(ctx, &databasepb.UpdateDatabaseDdlRequest{Database: name, Statements: ddl})
}

func (s *Spanner) updateDDL(ctx context.Context, request *databasepb.UpdateDatabaseDdlRequest) error {
	return s.withAdmin(ctx, func(admin *database.DatabaseAdminClient) error {
		op, err := admin.UpdateDatabaseDdl(ctx, request)
		if err != nil {
			return err
		}
		return op.Wait(ctx)
	})
}

// DropDatabase removes the database with the given full name.
func (s *Spanner) DropDatabase(ctx context.Context, name string) error {
	return s.withAdmin(ctx, func(admin *database.DatabaseAdminClient) error {
		return admin.DropDatabase(ctx, &databasepb.DropDatabaseRequest{Database: name})
	})
}

func (s *Spanner) withAdmin(ctx context.Context, use func(*database.DatabaseAdminClient) error) error {
	admin, err := database.NewDatabaseAdminClient(ctx, s.ClientOptions()...)
	if err != nil {
		return err
	}
	defer admin.Close()
	return use(admin)
}
