package main

import (
	"fmt"
	"html"
	"strings"
)

// The background is the page's, so these have a contrast near 4:1 on both white and black.
const (
	inkColour    = "#737d8a"
	accentColour = "#2a7fd4"
)

const (
	chartWidth, chartTop, rowHeight = 890, 84, 38
	barLeft, longestBar, barHeight  = 240, 370, 22
	cpuRight, memoryRight           = 765, 880
)

// chart draws runs on one backlog, which come fastest first.
func chart(runs []measurement, cores int) string {
	var svg strings.Builder
	text := func(x, y int, style, content string) {
		fmt.Fprintf(&svg, `<text x="%d" y="%d" %s>%s</text>`+"\n", x, y, style, html.EscapeString(content))
	}
	const title, right = "Changes a second from one change stream", `text-anchor="end"`
	height := chartTop + len(runs)*rowHeight
	fmt.Fprintf(&svg,
		`<svg xmlns="http://www.w3.org/2000/svg" width="%[1]d" height="%[2]d" viewBox="0 0 %[1]d %[2]d" role="img" `+
			`font-family="Helvetica, Arial, sans-serif" font-size="15" fill="%[3]s">`+"\n<title>%[4]s</title>\n",
		chartWidth, height, inkColour, title)
	text(10, 24, `font-size="18" font-weight="bold"`, title)
	text(10, 46, `font-size="13"`, fmt.Sprintf("A simulated backlog of %s changes, one record a message, on %d cores.",
		number(float64(runs[0].Changes)), cores))
	text(cpuRight, chartTop-10, right+` font-size="13"`, "CPU time")
	text(memoryRight, chartTop-10, right+` font-size="13"`, "Peak memory")
	for i, m := range runs {
		colour, weight := inkColour, "normal"
		if strings.HasPrefix(strings.ToLower(m.Name), "tideline") {
			colour, weight = accentColour, "bold"
		}
		top, length := chartTop+i*rowHeight, max(1, int(longestBar*m.Rate/runs[0].Rate))
		style, baseline := fmt.Sprintf(` fill="%s" font-weight="%s"`, colour, weight), top+16
		text(barLeft-12, baseline, right+style, m.Name)
		fmt.Fprintf(&svg, `<rect x="%d" y="%d" width="%d" height="%d" rx="2" fill="%s"/>`+"\n",
			barLeft, top, length, barHeight, colour)
		text(barLeft+length+8, baseline, style, number(m.Rate))
		text(cpuRight, baseline, right+style, fmt.Sprintf("%.1f s", m.CPUSeconds))
		text(memoryRight, baseline, right+style, fmt.Sprintf("%.0f MiB", m.PeakMiB))
	}
	svg.WriteString("</svg>\n")
	return svg.String()
}
