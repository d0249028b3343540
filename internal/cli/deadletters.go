package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// errorExcerpt is how many characters of an error a list shows.
const errorExcerpt = 240

type letterView struct {
	ID         string          `json:"id"`
	Table      string          `json:"table"`
	Key        json.RawMessage `json:"key"`
	CommitTime time.Time       `json:"commitTime"`
	Reason     metadata.Reason `json:"reason"`
	Error      string          `json:"error"`
	CreatedAt  time.Time       `json:"createdAt"`
	Change     json.RawMessage `json:"change,omitempty"`
}

func viewLetter(l metadata.DeadLetter) letterView {
	return letterView{
		ID:         l.ID,
		Table:      l.Table,
		Key:        json.RawMessage(l.KeyJSON),
		CommitTime: l.CommitTime,
		Reason:     l.Reason,
		Error:      l.Error,
		CreatedAt:  l.CreatedAt,
	}
}

func (a *app) deadLettersCommand() *cobra.Command {
	return listing("dead-letters", "List changes that were set aside; show, redrive or purge them",
		a.lettersListCommand, a.showCommand(), a.redriveCommand(), a.purgeCommand())
}

// letters returns the dead letters that the IDs name, or all if there is no ID.
func (a *app) letters(ctx context.Context, p *pipeline, ids []string) ([]letterView, error) {
	ctx, cancel := context.WithTimeout(ctx, a.timeout)
	defer cancel()
	stored, err := p.store.DeadLetters(ctx, p.name)
	views := []letterView{}
	for _, letter := range stored {
		views = append(views, viewLetter(letter))
	}
	if err != nil || len(ids) == 0 {
		return views, p.explain(err)
	}
	return choose(views, func(l letterView) string { return l.ID }, ids,
		"dead letter", fmt.Sprintf("`tideline dead-letters %s` lists them", p.name))
}

func (a *app) lettersListCommand(command *cobra.Command) *cobra.Command {
	command.Short = "List the dead letters, oldest commit first"
	return a.pipelineCommand(command, func(ctx context.Context, p *pipeline, _ []string) error {
		letters, err := a.letters(ctx, p, nil)
		if err != nil {
			return err
		}
		return a.print(letters, renderLetters(p.name, letters))
	})
}

func renderLetters(pipeline string, letters []letterView) string {
	if len(letters) == 0 {
		return pipeline + " has no dead letters."
	}
	var b strings.Builder
	for _, l := range letters {
		fmt.Fprintf(&b, "%s  %s %s, committed %s, %s\n  %s\n",
			shortID(l.ID), safe(l.Table), safe(string(l.Key)), formatTime(l.CommitTime),
			safe(string(l.Reason)), safe(clip(strings.TrimSpace(l.Error))))
	}
	fmt.Fprintf(&b, "\n`tideline dead-letters show %s ID` prints the change; `redrive` queues it again.", pipeline)
	return b.String()
}

func clip(text string) string {
	if runes := []rune(text); len(runes) > errorExcerpt {
		return string(runes[:errorExcerpt-1]) + "…"
	}
	return text
}

func (a *app) showCommand() *cobra.Command {
	return a.pipelineCommand(&cobra.Command{
		Use:   "show NAME ID",
		Short: "Show a dead letter with its whole change and error",
		Args:  arguments(2, 2),
	},
		func(ctx context.Context, p *pipeline, ids []string) error {
			letters, err := a.letters(ctx, p, ids)
			if err != nil {
				return err
			}
			ctx, cancel := a.bounded(ctx)
			defer cancel()
			l := letters[0]
			_, item, err := p.store.DeadLetter(ctx, p.name, l.ID)
			if err != nil {
				return p.explain(err)
			}
			l.Change = item.Data
			var change strings.Builder
			if err := writeJSON(&change, l.Change, true); err != nil {
				return err
			}
			return a.print(l, columns(
				[]string{"ID", l.ID}, []string{"Row", l.Table + " " + string(l.Key)},
				[]string{"Committed", formatTime(l.CommitTime)},
				[]string{"Set aside", fmt.Sprintf("%s (%s)", formatTime(l.CreatedAt), l.Reason)},
				[]string{"Error", strings.TrimSpace(l.Error)},
			)+"\n"+change.String())
		})
}

// A letterResult is the JSON result of redrive and purge.
type letterResult struct {
	Pipeline string         `json:"pipeline"`
	State    protocol.State `json:"state"`
	IDs      []string       `json:"ids"`
}

// eachLetter removes dead letters one commit at a time, so a failure leaves the
// rest as they were.
func (a *app) eachLetter(
	ctx context.Context, p *pipeline, letters []letterView, remove func(ctx context.Context, id string) error,
) (letterResult, error) {
	result := letterResult{p.name, p.state, []string{}}
	for _, letter := range letters {
		call, cancel := a.bounded(ctx)
		err := remove(call, letter.ID)
		cancel()
		if err == nil {
			result.IDs = append(result.IDs, letter.ID)
		} else if !errors.Is(err, metadata.ErrNotFound) { // someone else was quicker
			return result, fmt.Errorf("stopped after %d of %d: %w", len(result.IDs), len(letters), p.explain(err))
		}
	}
	return result, nil
}

func (a *app) redriveCommand() *cobra.Command {
	var all bool
	return a.pipelineCommand(idsOrAll(&cobra.Command{
		Use: "redrive NAME ID...", Short: "Queue dead letters for the sink again",
		Long: "Move dead letters to the end of their keys' queues. An event sink gets the change\n" +
			"itself, after that key's later ones. A replica gets the row as it is now in\nthe source.",
	}, &all, "redrive every dead letter"), a.redrive)
}

func (a *app) redrive(ctx context.Context, p *pipeline, ids []string) error {
	letters, err := a.letters(ctx, p, ids)
	if err != nil {
		return err
	}
	stored := p.survey.Pipeline
	result, err := a.eachLetter(ctx, p, letters, func(ctx context.Context, id string) error {
		return p.store.Redrive(ctx, stored, id, builtin.IsTable(stored.Settings.Sink.Type))
	})
	if err != nil {
		return err
	}
	text := fmt.Sprintf("Queued %s for the sink. ", quantity(len(result.IDs), "dead letter"))
	switch {
	case len(letters) == 0:
		text = renderLetters(p.name, nil)
	case p.state == protocol.Running:
		if err := a.wake(ctx, p); err != nil {
			a.notef("The changes wait for the detector's next round: %v", err)
		}
		text += fmt.Sprintf("`tideline status %s` shows if it refuses any again.", p.name)
	case p.state == protocol.Paused:
		text += fmt.Sprintf("%s is paused, so nothing is delivered until `tideline resume %[1]s`.", p.name)
	default:
		text += fmt.Sprintf("%s is not running, so nothing is delivered until `tideline start FILE`.", p.name)
	}
	return a.print(result, text)
}

func (a *app) purgeCommand() *cobra.Command {
	var all, yes bool
	command := idsOrAll(&cobra.Command{Use: "purge NAME ID...", Short: "Delete dead letters for good"}, &all,
		"purge every dead letter")
	command.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	return a.pipelineCommand(command, func(ctx context.Context, p *pipeline, ids []string) error {
		letters, err := a.letters(ctx, p, ids)
		if err != nil {
			return err
		}
		consequence := fmt.Sprintf("Purging loses %s of %s for good.", quantity(len(letters), "dead letter"), p.name)
		if err := a.consent(ctx, yes || len(letters) == 0, consequence, "Purge?"); err != nil {
			return err
		}
		result, err := a.eachLetter(ctx, p, letters, func(ctx context.Context, id string) error {
			return p.store.Purge(ctx, p.name, id)
		})
		if err != nil {
			return err
		}
		return a.print(result, fmt.Sprintf("Purged %s.", quantity(len(result.IDs), "dead letter")))
	})
}
