package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"go.temporal.io/sdk/client"

	"github.com/tideline-cdc/tideline/internal/telemetry"
)

// onLoopback fills in a missing host, so that exposing the port is a choice.
func onLoopback(address string) (string, error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return "", fmt.Errorf("metrics address: want host:port, such as 127.0.0.1:9464: %w", err)
	}
	return net.JoinHostPort(cmp.Or(host, "127.0.0.1"), port), nil
}

// serve serves the endpoint. The worker is ready while running lasts and
// Temporal answers.
func serve(running context.Context, address string, endpoint *telemetry.Endpoint, c client.Client) (closeServer func(), err error) {
	if address, err = onLoopback(address); err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("metrics address: %w", err)
	}
	server := &http.Server{ReadHeaderTimeout: 5 * time.Second, Handler: endpoint.Handler(func(ctx context.Context) error {
		if running.Err() != nil {
			return errors.New("stopping")
		}
		if _, err := c.CheckHealth(ctx, nil); err != nil {
			return fmt.Errorf("cannot reach Temporal: %w", err)
		}
		return nil
	})}
	go func() {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			slog.Error("the metrics endpoint has stopped", "error", err)
		}
	}()
	slog.Info("serving metrics", "address", listener.Addr().String())
	return func() { _ = server.Close() }, nil
}

// probe is a health check for images that have no HTTP client.
func probe(address string) error {
	address, err := onLoopback(address)
	if err != nil {
		return err
	}
	if host, port, _ := net.SplitHostPort(address); net.ParseIP(host).IsUnspecified() {
		address = net.JoinHostPort("127.0.0.1", port)
	}
	response, err := (&http.Client{Timeout: 5 * time.Second}).Get("http://" + address + "/readyz")
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("the worker is not ready: %s", response.Status)
	}
	return nil
}
