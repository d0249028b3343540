package main

import (
	"context"
	"errors"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

// The generated values are lower-case letters. The filter drops one row in 676:
// enough to show that it ran, and too few to save any writing.
const (
	shapeFilter  = "row.a >= 'ab'"
	shapeLeast   = "ab"
	shapeSecret  = "bench"
	shapeSetting = "TIDELINE_SECRET_BENCH=a key that is only for the benchmark"
	hashDigits   = 64
)

var columnA, columnB = []byte(`"a":"`), []byte(`"b":"`)

// shaping runs in the order plain, shaped, shaped, plain, which evens out a
// host that drifts.
func (r *rig) shaping(ctx context.Context) error {
	workload := r.standard()
	// A filter outside the key needs the whole row in each change.
	workload.Capture, workload.Keys = simulator.NewRow, 0
	stream, err := r.generate(ctx, workload)
	if err != nil {
		return err
	}
	var check shapeCheck
	seconds := map[bool]float64{}
	for _, shaped := range []bool{false, true, true, false} {
		t, err := r.newTrial(ctx, stream, tideline.SequencingExpress)
		if err != nil {
			return err
		}
		name := "express, plain"
		t.check = func() error { return check.plain(t.output(), stream.Timeline.Count()) }
		if shaped {
			name, t.check = "express, shaped", func() error { return check.shaped(t.output()) }
			source := &t.settings.Source
			source.Where = map[string]string{"items": shapeFilter}
			source.Mask = map[string]map[string]tideline.Mask{"items": {"b": tideline.MaskHash}}
			source.MaskSecret = shapeSecret
			t.command.Env = append(t.command.Env, shapeSetting)
		}
		m, err := t.run(ctx, name)
		if err != nil {
			return err
		}
		seconds[shaped] += m.Seconds
	}
	r.atLeast("`express`: rate with a filter and a hashed column, against none", seconds[false]/seconds[true], 0.8, "x")
	return nil
}

// A shapeCheck holds a shaped output against the plain one of the same stream.
type shapeCheck struct {
	// matching has the changes that the filter must pass.
	matching map[arrival]bool
}

func (c *shapeCheck) plain(path string, changes int) error {
	c.matching = make(map[arrival]bool, changes)
	var arrivals []arrival
	err := consumeLines(path, func(line []byte) error {
		a, err := tidelineLines.parse(line)
		arrivals = append(arrivals, a)
		if textAfter(line, columnA) >= shapeLeast {
			c.matching[a] = true
		}
		return err
	})
	if err == nil && (len(c.matching) == 0 || len(c.matching) == changes) {
		err = errors.New("the filter would pass no row, or every row")
	}
	return errors.Join(err, audit(arrivals).exactly(changes))
}

func (c *shapeCheck) shaped(path string) error {
	var arrivals []arrival
	err := consumeLines(path, func(line []byte) error {
		a, err := tidelineLines.parse(line)
		arrivals = append(arrivals, a)
		switch masked := textAfter(line, columnB); {
		case err != nil:
			return err
		case !c.matching[a]:
			return errors.New("the row does not match the filter")
		case len(masked) != hashDigits || strings.Trim(masked, "0123456789abcdef") != "":
			return errors.New("column b is not hashed")
		}
		return nil
	})
	if err != nil {
		return err
	}
	return audit(arrivals).exactly(len(c.matching))
}
