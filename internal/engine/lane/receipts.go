package lane

import (
	"github.com/tideline-cdc/tideline/internal/engine/read/checkpoint"
	"github.com/tideline-cdc/tideline/internal/engine/write"
)

// This file holds a ledger back while a sink that acknowledges later has not stored its changes.
// Their keys and their memory are free as soon as the sink has accepted them.

// An accepted mark is true once its receipt is stored.
type accepted struct {
	mark    checkpoint.Mark
	receipt *write.Receipt
}

// takeReceipt takes one for the writes that have succeeded so far.
func (e *Keyed) takeReceipt() {
	if receipt := e.Queues.Writer.Receipt(); receipt != e.receipt {
		e.receipt = receipt
		go e.awaitReceipt(receipt)
	}
}

func (e *Keyed) awaitReceipt(receipt *write.Receipt) {
	select {
	case <-receipt.Stored():
	case <-e.spillerDone:
		return
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return
	}
	for f := range e.busy {
		f.advance()
	}
}

func (e *Keyed) lastReceipt() *write.Receipt {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.receipt
}

// reach moves the ledger to a mark, now or once the feed's changes so far are stored.
func (f *keyedFeed) reach(mark checkpoint.Mark) {
	switch last := len(f.accepted) - 1; {
	case last >= 0 && f.accepted[last].receipt == f.receipt:
		f.accepted[last].mark = mark
	case last < 0 && f.receipt.IsStored():
		f.ledger.Advance(mark)
	default:
		f.accepted = append(f.accepted, accepted{mark, f.receipt})
	}
}

// passStored moves the ledger over the marks that have come true.
func (f *keyedFeed) passStored() {
	for len(f.accepted) > 0 && f.accepted[0].receipt.IsStored() {
		f.ledger.Advance(f.accepted[0].mark)
		f.accepted = f.accepted[1:]
	}
}
