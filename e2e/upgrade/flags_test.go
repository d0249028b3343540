package upgrade_test

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	// These match lines of help: a flag with its short form and type, a
	// subcommand, and a flag of the worker.
	flagLine       = regexp.MustCompile(`(?m)^ +((?:-\w, )?--[\w-]+(?: \w+)?)  `)
	commandLine    = regexp.MustCompile(`(?m)^  ([a-z][a-z-]*) +[A-Z][a-z]`)
	workerFlagLine = regexp.MustCompile(`(?m)^  (-[a-z-]+(?: \w+)?)$`)
	variable       = regexp.MustCompile(`(TIDELINE_[A-Z_]+)`)
)

func captures(pattern *regexp.Regexp, text string) (found []string) {
	for _, match := range pattern.FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	return found
}

func TestEveryCommandAndFlagOfTheReleaseExists(t *testing.T) {
	t.Parallel()
	oldCLI, newCLI := release.program(t, "./starter"), today.program(t, "./starter")
	var commands, flags []string
	var compare func(path []string)
	compare = func(path []string) {
		args := append(slices.Clip(path), "--help")
		before := succeed(t, "", oldCLI, args...).stdout
		after := succeed(t, "", newCLI, args...).stdout
		commands = append(commands, strings.Join(path, " "))
		flags = append(flags, captures(flagLine, before)...)
		assert.Subset(t, captures(flagLine, after), captures(flagLine, before), "the flags of %v", path)
		for _, command := range captures(commandLine, before) {
			if assert.Contains(t, captures(commandLine, after), command, "under %v", path) {
				compare(append(slices.Clip(path), command))
			}
		}
	}
	compare(nil)
	require.Subset(t, commands, []string{"start", "keys find", "dead-letters redrive"}, "the help was understood")
	require.Subset(t, flags, []string{"--wait", "--timeout duration", "-h, --help"})

	before := succeed(t, "", release.program(t, "./worker"), "--help").stderr
	after := succeed(t, "", today.program(t, "./worker"), "--help").stderr
	require.Contains(t, captures(workerFlagLine, before), "-task-queue string", "the help was understood")
	assert.Subset(t, captures(workerFlagLine, after), captures(workerFlagLine, before))
	assert.Subset(t, captures(variable, after), captures(variable, before))
}
