//go:build kubernetes

// `make test-kubernetes` runs this, with etcd, kube-apiserver and kubectl on PATH.
package deploy_test

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/local"
)

// A cluster is an API server with no nodes: it validates and admits, and runs nothing.
type cluster struct {
	*local.Server
	token string
}

func (c *cluster) kubectl(ctx context.Context, input string, args ...string) (string, error) {
	command := exec.CommandContext(ctx, "kubectl", append([]string{
		"--kubeconfig", os.DevNull, "--cache-dir", filepath.Join(c.Dir, "cache"),
		"--server", "https://" + c.Addr, "--token", c.token,
		"--certificate-authority", filepath.Join(c.Dir, "apiserver.crt"),
		"--namespace", "default", "--warnings-as-errors",
	}, args...)...)
	command.Stdin = strings.NewReader(input)
	output, err := command.CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%w: %s", err, output)
	}
	return string(output), nil
}

func startEtcd(t *testing.T) string {
	etcd, err := local.NewServer("etcd", func(context.Context, string) error { return nil })
	require.NoError(t, err)
	t.Cleanup(etcd.Stop)
	peers, err := local.FreeAddr()
	require.NoError(t, err)
	require.NoError(t, etcd.Listen(t.Context(), func(string) local.Command {
		return local.Command{Path: "etcd", Dir: etcd.Dir, Args: []string{
			"--listen-client-urls=http://" + etcd.Addr,
			"--advertise-client-urls=http://" + etcd.Addr, "--listen-peer-urls=http://" + peers,
			"--initial-advertise-peer-urls=http://" + peers, "--initial-cluster=default=http://" + peers,
		}}
	}))
	return "http://" + etcd.Addr
}

func startCluster(t *testing.T) *cluster {
	etcd, c := startEtcd(t), &cluster{token: rand.Text()}
	var err error
	c.Server, err = local.NewServer("kube-apiserver", func(ctx context.Context, _ string) error {
		_, err := c.kubectl(ctx, "", "get", "--raw", "/api/v1/namespaces/default")
		return err
	})
	require.NoError(t, err)
	t.Cleanup(c.Stop)

	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	der, err := x509.MarshalECPrivateKey(key)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(c.Dir, "key"),
		pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der}), 0o600))
	require.NoError(t,
		os.WriteFile(filepath.Join(c.Dir, "tokens"), []byte(c.token+",test,test,system:masters\n"), 0o600))
	require.NoError(t, c.Listen(t.Context(), func(port string) local.Command {
		return local.Command{Path: "kube-apiserver", Dir: c.Dir, Args: []string{
			"--etcd-servers=" + etcd, "--bind-address=" + local.Loopback, "--secure-port=" + port, "--cert-dir=.",
			"--advertise-address=" + local.Loopback, "--endpoint-reconciler-type=none",
			"--service-cluster-ip-range=10.0.0.0/24",
			"--token-auth-file=tokens", "--authorization-mode=RBAC",
			"--service-account-issuer=test", "--service-account-key-file=key", "--service-account-signing-key-file=key",
		}}
	}))
	return c
}

func TestARealAPIServerAdmitsTheManifestUnderTheRestrictedPolicy(t *testing.T) {
	manifest, err := os.ReadFile("kubernetes.yaml")
	require.NoError(t, err)
	c, ctx := startCluster(t), t.Context()
	_, err = c.kubectl(ctx, "", "label", "namespace", "default",
		"pod-security.kubernetes.io/enforce=restricted", "pod-security.kubernetes.io/warn=restricted")
	require.NoError(t, err)

	for _, mistake := range []struct{ right, wrong, cause string }{
		{"livenessProbe", "livelinessProbe", "unknown field"},
		{"{name: secrets, mountPath", "{name: secret, mountPath", "Not found"},
		{"allowPrivilegeEscalation: false", "allowPrivilegeEscalation: true", "PodSecurity"},
	} {
		_, err := c.kubectl(ctx, strings.Replace(string(manifest), mistake.right, mistake.wrong, 1),
			"apply", "--validate=strict", "--dry-run=server", "-f", "-")
		require.ErrorContains(t, err, mistake.cause, "the server does check")
	}

	created, err := c.kubectl(ctx, string(manifest), "apply", "--validate=strict", "-f", "-")
	require.NoError(t, err)
	require.Equal(t, 3, strings.Count(created, " created\n"), created)

	// No controller runs, so the pod that one would make is made here.
	spec, err := c.kubectl(ctx, "", "get", "deployment", "tideline-worker", "-o", "jsonpath={.spec.template.spec}")
	require.NoError(t, err)
	_, err = c.kubectl(ctx, `{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "worker"}, "spec": `+spec+`}`,
		"create", "-f", "-")
	require.NoError(t, err)
}
