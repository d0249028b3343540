package main

import (
	"context"
	"net"
	"net/url"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/local"
)

// This file puts a network's delay between a worker and everything that it calls.

const roundTrip = 5 * time.Millisecond

// distant returns an address that leads to a server, half a round trip away.
func (r *rig) distant(ctx context.Context, server string) (string, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(local.Loopback, "0"))
	if err != nil {
		return "", err
	}
	r.atClose(func() { _ = listener.Close() })
	go func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			far, err := new(net.Dialer).DialContext(ctx, "tcp", server)
			if err != nil {
				_ = near.Close() // which tells the worker
				continue
			}
			go relay(far, near)
			go relay(near, far)
		}
	}()
	return listener.Addr().String(), nil
}

// relay delays what it copies, and goes on reading meanwhile, as a long wire would.
func relay(to, from net.Conn) {
	type packet struct {
		bytes []byte
		due   time.Time
	}
	wire := make(chan packet, 1024)
	go func() {
		defer close(wire)
		buffer := make([]byte, 256<<10)
		for {
			n, err := from.Read(buffer)
			if err != nil {
				return
			}
			wire <- packet{append([]byte(nil), buffer[:n]...), time.Now().Add(roundTrip / 2)}
		}
	}()
	for p := range wire {
		time.Sleep(time.Until(p.due))
		_, _ = to.Write(p.bytes) // the other direction ends with a broken connection
	}
	_ = to.Close()
}

// moveAway has the trial's worker reach Spanner and Temporal across the delay.
func (t *trial) moveAway(ctx context.Context) error {
	for variable, server := range map[string]string{
		"SPANNER_EMULATOR_HOST": t.rig.simulator.Addr,
		"TEMPORAL_ADDRESS":      t.rig.temporal.Addr,
	} {
		addr, err := t.rig.distant(ctx, server)
		if err != nil {
			return err
		}
		t.command.Env = append(t.command.Env, variable+"="+addr)
	}
	return nil
}

func (r *rig) roundTrips(ctx context.Context) error {
	near, err := r.standardAuto(ctx)
	if err != nil {
		return err
	}
	stream, err := r.serveStandard(ctx)
	if err != nil {
		return err
	}
	t, err := r.newTrial(ctx, stream, tideline.SequencingAuto)
	if err != nil {
		return err
	}
	t.delaySink(roundTrip)
	if err := t.moveAway(ctx); err != nil {
		return err
	}
	far, err := t.run(ctx, "auto, 5 ms from everything")
	if err != nil {
		return err
	}
	r.note("`auto`, 5 ms round trips: rate against none", far.Rate/near.Rate, "x")
	if err := r.distantDelays(ctx, "5 changes a second", 5); err != nil {
		return err
	}
	return r.distantDelays(ctx, "2,000 changes a second", 2000)
}

func (r *rig) distantDelays(ctx context.Context, load string, rate int) error {
	const partitions, seconds, keys = 8, 10, 10_000
	l, err := r.newLive(ctx, tideline.SequencingAuto, partitions)
	if err != nil {
		return err
	}
	webhook, err := url.Parse(l.settings.Sink.URL)
	if err != nil {
		return err
	}
	webhook.Host, err = r.distant(ctx, webhook.Host)
	if err != nil {
		return err
	}
	l.settings.Sink.URL = webhook.String()
	if err := l.moveAway(ctx); err != nil {
		return err
	}
	if err := l.open(ctx); err != nil {
		return err
	}
	delays, err := l.delays(ctx, rate, r.scaled(seconds*rate, 10), keys)
	if err != nil {
		return err
	}
	label := "`auto`, 5 ms round trips, " + load + ": commit to webhook, "
	r.note(label+"median", percentile(delays, 0.5), "ms")
	r.note(label+"p99", percentile(delays, 0.99), "ms")
	return l.end(ctx, tally.exactly)
}
