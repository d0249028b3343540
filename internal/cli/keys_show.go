package cli

import (
	"context"
	"fmt"
	"path"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// peekedBytes bounds what `keys show` reads of a queue.
const peekedBytes = 32 << 20

// A queueView is a key with the changes at the head of its queue.
type queueView struct {
	keyView
	Changes []waitingChange `json:"changes"`
}

type waitingChange struct {
	// Repair is true if the row is to be read from the source when its turn comes.
	Repair bool            `json:"repair,omitempty"`
	Change tideline.Change `json:"change"`
}

func (a *app) showKeyCommand() *cobra.Command {
	var limit int64
	command := a.pipelineCommand(&cobra.Command{
		Use: "show NAME ID", Short: "Print a key's waiting changes, its error and its attempts", Args: arguments(2, 2),
		Long: "Print a key's waiting changes, oldest first, with its error and its attempts. ID is\n" +
			"from `tideline keys` or `tideline keys find`, or is the key's workflow ID.",
		Example: "  tideline keys show orders 3f9a1c\n  tideline keys show orders 3f9a1c --limit 100 --json",
	}, func(ctx context.Context, p *pipeline, args []string) error {
		if limit < 1 {
			return failf(exitBadInput, "--limit: %d is not a positive number", limit)
		}
		view, err := a.readQueue(ctx, p, args[0], limit)
		if err != nil {
			return err
		}
		return a.print(view, renderKeys([]keyView{view.keyView}, p.survey.At, paletteOf(a.stdout))+
			renderWaiting(view)+advice(p.name, []keyView{view.keyView}))
	})
	command.Flags().Int64Var(&limit, "limit", 20, "the most changes to print")
	return command
}

func (a *app) readQueue(ctx context.Context, p *pipeline, id string, limit int64) (view queueView, err error) {
	keys, err := a.queuedKeys(ctx, p)
	if err != nil {
		return view, err
	}
	keys, err = choose(keys, func(key metadata.Key) string { return key.Hash }, []string{path.Base(id)},
		"key with queued changes", fmt.Sprintf("`tideline keys %s --all` lists them", p.name))
	if err != nil {
		return view, err
	}
	key := keys[0]
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	items, err := p.store.Peek(ctx, p.name, peekedBytes, metadata.Peek{Key: key.KeyStatus, N: min(limit, key.Depth())})
	if err != nil {
		return view, p.explain(err)
	}
	view = queueView{viewKey(p.name, key), []waitingChange{}}
	for _, page := range items[key.Hash] {
		for _, item := range page.Split() {
			change, err := item.Change()
			if err != nil || int64(len(view.Changes)) == limit {
				return view, err
			}
			view.Changes = append(view.Changes, waitingChange{item.Repair, change})
		}
	}
	return view, nil
}

func renderWaiting(view queueView) string {
	var b strings.Builder
	if !view.FailedAt.IsZero() {
		fmt.Fprintf(&b, "\nThe sink has refused the first change %s, last at %s.\n",
			quantity(view.Failures, "time"), formatTime(view.FailedAt))
	}
	rows := [][]string{{"COMMITTED", "OP", "KEY", "VALUES"}}
	for _, waiting := range view.Changes {
		c := waiting.Change
		op, values := string(c.Op), string(c.New)
		if waiting.Repair {
			op, values = "repair", "the row as the source has it"
		}
		rows = append(rows, []string{formatTime(c.CommitTime), op, c.Key.String(), values})
	}
	b.WriteString("\n" + columns(rows...))
	if more := view.Queued - int64(len(view.Changes)); more > 0 {
		fmt.Fprintf(&b, "and %s more; --limit shows them\n", number(more))
	}
	return b.String()
}
