package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/control/supervisor"
	"github.com/tideline-cdc/tideline/internal/engine"
	"github.com/tideline-cdc/tideline/internal/engine/queue"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// An orderEffect is what an order did to the change at the head of a key's queue.
type orderEffect string

const (
	effectDelivered orderEffect = "delivered"
	effectFailed    orderEffect = "failed"
	effectSkipped   orderEffect = "skipped"
)

// A keyOrder follows a retry or a skip to its effect, and is its JSON result.
type keyOrder struct {
	ID     string          `json:"id"`
	Table  string          `json:"table"`
	Key    json.RawMessage `json:"key"`
	Result orderEffect     `json:"result"`
	// DeadLetter is the ID of the change, if it was set aside.
	DeadLetter string `json:"deadLetter,omitempty"`
	Error      string `json:"error,omitempty"`
	// Queued counts the changes that the key still has.
	Queued int64 `json:"queued"`

	before metadata.Key
	change string
	sent   bool
	// heardBy is when the workers have had time to act on an order in bulk. Until
	// then, a failure may be from before it.
	heardBy time.Time
}

func (a *app) retryCommand() *cobra.Command {
	var table string
	command := a.keyOrderCommand(protocol.SignalRetry, &table, &cobra.Command{
		Use: "retry NAME ID...", Short: "Try a key's oldest change, or a held table, again now",
		Long: "Try a key's oldest change again now, and show the result. It exits with 3 if the\n" +
			"sink still refuses it. ID is from `tideline keys`, or is the key's workflow ID.",
		Example: "  tideline keys retry orders 3f9a1c\n" +
			"  tideline keys retry orders --table Invoices\n  tideline keys retry orders --all",
	})
	command.Flags().StringVar(&table, "table", "", "release this held `table`, and retry its held keys")
	command.MarkFlagsMutuallyExclusive("table", "all")
	checkIDs := command.Args
	command.Args = func(command *cobra.Command, args []string) error {
		if table != "" {
			return arguments(1, 1)(command, args)
		}
		return checkIDs(command, args)
	}
	return command
}

func (a *app) skipCommand() *cobra.Command {
	return a.keyOrderCommand(protocol.SignalSkip, new(string), &cobra.Command{
		Use: "skip NAME ID...", Short: "Move a key's oldest change to the dead letters",
		Long: "Move the change that blocks a key to the dead letters, so that its later changes\n" +
			"flow. ID is from `tideline keys`, or is the key's workflow ID.",
	})
}

func (a *app) keyOrderCommand(signal string, table *string, command *cobra.Command) *cobra.Command {
	var all bool
	return a.pipelineCommand(idsOrAll(command, &all, signal+" every held key"),
		func(ctx context.Context, p *pipeline, ids []string) error {
			if p.state != protocol.Running {
				return fmt.Errorf("cannot %s a key of %s: it is %s, and only a running pipeline has key workflows",
					signal, p.name, p.state)
			}
			keys, err := a.chooseKeys(ctx, p, signal, ids, all, *table)
			if err != nil {
				return err
			}
			orders, err := a.prepareOrders(ctx, p, signal, keys)
			if err == nil && signal == protocol.SignalRetry && len(orders) > 0 &&
				(len(ids) == 0 || slices.ContainsFunc(keys, p.needsBulkOrder)) {
				err = a.retryInBulk(ctx, p, orders)
			}
			if err != nil {
				return err
			}
			pending := fmt.Sprintf(
				"The order to %s may still take effect; `tideline keys %s` shows where the keys stand.",
				signal, p.name)
			err = a.await(ctx, p.detector.queue(), pending, func() (bool, error) {
				return a.sendOrders(ctx, p, signal, orders)
			})
			if err != nil {
				return err
			}
			if err := a.print(orders, renderOrders(p.name, orders)); err != nil {
				return err
			}
			if slices.ContainsFunc(orders, func(o *keyOrder) bool { return o.Result == effectFailed }) {
				return errUnhealthy
			}
			return nil
		})
}

func isOfHeldTable(key metadata.Key) bool { return key.ErrorClass == metadata.TableRefused }

func (a *app) chooseKeys(
	ctx context.Context, p *pipeline, signal string, ids []string, all bool, table string,
) ([]metadata.Key, error) {
	keys, err := a.queuedKeys(ctx, p)
	if err != nil {
		return nil, err
	}
	skipping := signal == protocol.SignalSkip
	hint := fmt.Sprintf("`tideline keys %s` lists them", p.name)
	switch {
	case all: // not those that merely fail, which in an outage is every key
		return slices.DeleteFunc(keys, func(key metadata.Key) bool {
			return !key.Held && (skipping || !isOfHeldTable(key))
		}), nil
	case table != "":
		keys = slices.DeleteFunc(keys, func(key metadata.Key) bool {
			return !isTroubled(key) || !strings.EqualFold(key.Table, table)
		})
		if len(keys) == 0 {
			return nil, failf(exitNotFound, "neither table %q nor any of its keys is held; %s", table, hint)
		}
		return keys, nil
	}
	for i, id := range ids {
		ids[i] = path.Base(id) // a workflow ID ends with the key's
	}
	keys = slices.DeleteFunc(keys, func(key metadata.Key) bool { return !isTroubled(key) })
	keys, err = choose(keys, func(key metadata.Key) string { return key.Hash }, ids, "held or failing key", hint)
	if i := slices.IndexFunc(keys, metadata.Key.IsTable); i >= 0 && skipping {
		return nil, failf(exitBadInput, "%s is the whole table %s, which cannot be skipped; "+
			"to set its changes aside, exclude it in source.tables", shortID(keys[i].Hash), keys[i].Table)
	}
	return keys, err
}

func (a *app) prepareOrders(ctx context.Context, p *pipeline, signal string, keys []metadata.Key) ([]*keyOrder, error) {
	// headBytes bounds the reading of heads, whose IDs only tell a dead letter from a delivery.
	const headBytes = 256 << 20
	var peeks []metadata.Peek
	for _, key := range keys {
		if !key.IsTable() && p.maySetAside(signal) {
			peeks = append(peeks, metadata.Peek{Key: key.KeyStatus, N: 1})
		}
	}
	ctx, cancel := context.WithTimeout(ctx, a.timeout)
	defer cancel()
	heads, err := p.store.Peek(ctx, p.name, headBytes, peeks...)
	orders := []*keyOrder{}
	for _, key := range keys {
		order := &keyOrder{ID: key.Hash, Table: key.Table, Key: viewKey(p.name, key).Key, before: key}
		for _, item := range heads[key.Hash] {
			change, _ := item.Change() // a damaged one has no ID, and is never a dead letter
			order.change = change.ID
		}
		orders = append(orders, order)
	}
	return orders, p.explain(err)
}

// maySetAside reports whether an order can make a change a dead letter.
func (p *pipeline) maySetAside(signal string) bool {
	return signal == protocol.SignalSkip || p.survey.Pipeline.Settings.OnBadChange == tideline.DeadLetter
}

func (p *pipeline) needsBulkOrder(key metadata.Key) bool {
	return isOfHeldTable(key) || !p.survey.Pipeline.HasWorkflow(key.KeyStatus)
}

// retryInBulk has the workers release held tables. The drainer then tries all the keys
// that have no workflow.
func (a *app) retryInBulk(ctx context.Context, p *pipeline, orders []*keyOrder) error {
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	err := p.store.UpdateNotes(ctx, p.survey.Pipeline.Term, func(n *metadata.Notes) { n.RetryAt = p.survey.At })
	if err != nil {
		return p.explain(err)
	}
	var pause time.Duration
	for _, order := range orders {
		if !p.survey.Pipeline.HasWorkflow(order.before.KeyStatus) {
			order.sent, order.heardBy = true, time.Now().Add(2*engine.OrderDelay)
		} else if isOfHeldTable(order.before) || len(orders) > p.survey.Pipeline.Settings.Limits.KeysInFlight {
			// Its worker must have heard the order first, to release the table or to write many keys together.
			pause = engine.OrderDelay
		}
	}
	return wait.Sleep(ctx, pause)
}

// sendOrders sends the signals that are unsent, and reports whether all have had their effect.
func (a *app) sendOrders(ctx context.Context, p *pipeline, signal string, orders []*keyOrder) (done bool, err error) {
	queued, err := a.queuedKeys(ctx, p)
	if err != nil {
		return false, err
	}
	keys := make(map[string]metadata.Key, len(queued))
	for _, key := range queued {
		keys[key.Hash] = key
	}
	// Reading thousands of keys again at once would slow the workers that are releasing them.
	if err := wait.Sleep(ctx, time.Duration(len(queued))*time.Millisecond/2); err != nil {
		return false, err
	}
	done = true
	for _, order := range orders {
		if order.Result == "" {
			if err := a.observe(ctx, p, signal, order, keys[order.ID]); err != nil {
				return false, p.explain(err)
			}
		}
		if order.Result != "" {
			continue
		}
		done = false
		if !order.sent {
			if err := a.send(ctx, p, signal, order); err != nil {
				return false, err
			}
		}
	}
	return done, nil
}

// send leaves the order unsent if the key's workflow has yet to be started. Of many held
// keys, not all get one.
func (a *app) send(ctx context.Context, p *pipeline, signal string, order *keyOrder) (err error) {
	if signal == protocol.SignalSkip && !p.survey.Pipeline.HasWorkflow(order.before.KeyStatus) {
		ctx, cancel := a.bounded(ctx)
		defer cancel()
		err = p.explain(queue.Skip(ctx, p.store, p.survey.Pipeline, order.before))
	} else {
		err = a.signal(ctx, supervisor.KeyWorkflowID(p.name, order.before.KeyStatus), signal)
	}
	order.sent = err == nil
	if isMissing(err) {
		return nil
	}
	return err
}

// observe sets the order's result once the key's row shows one. Looking before
// signalling keeps a skip from taking a later change than the one that was meant.
func (a *app) observe(ctx context.Context, p *pipeline, signal string, order *keyOrder, now metadata.Key) error {
	order.Queued = now.Depth()
	if now.Head == order.before.Head {
		if !order.sent {
			order.before = now
		} else if signal == protocol.SignalRetry && now.VisitedAt.After(order.before.VisitedAt) &&
			now.ErrorClass != "" && time.Now().After(order.heardBy) {
			order.Result, order.Error = effectFailed, now.Error
		}
		return nil
	}
	if !p.maySetAside(signal) {
		order.Result = effectDelivered
		return nil
	}
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	letter, _, err := p.store.DeadLetter(ctx, p.name, order.change)
	switch {
	case err == nil && letter.CreatedAt.After(order.before.VisitedAt):
		order.Result, order.DeadLetter = effectSkipped, letter.ID
	case err == nil, errors.Is(err, metadata.ErrNotFound):
		order.Result = effectDelivered
	default:
		return err
	}
	return nil
}

func renderOrders(pipeline string, orders []*keyOrder) string {
	if len(orders) == 0 {
		return fmt.Sprintf("No key of %s is held.", pipeline)
	}
	var b strings.Builder
	for _, order := range orders {
		fmt.Fprintf(&b, "%s  %s: ", shortID(order.ID), nameRow(order.Table, order.Key))
		switch order.Result {
		case effectDelivered:
			b.WriteString("the sink took the change")
		case effectSkipped:
			b.WriteString("the change is now dead letter " + shortID(order.DeadLetter))
		default:
			b.WriteString("it failed again\n  " + safe(strings.TrimSpace(order.Error)))
		}
		if order.Result != effectFailed && order.Queued > 0 {
			b.WriteString("; " + quantity(order.Queued, "later change") + " to go")
		}
		b.WriteString("\n")
	}
	return b.String()
}
