package docs_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	link        = regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`)
	heading     = regexp.MustCompile(`(?m)^#+ (.*)`)
	notInAnchor = regexp.MustCompile(`[^\w -]`)
)

func anchorsOf(page []byte) (anchors []string) {
	for _, match := range heading.FindAllSubmatch(page, -1) {
		title := notInAnchor.ReplaceAllString(strings.ToLower(string(match[1])), "")
		anchors = append(anchors, strings.ReplaceAll(title, " ", "-"))
	}
	return anchors
}

func TestEveryLinkLeadsSomewhere(t *testing.T) {
	for _, pattern := range []string{"../*.md", "../*/*.md", "*/*.md"} {
		pages, err := filepath.Glob(pattern)
		require.NoError(t, err)
		require.NotEmpty(t, pages)
		for _, page := range pages {
			text, err := os.ReadFile(page)
			require.NoError(t, err)
			for _, match := range link.FindAllStringSubmatch(string(text), -1) {
				target := page
				if match[1] != "" {
					target = filepath.Join(filepath.Dir(page), match[1])
				}
				if _, err := os.Stat(target); assert.NoError(t, err, page) && match[2] != "" {
					content, _ := os.ReadFile(target) // a directory has no anchor
					assert.Contains(t, anchorsOf(content), match[2], "%s links to %s", page, target)
				}
			}
		}
	}
}
