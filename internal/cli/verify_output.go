package cli

import (
	"bytes"
	"fmt"
	"strings"
	"time"

	"github.com/schollz/progressbar/v3"

	"github.com/tideline-cdc/tideline/internal/replica/drift"
	"github.com/tideline-cdc/tideline/internal/replica/verify"
)

// A verifyOutput prints findings as they come, since there may be one for each
// row. With --json they still make one document.
type verifyOutput struct {
	*app
	pipeline string
	findings int
	warnings []drift.Finding
	step     string
	bar      *progressbar.ProgressBar
}

func (o *verifyOutput) progress(p verify.Progress) {
	if p.Total == 0 {
		return
	}
	if p.Step != o.step {
		o.clearBar()
		o.step = p.Step
		o.bar = progressbar.NewOptions64(p.Total,
			progressbar.OptionSetWriter(o.stderr),
			progressbar.OptionSetDescription(safe(p.Step)),
			progressbar.OptionSetWidth(barWidth),
			progressbar.OptionShowCount(),
			progressbar.OptionThrottle(100*time.Millisecond),
			progressbar.OptionClearOnFinish())
	}
	if p.Total != o.bar.GetMax64() {
		o.bar.ChangeMax64(p.Total)
	}
	_ = o.bar.Set64(p.Done) // a broken terminal is no reason to stop
}

func (o *verifyOutput) clearBar() {
	if o.bar != nil {
		_ = o.bar.Clear() // as in progress
	}
	o.step, o.bar = "", nil
}

// warn says how the source has moved away from the pipeline's settings, which no
// comparison of rows shows.
func (o *verifyOutput) warn(warnings []drift.Finding) {
	o.warnings = warnings
	for _, warning := range warnings {
		fmt.Fprintln(o.stderr, "warning:", safe(warning.Text))
	}
}

func (o *verifyOutput) finding(f verify.Finding) error {
	o.clearBar()
	o.findings++
	if o.json {
		before := ",\n"
		if o.findings == 1 {
			before = `{"findings":[` + "\n"
		}
		text, err := compactJSON(f)
		if err == nil {
			_, err = fmt.Fprint(o.stdout, before, text)
		}
		return err
	}
	line := fmt.Sprintf("%-9s  %s %s", f.Kind, f.Table, f.Key)
	if f.ID != "" {
		line = fmt.Sprintf("%-9s  %s ID %q", f.Kind, f.Table, f.ID)
	}
	if len(f.Columns) > 0 {
		line += "  in " + strings.Join(f.Columns, ", ")
	}
	if f.Repaired {
		line += "  (repaired)"
	} else if f.Reason != "" {
		line += "  (" + f.Reason + ")"
	}
	_, err := fmt.Fprintln(o.stdout, safe(line))
	return err
}

// finish prints the summary. After a failure it only closes what was begun.
func (o *verifyOutput) finish(summary verify.Summary, failure error) error {
	o.clearBar()
	switch {
	case failure != nil && (!o.json || o.findings == 0):
		return nil
	case !o.json:
		_, err := fmt.Fprintln(o.stdout, o.verdict(summary))
		return err
	}
	rest, err := compactJSON(struct {
		Pipeline string `json:"pipeline"`
		Complete bool   `json:"complete"`
		verify.Summary
		Warnings []drift.Finding `json:"warnings,omitempty"`
	}{o.pipeline, failure == nil, summary, o.warnings})
	if err != nil {
		return err
	}
	before := "\n],"
	if o.findings == 0 {
		before = `{"findings":[],`
	}
	_, err = fmt.Fprintln(o.stdout, before+strings.TrimPrefix(rest, "{"))
	return err
}

func compactJSON[T any](value T) (string, error) {
	var b bytes.Buffer
	err := writeJSON(&b, value, false)
	return strings.TrimSpace(b.String()), err
}

func (o *verifyOutput) verdict(s verify.Summary) string {
	scope := fmt.Sprintf("%s: compared %s in %s", o.pipeline, quantity(s.Rows, "row"), quantity(s.Tables, "table"))
	if !s.AsOf.IsZero() {
		scope += " as of " + formatTime(s.AsOf)
	}
	var counts []string
	for _, c := range []struct {
		n    int64
		what string
	}{
		{s.Missing, "missing"},
		{s.Extra, "extra"},
		{s.Differing, "differing"},
		{s.Repaired, "repaired"},
		{s.Unchecked, "not checked"},
	} {
		if c.n > 0 {
			counts = append(counts, number(c.n)+" "+c.what)
		}
	}
	colours := paletteOf(o.stdout)
	switch found := strings.Join(counts, ", "); {
	case s.Differences() > 0:
		return scope + "; " + colours.bad(found)
	case found != "":
		return scope + "; " + colours.warn(found)
	default:
		return scope + "; " + colours.good("no differences")
	}
}
