package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/audit"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

// This file decides whether what was read back is right. It does no I/O.

// exitRowsDiffer is the exit code of `tideline verify` that docs/reference/cli.md gives.
const exitRowsDiffer = 3

// judgeChanges wants every change at least once, each row's first in commit order, and no other.
func judgeChanges(ledger []audit.Event, changes []tideline.Change) (repeats int, err error) {
	var delivered []audit.Event
	for _, change := range changes {
		event, err := audit.EventOf(change)
		if err != nil {
			return 0, err
		}
		delivered = append(delivered, event)
	}
	verdict := audit.CheckEvents(ledger, delivered)
	return verdict.Repeats, verdict.Err()
}

// judgeTransactions wants every transaction, whole and in commit order. The bank
// commits one at a time, so each has a time of its own.
func judgeTransactions(ledger []audit.Event, writes [][]tideline.Change) (transactions int, err error) {
	var truth []simulator.Change
	for i, event := range ledger {
		if i == 0 || !event.Commit.Equal(ledger[i-1].Commit) {
			transactions++
		}
		truth = append(truth, simulator.Change{
			Table: event.Table, Mod: simulator.Mod{Keys: simulator.Row{"id": strconv.Itoa(event.ID)}},
			Commit: event.Commit, Transaction: strconv.Itoa(transactions),
		})
	}
	if faults := audit.CheckTransactions(truth, writes); len(faults) > 0 {
		return 0, fmt.Errorf("%d transactions were torn or out of order: %s", len(faults), faults[0])
	}
	_, err = judgeChanges(ledger, slices.Concat(writes...))
	return transactions, err
}

// judgeStates wants a replica that was seen to change, and always added up.
func judgeStates(seen audit.Findings) error {
	switch {
	case len(seen.Torn) > 0:
		return fmt.Errorf("the bank never had %d of the replica's %d states: %s",
			len(seen.Torn), seen.States, seen.Torn[0])
	case seen.States < 2:
		return errors.New("the replica was never seen to change")
	default:
		return nil
	}
}

// judgeRows wants the same rows with the same values.
func judgeRows(want, got audit.Rows) error {
	var faults []string
	for _, key := range slices.Sorted(maps.Keys(want)) {
		if got[key] == nil {
			faults = append(faults, key+" is missing")
		} else if !reflect.DeepEqual(want[key], got[key]) {
			faults = append(faults, fmt.Sprintf("%s is %q, not %q", key, fmt.Sprint(got[key]), fmt.Sprint(want[key])))
		}
	}
	for _, key := range slices.Sorted(maps.Keys(got)) {
		if want[key] == nil {
			faults = append(faults, key+" is not in the bank")
		}
	}
	if len(faults) > 0 {
		return fmt.Errorf("%d rows are not as in the bank: %s", len(faults), faults[0])
	}
	return nil
}

// judgeVerify wants `tideline verify --json` to have read the whole archive, and to
// name just the planted rows, each as "KIND TABLE KEY COLUMN...". exit is the command's error.
func judgeVerify(planted []string, output []byte, exit error) error {
	exited, _ := errors.AsType[*exec.ExitError](exit)
	differs := exited != nil && exited.ExitCode() == exitRowsDiffer
	if exit != nil && !differs {
		return exit
	}
	var result struct {
		Findings []struct {
			Kind, Table string
			Key         json.RawMessage
			Columns     []string
		}
		Rows int
	}
	if err := json.Unmarshal(output, &result); err != nil {
		return fmt.Errorf("the output of verify: %w", err)
	}
	var found []string
	for _, f := range result.Findings {
		found = append(found, strings.Join(append([]string{f.Kind, f.Table, string(f.Key)}, f.Columns...), " "))
	}
	slices.Sort(found)
	switch {
	case !slices.Equal(found, slices.Sorted(slices.Values(planted))):
		const shown = 5
		return fmt.Errorf("verify found %d differences %v, where %d were planted %v",
			len(found), found[:min(len(found), shown)], len(planted), planted)
	case differs != (len(found) > 0):
		return fmt.Errorf("the exit code of verify does not go with its %d findings", len(found))
	case result.Rows < archiveRows:
		return fmt.Errorf("verify compared only %d rows", result.Rows)
	default:
		return nil
	}
}
