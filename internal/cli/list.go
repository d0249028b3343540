package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"

	"github.com/tideline-cdc/tideline/internal/protocol"
)

func (a *app) listCommand() *cobra.Command {
	return &cobra.Command{
		Use: "list", Short: "List the pipelines", Args: arguments(0, 0),
		Long: "List the pipelines that Temporal remembers, and the others in their metadata\n" +
			"databases. With --metadata, list those of that database.",
		RunE: func(command *cobra.Command, _ []string) error {
			reports, err := a.list(command.Context())
			if err != nil {
				return err
			}
			return a.print(reports, renderList(reports))
		},
	}
}

// list asks no worker, so it stays quick when there is none.
func (a *app) list(ctx context.Context) ([]*statusReport, error) {
	latest, databases := map[string]detector{}, map[string]error{}
	err := a.eachDetector(ctx, "", func(d detector) bool {
		if !latest[d.name()].known() {
			latest[d.name()] = d
		}
		databases[d.database()] = nil
		return true
	})
	if err != nil {
		return nil, err
	}
	if a.metadata != "" {
		return a.listStored(ctx, a.metadata, latest)
	}
	delete(databases, "")
	reports := []*statusReport{}
	for _, database := range slices.Sorted(maps.Keys(databases)) {
		stored, err := a.listStored(ctx, database, latest)
		reports, databases[database] = append(reports, stored...), err
	}
	for name, d := range latest {
		r := &statusReport{Status: protocol.Status{Pipeline: name}, TaskQueue: d.queue(), Metadata: d.database()}
		switch err := databases[d.database()]; {
		case slices.ContainsFunc(reports, func(r *statusReport) bool { return r.Pipeline == name }):
			continue
		case err != nil && codeOf(err) != exitNotFound:
			r.State, r.Problems = unknown, []string{err.Error()}
		case d.open():
			r.State = protocol.Starting
		case d.neverBegan():
			r.State, r.Problems = protocol.Stopped, []string{"it never began"}
		default: // deleted
			continue
		}
		reports = append(reports, r)
	}
	slices.SortStableFunc(reports, func(a, b *statusReport) int { return cmp.Compare(a.Pipeline, b.Pipeline) })
	return reports, nil
}

func (a *app) listStored(ctx context.Context, database string, latest map[string]detector) ([]*statusReport, error) {
	store, err := a.openStore(ctx, database)
	if err != nil {
		return nil, err
	}
	call, cancel := a.bounded(ctx)
	defer cancel()
	all, err := store.Pipelines(call)
	if spanner.ErrCode(err) == codes.NotFound {
		return nil, failf(exitNotFound, "%s does not exist, or is not a metadata database", database)
	} else if err != nil {
		return nil, (&pipeline{database: database}).explain(err)
	}
	reports, abandoned := []*statusReport{}, map[string]bool{}
	for _, stored := range all {
		p := &pipeline{name: stored.Pipeline, detector: latest[stored.Pipeline], database: database, store: store}
		if failure := a.resurvey(ctx, p); failure != nil {
			err = errors.Join(err, failure)
			continue
		}
		queue := p.detector.queue()
		r := &statusReport{TaskQueue: queue}
		r.addStored(p)
		if p.detector.open() {
			if _, asked := abandoned[queue]; !asked {
				abandoned[queue] = a.abandoned(ctx, queue)
			}
			if abandoned[queue] {
				r.addNoWorker(queue)
			}
		}
		reports = append(reports, r)
	}
	return reports, err
}

func renderList(reports []*statusReport) string {
	if len(reports) == 0 {
		return "No pipelines. `tideline init` writes a pipeline file."
	}
	rows := [][]string{{"NAME", "STATE", "LAG", "HELD", "DEAD LETTERS", "SINK", "HEALTH"}}
	for _, r := range reports {
		row := []string{r.Pipeline, string(r.State), "-", "-", "-", "-", "-"}
		if !r.At.IsZero() {
			kind, _, _ := strings.Cut(r.Sink, " ")
			copy(row[2:],
				[]string{formatDuration(time.Duration(r.Lag)), number(r.HeldKeys), number(r.DeadLetters), kind})
		}
		if r.Healthy {
			row[6] = "ok"
		} else if len(r.Problems) > 0 || r.HeldKeys > 0 {
			row[6] = fmt.Sprintf("see `tideline status %s`", r.Pipeline)
		}
		rows = append(rows, row)
	}
	return columns(rows...)
}
