package main

import (
	"context"
	"fmt"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
)

// roleVariable makes this program a contender, so that each has a process to measure.
const roleVariable = "TIDELINE_BENCH_ROLE"

const (
	roleClient  = "client"
	roleBare    = "bare"
	roleWorker  = "worker"
	roleLibrary = "library"
	roleEmpty   = "empty"
)

func (b *bench) inRole(role string, args ...string) devstack.Command {
	return devstack.Command{Path: b.self, Args: args, Env: []string{roleVariable + "=" + role}}
}

func playRole(ctx context.Context, role string, args []string) error {
	switch role {
	case roleClient:
		return dropRows(ctx, parseReading(args))
	case roleBare:
		return dropBytes(ctx, parseReading(args))
	case roleLibrary:
		return countChanges(ctx, parseReading(args))
	case roleWorker:
		return runOwnWorker(ctx, args)
	case roleEmpty:
		return runEmptyWorker(ctx)
	}
	return fmt.Errorf("%s: unknown role %q", roleVariable, role)
}
