package main

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// removalTimeout lets a database that is still being created become one that can be dropped.
	removalTimeout = 10 * time.Minute
	// removalAttempts gets past a rate limit or a broken connection.
	removalAttempts = 3
)

// An inventory lists what a trial has made, or may have made: a request that
// got no answer can still have worked. Nothing else is ever removed.
type inventory []item

type item struct {
	what string
	// remove returns nil if the item does not exist.
	remove func(context.Context) error
}

func (in *inventory) add(what string, remove func(context.Context) error) {
	*in = append(*in, item{what, remove})
}

// removeAll tries every item, and returns an error that names each one that is left.
func (in inventory) removeAll(ctx context.Context) []error {
	if len(in) == 0 {
		return nil
	}
	progress("Removing what the run created")
	ctx, cancel := context.WithTimeout(ctx, removalTimeout)
	defer cancel()
	left := make([]error, len(in))
	var removals sync.WaitGroup
	for i, item := range in {
		removals.Go(func() { left[i] = item.removeWithRetries(ctx) })
	}
	removals.Wait()
	return slices.DeleteFunc(left, func(err error) bool { return err == nil })
}

func (it item) removeWithRetries(ctx context.Context) error {
	for attempt := 1; ; attempt++ {
		err := it.remove(ctx)
		if err == nil {
			return nil
		}
		if attempt == removalAttempts || ctx.Err() != nil {
			return fmt.Errorf("%s: %w", it.what, err)
		}
		_ = wait.Sleep(ctx, time.Duration(attempt)*time.Second) // if ctx ends, so does the next attempt
	}
}

// uninterrupted is the context of a request that creates something. If Ctrl-C cut it
// short, it could take effect after the removal had found nothing.
func uninterrupted(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), callTimeout)
}
