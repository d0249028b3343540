package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

const (
	expressName = "Tideline express"
	tailName    = "spanner-change-streams-tail"
	// expressMemoryMiB is the target for a backlog of any length.
	expressMemoryMiB = 256
	// One run is over in seconds, too soon to even out a host's noise, so the
	// median of several stands for Tideline.
	tidelineRuns = 3
)

// standard is a backlog of one-row records. Most change a row that an earlier
// one did, so that there is an order to check.
func (b *bench) standard() simulator.Workload {
	changes := b.scaled(600_000, 1000)
	return simulator.Workload{
		Config:     simulator.Config{DiscardTruth: true},
		Seed:       1,
		Partitions: 8,
		Backlog:    changes,
		Keys:       changes / 2,
		ValueBytes: 200,
	}
}

func (r *rig) serveStandard(ctx context.Context) (_ *simulator.Stream, err error) {
	if r.backlog == nil {
		r.backlog, err = simulator.Generate(r.standard())
		if err != nil {
			return nil, err
		}
	}
	return r.serve(ctx, r.backlog)
}

// A readingOf names one reader's run on the standard backlog.
type readingOf struct {
	reader string
	packed bool
}

// readStandard returns a reader's run on the standard backlog. It is made once,
// by the first scenario that asks.
func (r *rig) readStandard(
	ctx context.Context, reader string, run func(*simulator.Stream) (measurement, error),
) (measurement, error) {
	which := readingOf{reader, r.packed}
	if _, made := r.readings[which]; !made {
		stream, err := r.serveStandard(ctx)
		if err != nil {
			return measurement{}, err
		}
		m, err := run(stream)
		if err != nil {
			return m, err
		}
		r.readings[which] = m
	}
	r.Readers = append(r.Readers, r.readings[which])
	return r.readings[which], nil
}

// median makes several runs, and records the middle one under the name.
func (r *rig) median(name string, run func(name string) (measurement, error)) (_ measurement, err error) {
	runs := make([]measurement, tidelineRuns)
	for i := range runs {
		runs[i], err = run(fmt.Sprint(name, ", run ", i+1))
		if err != nil {
			return measurement{}, err
		}
	}
	slices.SortFunc(runs, fastestFirst)
	middle := runs[len(runs)/2]
	middle.Name = name
	r.record(middle)
	return middle, nil
}

func fastestFirst(a, b measurement) int { return cmp.Compare(b.Rate, a.Rate) }

func (r *rig) standardTideline(ctx context.Context, sequencing tideline.Sequencing) (measurement, error) {
	name := "Tideline " + string(sequencing)
	return r.readStandard(ctx, name, func(stream *simulator.Stream) (measurement, error) {
		return r.median(name, func(name string) (measurement, error) {
			return r.runTideline(ctx, name, stream, sequencing)
		})
	})
}

func (r *rig) standardExpress(ctx context.Context) (measurement, error) {
	return r.standardTideline(ctx, tideline.SequencingExpress)
}

func (r *rig) standardTail(ctx context.Context) (measurement, error) {
	return r.readStandard(ctx, tailName, func(stream *simulator.Stream) (measurement, error) {
		return r.runTail(ctx, stream)
	})
}

func (r *rig) standardDropper(ctx context.Context, name, role string) (measurement, error) {
	return r.readStandard(ctx, name, func(stream *simulator.Stream) (measurement, error) {
		return r.runDropper(ctx, name, role, stream)
	})
}

func (r *rig) express(ctx context.Context) error {
	delete(r.readings, readingOf{reader: expressName}) // this server must see the runs, to count their actions
	m, err := r.standardExpress(ctx)
	if err != nil {
		return err
	}
	billed, err := r.actionsSoFar(ctx)
	if err != nil {
		return err
	}
	fmt.Println("  actions:", billed)
	r.under("`express`: peak memory", m.PeakMiB, expressMemoryMiB, "MiB")
	r.under("`express`: Temporal actions for a million changes",
		billed.total()/float64(tidelineRuns*m.Changes)*1e6, 1000, "")
	return nil
}

// ratios are express's rate against those of the other readers.
type ratios struct{ bare, official, tail float64 }

func (r *rig) compareReaders(ctx context.Context) (ratios, error) {
	express, err := r.standardExpress(ctx)
	if err != nil {
		return ratios{}, err
	}
	bare, err := r.standardDropper(ctx, "bare gRPC, dropping bytes", roleBare)
	if err != nil {
		return ratios{}, err
	}
	official, err := r.standardDropper(ctx, officialName, roleClient)
	if err != nil {
		return ratios{}, err
	}
	tail, err := r.standardTail(ctx)
	return ratios{express.Rate / bare.Rate, express.Rate / official.Rate, express.Rate / tail.Rate}, err
}

func (r *rig) peers(ctx context.Context) error {
	against, err := r.compareReaders(ctx)
	if err != nil {
		return err
	}
	r.atLeast("`express`: rate against "+tailName, against.tail, 10, "x")
	r.atLeast("`express`: rate against the official client", against.official, 2, "x")
	r.note("`express`: rate against bare gRPC", against.bare, "x")
	return nil
}

func (r *rig) packedPeers(ctx context.Context) error {
	r.packed = true
	against, err := r.compareReaders(ctx)
	if err != nil {
		return err
	}
	r.note("`express`, full messages: rate against "+tailName, against.tail, "x")
	r.note("`express`, full messages: rate against the official client", against.official, "x")
	return nil
}

func (r *rig) transaction(ctx context.Context) error {
	express, err := r.standardExpress(ctx)
	if err != nil {
		return err
	}
	m, err := r.standardTideline(ctx, tideline.SequencingTransaction)
	if err != nil {
		return err
	}
	r.atLeast("`transaction`: rate against `express`", m.Rate/express.Rate, 0.5, "x")
	r.atMost("`transaction`: peak memory", m.PeakMiB, expressMemoryMiB, "MiB")
	return nil
}

func (r *rig) tails(ctx context.Context) error {
	const name = "tideline tail"
	peer, err := r.standardTail(ctx)
	if err != nil {
		return err
	}
	own, err := r.readStandard(ctx, name, func(stream *simulator.Stream) (measurement, error) {
		return r.median(name, func(name string) (measurement, error) { return r.runOwnTail(ctx, name, stream) })
	})
	if err != nil {
		return err
	}
	r.atLeast("`tideline tail`: rate against "+tailName, own.Rate/peer.Rate, 5, "x")
	return nil
}
