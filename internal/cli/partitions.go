package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tideline-cdc/tideline/internal/control/status"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// generations is how many finished ancestors are drawn without --all.
const generations = 3

type partitionView struct {
	ID         string                  `json:"id"`
	Token      string                  `json:"token,omitempty"`
	WorkflowID string                  `json:"workflowId"`
	State      metadata.PartitionState `json:"state"`
	Parents    []string                `json:"parents"`
	Start      time.Time               `json:"start"`
	Watermark  time.Time               `json:"watermark"`
	Changes    int64                   `json:"changes"`
	Hint       string                  `json:"hint,omitempty"`
	Error      string                  `json:"error,omitempty"`
}

// A lineage is the stream's partitions, oldest first.
type lineage []partitionView

func (a *app) partitionsCommand() *cobra.Command {
	var all, mermaid bool
	command := a.pipelineCommand(&cobra.Command{
		Use:   "partitions NAME",
		Short: "Draw how the stream's partitions split and merged",
	},
		func(ctx context.Context, p *pipeline, _ []string) error {
			if mermaid && a.json {
				return failf(exitBadInput, "choose one of --mermaid and --json")
			}
			ctx, cancel := a.bounded(ctx)
			defer cancel()
			stored, err := p.store.Partitions(ctx, p.name)
			if err != nil {
				return p.explain(err)
			}
			whole := lineageOf(p.survey.Pipeline, stored)
			shown := whole
			if !all && !a.json {
				shown = whole.recent()
			}
			if mermaid {
				return a.print(nil, shown.mermaid())
			}
			text := shown.tree(p.survey.At)
			if hidden := len(whole) - len(shown); hidden > 0 {
				text += fmt.Sprintf("\n--all also draws %s.\n", quantity(hidden, "older partition"))
			}
			return a.print(shown, text+"\n"+renderSnapshot(status.Of(p.survey).Snapshot, canRedraw(a.stdout)))
		})
	command.Flags().BoolVar(&all, "all", false, "draw every stored partition, not only the last few generations")
	command.Flags().BoolVar(&mermaid, "mermaid", false, "print a Mermaid flowchart")
	return command
}

// lineageOf leaves out the snapshot's chunks, which status shows by table.
func lineageOf(pipeline *metadata.Pipeline, stored []metadata.PlacedPartition) lineage {
	l := lineage{}
	for _, p := range stored {
		view := partitionView{
			ID: p.ID, Token: p.PartitionToken.String, WorkflowID: p.WorkflowID(pipeline), State: p.State,
			Parents:   metadata.PartitionIDs(p.ParentTokens),
			Start:     p.StartTimestamp,
			Watermark: p.Watermark,
			Changes:   p.Changes,
			Hint:      p.Hint, Error: p.Error,
		}
		switch {
		case p.SnapshotTable != "":
			continue
		case p.ID == metadata.RootID:
			view.Parents = []string{}
		case len(view.Parents) == 0:
			view.Parents = []string{metadata.RootID}
		}
		l = append(l, view)
	}
	slices.SortFunc(l, func(a, b partitionView) int {
		return cmp.Or(a.Start.Compare(b.Start), cmp.Compare(len(a.Parents), len(b.Parents)), cmp.Compare(a.ID, b.ID))
	})
	return l
}

// recent keeps the partitions that are unfinished or have no child, and their
// nearest ancestors.
func (l lineage) recent() lineage {
	isParent, keep := map[string]bool{}, map[string]bool{}
	for _, p := range l {
		for _, parent := range p.Parents {
			isParent[parent] = true
		}
	}
	for _, p := range l {
		keep[p.ID] = p.State != metadata.Finished || !isParent[p.ID]
	}
	for range generations {
		var parents []string
		for _, p := range l {
			if keep[p.ID] {
				parents = append(parents, p.Parents...)
			}
		}
		for _, id := range parents {
			keep[id] = true
		}
	}
	return slices.DeleteFunc(slices.Clone(l), func(p partitionView) bool { return !keep[p.ID] })
}

// drawnParents returns each partition's parents that are in the lineage too.
func (l lineage) drawnParents() map[string][]string {
	parents := make(map[string][]string, len(l))
	for _, p := range l {
		parents[p.ID] = nil
	}
	for _, p := range l {
		for _, id := range p.Parents {
			if _, drawn := parents[id]; drawn {
				parents[p.ID] = append(parents[p.ID], id)
			}
		}
	}
	return parents
}

// tree draws a merged partition once, under its first parent.
func (l lineage) tree(now time.Time) string {
	children, mergedInto := map[string]lineage{}, map[string]string{}
	parents := l.drawnParents()
	for _, p := range l {
		under := append(parents[p.ID], "")[0]
		children[under] = append(children[under], p)
		for _, id := range parents[p.ID] {
			if id != under {
				mergedInto[id] = p.ID
			}
		}
	}
	rows := [][]string{{"PARTITION", "STATE", "START", "LAG", "CHANGES", "NOTE"}}
	var draw func(p partitionView, branch, trunk string)
	draw = func(p partitionView, branch, trunk string) {
		lag := "-"
		if p.State != metadata.Finished {
			lag = formatDuration(now.Sub(p.Watermark))
		}
		rows = append(rows, []string{
			branch + shortID(p.ID), strings.ToLower(string(p.State)),
			formatTime(p.Start), lag, number(p.Changes), p.note(mergedInto[p.ID]),
		})
		for i, child := range children[p.ID] {
			if i < len(children[p.ID])-1 {
				draw(child, trunk+"├─ ", trunk+"│  ")
			} else {
				draw(child, trunk+"└─ ", trunk+"   ")
			}
		}
	}
	for _, top := range children[""] {
		draw(top, "", "")
	}
	return columns(rows...)
}

func (p partitionView) note(mergedInto string) string {
	var notes []string
	if len(p.Parents) > 1 {
		var parents []string
		for _, id := range p.Parents {
			parents = append(parents, shortID(id))
		}
		notes = append(notes, "merge of "+strings.Join(parents, " + "))
	}
	if mergedInto != "" {
		notes = append(notes, "merged into "+shortID(mergedInto))
	}
	if p.Hint != "" && p.State != metadata.Finished {
		notes = append(notes, p.Hint)
	}
	return strings.Join(notes, "; ")
}

// mermaid writes only IDs, states and counts, none of which needs escaping.
func (l lineage) mermaid() string {
	var b strings.Builder
	b.WriteString("flowchart TD\n  classDef finished stroke-dasharray: 4 4\n")
	parents := l.drawnParents()
	for _, p := range l {
		state := strings.ToLower(string(p.State))
		fmt.Fprintf(&b, "  p_%s[\"%s<br>%s, %s\"]:::%s\n",
			p.ID, shortID(p.ID), state, quantity(p.Changes, "change"), state)
		for _, parent := range parents[p.ID] {
			fmt.Fprintf(&b, "  p_%s --> p_%s\n", parent, p.ID)
		}
	}
	return b.String()
}
