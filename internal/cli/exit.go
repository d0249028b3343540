package cli

import (
	"errors"
	"fmt"

	"github.com/tideline-cdc/tideline/internal/control/preflight"
)

// An exitCode is part of the command's interface; docs/reference/cli.md lists them.
type exitCode int

const (
	exitOK exitCode = 0
	// exitFailed means that the command could not do its work.
	exitFailed exitCode = 1
	// exitBadInput means that the command line or the pipeline file is wrong.
	exitBadInput exitCode = 2
	// exitUnhealthy means that the command looked, and found something amiss.
	exitUnhealthy exitCode = 3
	exitNotFound  exitCode = 4
	// exitUnchecked means that verify found no difference, but could not check every row.
	exitUnchecked exitCode = 5
	// exitInterrupted is what a shell reports for SIGINT.
	exitInterrupted exitCode = 130
)

// An exitError chooses the exit code. Without a cause, nothing more is printed.
type exitError struct {
	code  exitCode
	cause error
}

func (e *exitError) Error() string {
	if e.cause == nil {
		return fmt.Sprintf("exit code %d", e.code)
	}
	return e.cause.Error()
}

func (e *exitError) Unwrap() error { return e.cause }

// errUnhealthy ends a command that has already printed what is amiss.
var errUnhealthy error = &exitError{code: exitUnhealthy}

// failf is [fmt.Errorf] with an exit code. Any other error exits with exitFailed.
func failf(code exitCode, format string, args ...any) error {
	return &exitError{code, fmt.Errorf(format, args...)}
}

func codeOf(err error) exitCode {
	if exit, ok := errors.AsType[*exitError](err); ok {
		return exit.code
	}
	if _, ok := errors.AsType[*preflight.InvalidError](err); ok {
		return exitBadInput
	}
	return exitFailed
}

// report prints an error, and returns its exit code.
func (a *app) report(err error) exitCode {
	if !errors.Is(err, errUnhealthy) {
		fmt.Fprintln(a.stderr, paletteOf(a.stderr).bad("tideline:"), safeLines(err.Error()))
	}
	return codeOf(err)
}
