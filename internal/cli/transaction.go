package cli

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

func (a *app) transactionCommand() *cobra.Command {
	command := &cobra.Command{
		Use: "transaction", Short: "Get past a transaction that stops the line",
		Long: "Under `sequencing: transaction`, a transaction that the sink refuses stops the line, and\n" +
			"`tideline status` names it. Mend the cause, and the line goes on by itself. These commands\n" +
			"are the other ways on.",
	}
	command.AddCommand(
		a.rulingCommand(true, &cobra.Command{
			Use: "split NAME ID", Short: "Apply a transaction in parts",
			Long: "Apply the transaction that stops the line in several writes. Until the last of them,\n" +
				"the sink is not a state that the source had.",
			Example: "  tideline transaction split orders MTIzNDU2",
		}),
		a.rulingCommand(false, &cobra.Command{
			Use: "skip NAME ID", Short: "Move a transaction to the dead letters",
			Long: "Move all changes of the transaction that stops the line to the dead letters. The sink\n" +
				"lacks them until they are redriven.",
			Example: "  tideline transaction skip orders MTIzNDU2",
		}))
	return command
}

func (a *app) rulingCommand(split bool, command *cobra.Command) *cobra.Command {
	command.Args = arguments(2, 2)
	return a.pipelineCommand(command, func(ctx context.Context, p *pipeline, args []string) error {
		return a.rule(ctx, p, metadata.Ruling{Transaction: args[0], Split: split})
	})
}

// stoppedAt returns the ID of the transaction that stops the line, or "".
func stoppedAt(survey *metadata.Survey) (id string) {
	var latest time.Time
	for _, trouble := range survey.Notes.Sinks {
		if trouble.At.After(latest) {
			id, latest = trouble.Transaction, trouble.At
		}
	}
	return id
}

func (a *app) rule(ctx context.Context, p *pipeline, ruling metadata.Ruling) error {
	switch id := stoppedAt(p.survey); {
	case !p.survey.Pipeline.IsTransactional():
		return failf(exitBadInput, "%s has `sequencing: %s`, which has no line to stop; see `tideline keys %[1]s`",
			p.name, p.survey.Pipeline.Settings.Sequencing)
	case p.state != protocol.Running:
		return fmt.Errorf("%s is %s; only a running pipeline can get past a transaction", p.name, p.state)
	case id == "":
		return failf(exitNotFound, "no transaction stops the line of %s", p.name)
	case id != ruling.Transaction:
		return failf(exitNotFound, "the line of %s is stopped at transaction %s, not at %q",
			p.name, id, ruling.Transaction)
	}
	call, cancel := a.bounded(ctx)
	defer cancel()
	err := p.store.UpdateNotes(call, p.survey.Pipeline.Term, func(n *metadata.Notes) { n.Ruling = ruling })
	if err != nil {
		return p.explain(err)
	}
	pending := fmt.Sprintf("The order stands; `tideline status %s` shows why the line is still stopped.", p.name)
	err = a.await(ctx, p.detector.queue(), pending, func() (bool, error) {
		err := a.resurvey(ctx, p)
		return stoppedAt(p.survey) != ruling.Transaction, err
	})
	if err != nil {
		return err
	}
	result, text := "skipped", "is in the dead letters"
	if ruling.Split {
		result, text = "split", "was applied in parts"
	}
	return a.print(struct {
		Pipeline    string `json:"pipeline"`
		Transaction string `json:"transaction"`
		Result      string `json:"result"`
	}{p.name, ruling.Transaction, result},
		fmt.Sprintf("Transaction %s %s, and the line goes on.", safe(ruling.Transaction), text))
}
