package workflows

import (
	"errors"

	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/workflow"

	"github.com/tideline-cdc/tideline/internal/protocol"
)

// An offer is an activity that is scheduled again at once if its worker gives an excuse,
// so that another gets it. A retry policy would wait a second or more each time.
type offer struct {
	workflow.Future
	schedule func() workflow.Future
}

// offerActivity takes its input untyped, as the SDK does.
func offerActivity(ctx workflow.Context, options workflow.ActivityOptions, name string, input any) offer {
	ctx = workflow.WithActivityOptions(ctx, options)
	schedule := func() workflow.Future { return workflow.ExecuteActivity(ctx, name, input) }
	return offer{schedule(), schedule}
}

func (o offer) Get(ctx workflow.Context, result any) error {
	err := o.Future.Get(ctx, result)
	for offers := 1; offers < protocol.MostOffers && excuseOf(err) != nil; offers++ {
		err = o.schedule().Get(ctx, result)
	}
	return err
}

// excuseOf returns nil unless an activity's error is an excuse.
func excuseOf(err error) (excuse *protocol.Excuse) {
	failure, ok := errors.AsType[*temporal.ApplicationError](err)
	if ok && failure.Type() == protocol.ErrorExcused {
		_ = failure.Details(&excuse) // without them it is a failure like any other
	}
	return excuse
}
