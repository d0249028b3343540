package devstack

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/tideline-cdc/tideline/internal/local"
)

// PgBouncerPassword is that of postgres, the only user that [StartPgBouncer] lets in.
const PgBouncerPassword = "pooled"

// With few server connections, taken in turn, a client that counts on a
// session's state fails at once.
const pgBouncerSettings = `[databases]
* = host=%s port=%s
[pgbouncer]
listen_addr = %s
listen_port = %s
unix_socket_dir =
auth_type = md5
auth_file = users.txt
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
server_idle_timeout = 2
`

// StartPgBouncer starts a pooler in transaction mode, for every database of
// the PostgreSQL server at the address.
func StartPgBouncer(ctx context.Context, postgres string) (*Server, error) {
	program, err := findPgBouncer()
	if err != nil {
		return nil, err
	}
	host, upstream, err := net.SplitHostPort(postgres)
	if err != nil {
		return nil, err
	}
	server, err := local.NewServer("pgbouncer", pgBouncerReady)
	if err != nil {
		return nil, err
	}
	write := func(name, content string) error {
		return os.WriteFile(filepath.Join(server.Dir, name), []byte(content), 0o644)
	}
	owner, err := postgresOwner(server.Dir)
	err = errors.Join(err, write("users.txt", `"postgres" "`+PgBouncerPassword+`"`+"\n"))
	if err != nil {
		server.Stop()
		return nil, err
	}
	var unwritten error
	err = server.Listen(ctx, func(port string) Command {
		unwritten = write("pgbouncer.ini", fmt.Sprintf(pgBouncerSettings, host, upstream, local.Loopback, port))
		return Command{Path: program, Args: []string{"pgbouncer.ini"}, Dir: server.Dir, User: owner}
	})
	if err != nil {
		return nil, errors.Join(unwritten, err)
	}
	return server, nil
}

func pgBouncerReady(ctx context.Context, addr string) error {
	conn, err := pgconn.Connect(ctx, postgresURL(addr)+"&password="+PgBouncerPassword)
	if err != nil {
		return err
	}
	return conn.Close(ctx)
}

// findPgBouncer also looks in /usr/sbin, which Debian keeps off a user's PATH.
func findPgBouncer() (string, error) {
	for _, name := range []string{"pgbouncer", "/usr/sbin/pgbouncer"} {
		if program, err := exec.LookPath(name); err == nil {
			return program, nil
		}
	}
	return "", errors.New("no PgBouncer found: run `apt-get install pgbouncer` or `brew install pgbouncer`")
}
