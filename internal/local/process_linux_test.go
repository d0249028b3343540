package local

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// awaitState waits for one of the kernel's state letters. A process that is gone is Z.
func awaitState(t *testing.T, pid int, states string) {
	t.Helper()
	require.Eventually(t, func() bool {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
		state := "Z"
		if _, rest, ok := strings.Cut(string(stat), ") "); err == nil && ok {
			state = rest[:1]
		}
		return strings.Contains(states, state)
	}, time.Minute, pollInterval)
}

// startParent starts a command that prints its child's ID.
func startParent(t *testing.T, c Command) (parent *Process, child int) {
	t.Helper()
	c.LogFile = filepath.Join(t.TempDir(), "log")
	parent, err := Start(c)
	require.NoError(t, err)
	t.Cleanup(parent.Kill)
	require.Eventually(t, func() bool { return strings.HasSuffix(parent.LogTail(), "\n") }, time.Minute, pollInterval)
	child, err = strconv.Atoi(strings.TrimSpace(parent.LogTail()))
	require.NoError(t, err)
	return parent, child
}

func TestSignalsReachTheWholeGroup(t *testing.T) {
	const script = `trap "" TERM; sleep 600 & trap "exit $STATUS" TERM; echo $!; wait`
	p, child := startParent(t, Command{Path: "sh", Args: []string{"-c", script}, Env: []string{"STATUS=7"}})
	p.Freeze()
	awaitState(t, child, "T")
	p.Thaw()
	awaitState(t, child, "RS")
	require.Nil(t, p.State())

	p.Freeze()
	require.EqualError(t, p.Stop(), "exit status 7", "a frozen process still gets to stop cleanly")
	awaitState(t, child, "Z")
}

func TestAProcessDiesWithAKilledParent(t *testing.T) {
	const role = "LOCAL_TEST_IS_PARENT"
	if os.Getenv(role) != "" {
		p, err := Start(Command{Path: "sleep", Args: []string{"120"}})
		require.NoError(t, err)
		fmt.Println(p.Pid())
		require.NoError(t, p.Wait())
		return
	}
	parent, child := startParent(t,
		Command{Path: os.Args[0], Args: []string{"-test.run=^" + t.Name() + "$"}, Env: []string{role + "=1"}})
	awaitState(t, child, "RS")
	parent.Kill()
	awaitState(t, child, "Z")
}
