package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/control/supervisor"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// keyState is where a row's changes stand.
type keyState string

const (
	// keyHeld is blamed for its failure; keyFailing may be part of an outage.
	keyHeld    keyState = "held"
	keyFailing keyState = "failing"
	keyQueued  keyState = "queued"
	// keyIdle has no queue.
	keyIdle keyState = "idle"
)

type keyView struct {
	ID         string              `json:"id"`
	WorkflowID string              `json:"workflowId"`
	Table      string              `json:"table"`
	Key        json.RawMessage     `json:"key"`
	State      keyState            `json:"state"`
	Queued     int64               `json:"queued"`
	Oldest     time.Time           `json:"oldest,omitzero"`
	Failures   int64               `json:"failures,omitempty"`
	FailedAt   time.Time           `json:"failedAt,omitzero"`
	Class      tideline.ErrorClass `json:"class,omitempty"`
	Hint       string              `json:"hint,omitempty"`
	Error      string              `json:"error,omitempty"`
}

func viewKey(pipeline string, key metadata.Key) keyView {
	view := keyView{
		ID:         key.Hash,
		WorkflowID: supervisor.KeyWorkflowID(pipeline, key.KeyStatus),
		Table:      key.Table,
		Key:        json.RawMessage(key.KeyJSON),
		State:      keyIdle, Queued: key.Depth(), Oldest: key.Oldest,
		Failures: key.Failures, FailedAt: key.FailedAt.Time, Class: key.ErrorClass, Hint: key.Hint, Error: key.Error,
	}
	if key.IsTable() {
		view.Key = json.RawMessage("null")
		view.WorkflowID = protocol.ShardWorkflowID(pipeline, protocol.DrainerShard)
	}
	switch {
	case key.Held || key.ErrorClass == metadata.TableRefused:
		view.State = keyHeld
	case key.Failures > 0:
		view.State = keyFailing
	case key.Depth() > 0:
		view.State = keyQueued
	}
	return view
}

func (a *app) keysCommand() *cobra.Command {
	return listing("keys", "List held keys; show, find, retry or skip one", a.keysListCommand,
		a.showKeyCommand(), a.findCommand(), a.retryCommand(), a.skipCommand())
}

func (a *app) keysListCommand(command *cobra.Command) *cobra.Command {
	var all bool
	command.Short = "List the keys whose changes the sink does not take, oldest first"
	command.Flags().BoolVar(&all, "all", false, "also list healthy keys that have queued changes")
	return a.pipelineCommand(command, func(ctx context.Context, p *pipeline, _ []string) error {
		keys, err := a.queuedKeys(ctx, p)
		if err != nil {
			return err
		}
		views := []keyView{}
		for _, key := range keys {
			if all || isTroubled(key) {
				views = append(views, viewKey(p.name, key))
			}
		}
		if len(views) == 0 {
			return a.print(views, fmt.Sprintf("No key of %s is held or failing.", p.name))
		}
		return a.print(views, renderKeys(views, p.survey.At, paletteOf(a.stdout))+advice(p.name, views))
	})
}

func advice(pipeline string, views []keyView) string {
	switch i := slices.IndexFunc(views, func(v keyView) bool { return v.Class == metadata.TableRefused }); {
	case i >= 0:
		return fmt.Sprintf("\nThe sink takes nothing of table %s. Fix the cause, and it goes on by itself;\n"+
			"`tideline keys retry %s --table %[1]s` tries at once.", safe(views[i].Table), pipeline)
	case slices.ContainsFunc(views, func(v keyView) bool { return v.Class != "" && v.Class != tideline.Transient }):
		return fmt.Sprintf("\nFix the cause and run `tideline keys retry %s %s`,\n"+
			"or set the change aside with `tideline keys skip %[1]s %[2]s`.", pipeline, exampleID(views))
	case slices.ContainsFunc(views, func(v keyView) bool { return v.Class == tideline.Transient }):
		return "\nThis may be an outage of the sink, after which keys go on by themselves.\n" +
			"Skip a change only if the sink takes other rows and keeps failing on this one."
	default:
		return ""
	}
}

func exampleID(views []keyView) string {
	if len(views) == 1 {
		return shortID(views[0].ID)
	}
	return "ID"
}

func isTroubled(key metadata.Key) bool { return key.Held || key.Failures > 0 }

// queuedKeys returns the keys that have a queue, oldest first.
func (a *app) queuedKeys(ctx context.Context, p *pipeline) ([]metadata.Key, error) {
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	keys, err := p.store.Keys(ctx, p.name)
	slices.SortFunc(keys, func(a, b metadata.Key) int {
		return cmp.Or(a.Oldest.Compare(b.Oldest), cmp.Compare(a.Hash, b.Hash))
	})
	return keys, p.explain(err)
}

// renderKeys gives each key a block, since errors are too long for a column.
func renderKeys(keys []keyView, now time.Time, p palette) string {
	var blocks []string
	for _, key := range keys {
		state := string(key.State)
		if key.Failures > 0 {
			state = fmt.Sprintf("%s after %s", state, quantity(key.Failures, "failure"))
		}
		if key.Queued > 0 {
			state += fmt.Sprintf("; %s queued, the oldest for %s",
				quantity(key.Queued, "change"), formatDuration(now.Sub(key.Oldest)))
		} else {
			state += "; nothing is queued"
		}
		rows := [][]string{{"  State", state}}
		if key.Hint != "" {
			rows = append(rows, []string{"  Cause", key.Hint})
		}
		if own := ownWords(key.Error, key.Hint); own != "" {
			rows = append(rows, []string{"  Error", own})
		}
		rows = append(rows, []string{"  Workflow", key.WorkflowID})
		blocks = append(blocks,
			fmt.Sprintf("%s  %s\n%s", p.bold(shortID(key.ID)), nameRow(key.Table, key.Key), columns(rows...)))
	}
	return strings.Join(blocks, "\n")
}

// nameRow names a row, or with a null key a whole table.
func nameRow(table string, key json.RawMessage) string {
	if string(key) == "null" {
		return safe(table) + " (the whole table)"
	}
	return safe(table) + " " + safe(string(key))
}

// ownWords drops the hint from the front of an error's text.
func ownWords(text, hint string) string {
	return strings.TrimSpace(strings.TrimPrefix(strings.TrimPrefix(text, hint), ": "))
}
