package cli

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/tideline-cdc/tideline/internal/config/pipelinefile"
	"github.com/tideline-cdc/tideline/internal/control/status"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const waitHelp = `Return once everything that was committed through a time, by default now, is in the
sink, and a replica is owed no backfill or comparison.

Exit codes: 0 it is all there, 3 it is not after --timeout, or some of it is a dead letter.`

// waitPoll is half of the interval at which workers record their positions.
const waitPoll = 500 * time.Millisecond

// An arrival is the JSON result of wait.
type arrival struct {
	Pipeline string    `json:"pipeline"`
	Until    time.Time `json:"until"`
}

func (a *app) waitCommand() *cobra.Command {
	var until string
	command := a.namedCommand(&cobra.Command{
		Use: "wait NAME", Short: "Wait until what has been committed is in the sink", Long: waitHelp,
		Example: "  tideline wait shop\n  tideline wait shop --until 2026-12-01T09:00:00Z --timeout 30m",
	}, func(ctx context.Context, name string, _ []string) error {
		moment, err := pipelinefile.ParseMoment(until)
		if err != nil {
			return failf(exitBadInput, "--until: %w", err)
		}
		p, err := a.openPipeline(ctx, name)
		if err != nil {
			return err
		}
		return a.waitFor(ctx, p, moment.Resolve(p.survey.At).UTC())
	})
	command.Flags().StringVar(&until, "until", "now",
		"the last commit `time` to wait for: a time with its zone, or a span such as '5m ago'")
	return command
}

func (a *app) waitFor(ctx context.Context, p *pipeline, until time.Time) error {
	for deadline := time.Now().Add(a.timeout); ; {
		obstacle := obstacleTo(p, until)
		if obstacle == "" {
			break
		}
		if p.state == protocol.Completed || time.Now().After(deadline) {
			return failf(exitUnhealthy, "not all that was committed through %s is in the sink: %s; "+
				"%s is %s, and `tideline status %[3]s` says more", formatTime(until), obstacle, p.name, p.state)
		}
		if err := wait.Sleep(ctx, waitPoll); err != nil {
			return err
		}
		if err := a.resurvey(ctx, p); err != nil {
			return err
		}
	}
	reading, cancel := a.bounded(ctx)
	defer cancel()
	letters, err := p.store.DeadLetters(reading, p.name)
	if err != nil {
		return p.explain(err)
	}
	letters = slices.DeleteFunc(letters, func(l metadata.DeadLetter) bool { return l.CommitTime.After(until) })
	if len(letters) > 0 {
		return failf(
			exitUnhealthy,
			"what was committed through %s is in the sink, but for %s; see `tideline dead-letters %s`",
			formatTime(until),
			quantity(len(letters), "dead letter"),
			p.name,
		)
	}
	return a.print(arrival{p.name, until},
		fmt.Sprintf("All that was committed through %s is in the sink.", formatTime(until)))
}

// obstacleTo returns "" if everything through a time is in the sink, or a dead letter.
func obstacleTo(p *pipeline, until time.Time) string {
	s := status.In(p.state, p.survey)
	// A change that was redriven is older than the watermark.
	isQueued := slices.ContainsFunc(
		p.survey.Keys,
		func(key metadata.KeyStatus) bool { return !key.Oldest.After(until) },
	)
	switch {
	case len(s.Snapshot) > 0:
		return "tables are being copied"
	case !s.Watermark.After(until):
		return "the watermark is at " + formatTime(s.Watermark)
	case isQueued:
		return "some of it is queued"
	case len(s.Owed) > 0:
		return fmt.Sprintf("table %s is owed a %s", s.Owed[0].Table, s.Owed[0].Work)
	case p.survey.Notes.ReplicaIsOwed():
		return "the audit has left rows that differ"
	default:
		return ""
	}
}
