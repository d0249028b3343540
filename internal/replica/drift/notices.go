package drift

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

const (
	// newsLife is how long status mentions a new table or column.
	newsLife = 7 * 24 * time.Hour
	// mostMentioned keeps a status short.
	mostMentioned = 10
)

// An Addition is a new table or column that is delivered.
type Addition struct {
	Name Name      `json:"name"`
	At   time.Time `json:"at"`
}

// news returns the latest additions, oldest first.
func (r *review) news(next Baseline) []Addition {
	news := slices.DeleteFunc(slices.Clone(r.last.News), func(a Addition) bool {
		return !next.watches(a.Name) || r.outline.At.Sub(a.At) > newsLife
	})
	for _, name := range r.altered() {
		old, delivered := r.last.Tables[name], next.Tables[name].Delivered
		if len(old.Watched) == 0 && len(delivered) > 0 {
			news = append(news, Addition{Name{Table: name}, r.outline.At})
			continue
		}
		for _, column := range delivered {
			if !slices.Contains(old.Watched, column) {
				news = append(news, Addition{Name{Table: name, Column: column}, r.outline.At})
			}
		}
	}
	return news[max(0, len(news)-mostMentioned):]
}

// Limits says what Tideline cannot see of the source.
func (b Baseline) Limits() (texts []string) {
	if b.Unlisted != "" {
		texts = append(texts, b.Unlisted+", so Tideline cannot see a change that leaves the same names and columns: "+
			"two tables that swap names, or a table or column that is dropped and made again")
	}
	return texts
}

// Notices returns what is worth knowing, and leaves the pipeline healthy.
func (b Baseline) Notices() []string {
	texts := b.Limits()
	if len(b.Twins) > 0 && !b.Blind {
		texts = append(texts, fmt.Sprintf("changes of %s wait for the next look at the schema, about ten seconds: "+
			"a table with the same columns has other settings, and a swap of names would not show in the changes",
			strings.Join(b.Twins[:min(len(b.Twins), mostMentioned)], ", ")))
	}
	for _, a := range b.News {
		texts = append(texts, fmt.Sprintf("%s is new, and is delivered; it was first seen at %s",
			a.Name, a.At.UTC().Format(time.RFC3339)))
	}
	return texts
}
