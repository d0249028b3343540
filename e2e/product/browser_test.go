package product_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
)

// A browser is headless Chromium. The tests need a few commands of the WebDriver
// protocol, which is less than any client library costs to compile.
type browser struct {
	t   *testing.T
	bed *testbed.Bed
	url string
}

type object = map[string]any

const (
	// noDetails is what a page shows, for good, once a query of its workflow has failed.
	noDetails = "No Current Details"

	lookEvery = 200 * time.Millisecond // reading the page takes the CPU from rendering it
	// idleLooks is how often a wait looks at a page that has all its answers. Counting
	// these, and not the time, fails a hopeless wait in seconds and bears a slow host.
	idleLooks = 40
)

// watchRequests runs before a page's own scripts. The poll for new history events
// is always open, so it does not count.
const watchRequests = `
	const plainFetch = window.fetch;
	window.requests = {open: 0, failures: []};
	window.fetch = async (resource, options) => {
		const url = String(resource.url ?? resource);
		const weight = url.includes("waitNewEvent=true") ? 0 : 1;
		requests.open += weight;
		try {
			const response = await plainFetch(resource, options);
			if (!response.ok) {
				requests.failures.push(response.status + " " + url + " " + await response.clone().text());
			}
			return response;
		} finally {
			requests.open -= weight;
		}
	};`

func startBrowser(b *testbed.Bed) *browser {
	t := b.T
	const install = "run `apt-get install chromium chromium-driver`"
	chromium, err := exec.LookPath("chromium")
	require.NoError(t, err, install)
	driver, err := exec.LookPath("chromedriver")
	require.NoError(t, err, install)
	addr, err := devstack.FreeAddr()
	require.NoError(t, err)
	_, port, err := net.SplitHostPort(addr)
	require.NoError(t, err)
	home := t.TempDir()
	start(t, devstack.Command{
		Path: driver, Args: []string{"--port=" + port}, LogFile: filepath.Join(home, "driver.log"),
		Env: []string{"XDG_CONFIG_HOME=" + home, "XDG_CACHE_HOME=" + home},
	})
	b.Until("chromedriver answers", func() bool {
		status, _ := get(addr, "/status")
		return status == http.StatusOK
	})

	args := []string{
		"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
		"--disable-component-update", "--disable-sync", "--disable-dev-shm-usage", "--hide-scrollbars",
		"--window-size=1440,930", "--user-data-dir=" + filepath.Join(home, "profile"),
		// With a pipe, the browser ends when its driver does.
		"--remote-debugging-pipe",
		// Nothing but loopback can be reached.
		"--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
	}
	if os.Geteuid() == 0 {
		args = append(args, "--no-sandbox") // Chromium does not start as root otherwise
	}
	br := &browser{t, b, "http://" + addr + "/session"}
	br.url += "/" + command[struct{ SessionID string }](br, http.MethodPost, "", object{
		"capabilities": object{"alwaysMatch": object{"goog:chromeOptions": object{"binary": chromium, "args": args}}},
	}).SessionID
	t.Cleanup(func() {
		if t.Failed() {
			page := br.look()
			t.Logf("the page shows:\n%s\nits failed requests: %q", page.Text, page.Failures)
		}
		command[struct{}](br, http.MethodDelete, "", nil)
	})
	command[struct{}](br, http.MethodPost, "/goog/cdp/execute", object{
		"cmd": "Page.addScriptToEvaluateOnNewDocument", "params": object{"source": watchRequests},
	})
	return br
}

func command[Value any](br *browser, method, path string, parameters object) Value {
	br.t.Helper()
	var body bytes.Buffer
	if parameters != nil {
		require.NoError(br.t, json.NewEncoder(&body).Encode(parameters))
	}
	request, err := http.NewRequest(method, br.url+path, &body)
	require.NoError(br.t, err)
	response, err := (&http.Client{Timeout: testbed.Patience}).Do(request)
	require.NoError(br.t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	require.NoError(br.t, err)
	require.Equal(br.t, http.StatusOK, response.StatusCode, "%s", text)
	var answer struct{ Value Value }
	require.NoError(br.t, json.Unmarshal(text, &answer))
	return answer.Value
}

func (br *browser) open(url string) {
	command[struct{}](br, http.MethodPost, "/url", object{"url": url})
}

// A view is the open page at one moment.
type view struct {
	Text string
	// Loading is true while the page is blank, or waits for an answer.
	Loading  bool
	Failures []string
}

// look reads the frames too, since the UI renders Markdown in them.
func (br *browser) look() view {
	return command[view](br, http.MethodPost, "/execute/sync", object{"args": []string{}, "script": `
		const frames = [...document.querySelectorAll("iframe")].map(frame => frame.contentDocument);
		const texts = [document, ...frames].map(page => page?.body?.innerText ?? "");
		return {
			text: texts.join("\n"),
			loading: texts[0].trim() === "" || window.requests?.open > 0,
			failures: window.requests?.failures,
		};`})
}

// until waits for a condition for as long as the page may still come to meet it.
func (br *browser) until(what string, condition func(text string) bool) {
	br.t.Helper()
	for began, idle := time.Now(), 0; ; {
		time.Sleep(lookEvery)
		page := br.look()
		require.False(br.t, strings.Contains(page.Text, noDetails), "a query failed before %s", what)
		if condition(page.Text) {
			return
		}
		if !page.Loading {
			idle++
		}
		require.Less(br.t, idle, idleLooks, "the page has loaded, so it is no use waiting until %s", what)
		require.Less(br.t, time.Since(began), testbed.Patience, "gave up waiting until %s", what)
	}
}

// element waits for the last control that a selector finds, if it has the text, and returns its path.
func (br *browser) element(selector, text string) (path string) {
	br.t.Helper()
	br.until(fmt.Sprintf("the page has %s %q", selector, text), func(string) bool {
		for _, id := range command[map[string]string](br, http.MethodPost,
			"/execute/sync", object{"args": []string{selector, text},
				"script": `
			return [...document.querySelectorAll(arguments[0])]
				.findLast(e => e.checkVisibility() && !e.disabled && e.innerText.includes(arguments[1])) ?? null;`}) {
			path = "/element/" + id
		}
		return path != ""
	})
	return path
}

func (br *browser) click(text string) {
	br.t.Helper()
	command[struct{}](br, http.MethodPost,
		br.element("button, [role=menuitem], [role=option], tr", text)+"/click", object{})
}

// choose opens a list, and picks one of its options.
func (br *browser) choose(selector, option string) {
	br.t.Helper()
	command[struct{}](br, http.MethodPost, br.element(selector, "")+"/click", object{})
	br.click(option)
}

func (br *browser) saveScreenshot(dir, name string) {
	png := command[[]byte](br, http.MethodGet, "/screenshot", nil)
	require.NoError(br.t, os.WriteFile(filepath.Join(dir, name+".png"), png, 0o644))
}
