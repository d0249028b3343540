// Package shaping applies a pipeline file's source.where and source.mask to
// changes in a program of your own, such as a sink that sends a masked copy to
// a second place. A pipeline's own shape is applied before any sink sees it.
package shaping

import (
	"errors"
	"fmt"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// Options describe a shape.
type Options struct {
	// Where and Mask are as in [tideline.Source].
	Where map[string]string
	Mask  map[string]map[string]tideline.Mask
	// Key is the key of [tideline.MaskHash].
	Key string
	// Replica turns every change whose row may have stopped matching into a
	// delete. Otherwise that takes old values which show that it has.
	Replica bool
}

// A Shaper filters and masks changes. It is safe for concurrent use.
type Shaper struct {
	shape   *shape.Shape
	replica bool
}

// New compiles a shape. With no schema at hand it cannot check names or types:
// a mask of a column that a change lacks does nothing, and a filter on one fails.
func New(options Options) (*Shaper, error) {
	for table, masks := range options.Mask {
		for column, mask := range masks {
			if mask != tideline.MaskRedact && mask != tideline.MaskHash && mask != tideline.MaskPass {
				return nil, fmt.Errorf("the mask of %s.%s is %q; want redact or hash", table, column, mask)
			}
		}
	}
	// There is no source to read from.
	settings := tideline.Source{Where: options.Where, Mask: options.Mask, WholeRows: new(false)}
	s := shape.New(settings, func() (string, error) { return options.Key, nil })
	if err := s.Err(); err != nil {
		return nil, err
	}
	if s.Hashes() && options.Key == "" {
		return nil, errors.New("a hash mask needs a Key")
	}
	return &Shaper{s, options.Replica}, nil
}

// Apply returns the shaped changes, and does not modify its input. If a filter
// fails on a row, the error is a [tideline.BadChange] that names the change, so
// a sink that returns it has that row held.
func (s *Shaper) Apply(changes []tideline.Change) ([]tideline.Change, error) {
	var shaped []tideline.Change
	for _, c := range changes {
		if compact(&c.New) != nil || compact(&c.Old) != nil {
			return nil, &tideline.SinkError{
				Class:    tideline.BadChange,
				ChangeID: c.ID,
				Hint:     "a change's values are not a JSON object",
			}
		}
		kept, err := s.shape.Apply([]rowcodec.Change{{Change: c}}, s.replica)
		if err != nil {
			return nil, err
		}
		switch {
		case len(kept) == 0:
			shape.PassLast(shaped, &c)
		case shape.IsUndecided(&kept[0].Change):
			return nil, s.shape.Failure(c)
		default:
			shaped = append(shaped, kept[0].Change)
		}
	}
	return shaped, nil
}

// compact makes sure of what shaping assumes of the values that Tideline makes.
func compact(values *tideline.Values) error {
	if *values == nil {
		return nil
	}
	return values.UnmarshalJSON(*values)
}
