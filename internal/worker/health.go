package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/sdk/client"
)

// onLoopback fills in a missing host, so that exposing the port is a choice.
func onLoopback(address string) (string, error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return "", fmt.Errorf("metrics address: want host:port, such as 127.0.0.1:9464: %w", err)
	}
	return net.JoinHostPort(cmp.Or(host, "127.0.0.1"), port), nil
}

// readiness says that the worker is ready while running lasts, Temporal answers and
// checkMetadata passes. Temporal Cloud refuses an API key's health check, which names no namespace.
func readiness(
	running context.Context, c client.Client, namespace string, checkMetadata func(context.Context) error,
) func(context.Context) error {
	request := &workflowservice.DescribeNamespaceRequest{Namespace: cmp.Or(namespace, client.DefaultNamespace)}
	return func(ctx context.Context) error {
		if running.Err() != nil {
			return errors.New("stopping")
		}
		if _, err := c.WorkflowService().DescribeNamespace(ctx, request); err != nil {
			return fmt.Errorf("cannot reach Temporal: %w", err)
		}
		return checkMetadata(ctx)
	}
}

func (w *Worker) serve(address string, handler http.Handler) error {
	address, err := onLoopback(address)
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return fmt.Errorf("metrics address: %w", err)
	}
	server := &http.Server{ReadHeaderTimeout: 5 * time.Second, Handler: handler}
	go func() {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			slog.Error("the metrics endpoint has stopped", "error", err)
		}
	}()
	slog.Info("serving metrics", "address", listener.Addr().String())
	w.stops = append(w.stops, func() { _ = server.Close() })
	return nil
}

// Probe is a health check for images that have no HTTP client.
func Probe(address string) error {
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
