package devstack

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"syscall"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/tideline-cdc/tideline/internal/local"
)

// Postgres is a PostgreSQL server whose superuser needs no password.
type Postgres struct {
	*Server
	URL string
}

// StartPostgres starts a server on a new, empty cluster.
func StartPostgres(ctx context.Context) (*Postgres, error) {
	return startPostgres(ctx, "initdb", "-U", "postgres", "--auth=trust", "--encoding=UTF8", "--no-locale")
}

// StartStandby starts a read-only server that follows this one.
func (p *Postgres) StartStandby(ctx context.Context) (*Postgres, error) {
	return startPostgres(ctx, "pg_basebackup", "-d", p.URL, "--write-recovery-conf", "--checkpoint=fast")
}

// startPostgres starts a server on the data directory that a program of PostgreSQL's makes.
func startPostgres(ctx context.Context, maker string, args ...string) (*Postgres, error) {
	bin, err := findPostgres()
	if err != nil {
		return nil, err
	}
	server, err := local.NewServer("postgres", postgresReady)
	if err != nil {
		return nil, err
	}
	data := filepath.Join(server.Dir, "data")
	owner, err := postgresOwner(server.Dir)
	if err == nil {
		err = local.Run(ctx, Command{
			Path: filepath.Join(bin, maker), Dir: server.Dir, User: owner,
			Args: append([]string{"-D", data, "--no-sync"}, args...),
		})
	}
	if err != nil {
		server.Stop()
		return nil, err
	}
	err = server.Listen(ctx, func(port string) Command {
		return Command{
			Path: filepath.Join(bin, "postgres"), Dir: server.Dir, User: owner,
			Args: []string{
				"-D", data, "-h", local.Loopback, "-p", port, "-c",
				"unix_socket_directories=", "-c", "max_connections=300",
			},
			// An immediate shutdown: SIGKILL would strand backends and shared memory.
			HaltSignal: syscall.SIGQUIT,
		}
	})
	if err != nil {
		return nil, err
	}
	return &Postgres{Server: server, URL: postgresURL(server.Addr)}, nil
}

func postgresURL(addr string) string {
	return "postgres://postgres@" + addr + "/postgres?sslmode=disable"
}

func postgresReady(ctx context.Context, addr string) error {
	conn, err := pgconn.Connect(ctx, postgresURL(addr))
	if err != nil {
		return err
	}
	return conn.Close(ctx)
}

// findPostgres returns the directory of the server's programs, which Debian
// and Homebrew keep off PATH.
func findPostgres() (string, error) {
	if initdb, err := exec.LookPath("initdb"); err == nil {
		initdb, err = filepath.EvalSymlinks(initdb)
		return filepath.Dir(initdb), err
	}
	for _, pattern := range []string{
		"/usr/lib/postgresql/*", "/usr/pgsql-*", "/opt/homebrew/opt/postgresql*", "/usr/local/opt/postgresql*",
	} {
		if found, _ := filepath.Glob(pattern + "/bin/initdb"); len(found) > 0 {
			return filepath.Dir(found[len(found)-1]), nil
		}
	}
	return "", errors.New("no PostgreSQL server found: run `make setup`, or put initdb on PATH")
}

// postgresOwner returns who the server runs as, and gives them dir. PostgreSQL
// refuses to run as root. The user is switched at the fork, since a wrapper
// such as runuser would take the death signal and leave the server behind.
func postgresOwner(dir string) (*syscall.Credential, error) {
	if os.Geteuid() != 0 {
		return nil, nil
	}
	account, err := user.Lookup("postgres")
	if err != nil {
		account, err = user.Lookup("nobody")
	}
	if err != nil {
		return nil, fmt.Errorf("PostgreSQL does not run as root; add a user named postgres: %w", err)
	}
	uid, uidErr := strconv.Atoi(account.Uid)
	gid, gidErr := strconv.Atoi(account.Gid)
	if err := errors.Join(uidErr, gidErr); err != nil {
		return nil, err
	}
	return &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}, os.Chown(dir, uid, gid)
}
