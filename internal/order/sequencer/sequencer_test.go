package sequencer_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tideline-cdc/tideline/internal/order/sequencer"
)

func TestSequencerAgreesWithOneListOfAllWrites(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		type write struct{ key, n int }
		var (
			s     sequencer.Sequencer[int, int]
			model []write // a key's first entry occupies it; the rest are held
			n     int
		)
		first := func(key int) int { return slices.IndexFunc(model, func(w write) bool { return w.key == key }) }
		keys := rapid.IntRange(0, 3)
		t.Repeat(map[string]func(*rapid.T){
			"admit": func(t *rapid.T) {
				key := keys.Draw(t, "key")
				inactive := first(key) < 0
				require.Equal(t, inactive, s.TryAdmit(key))
				if inactive {
					model = append(model, write{key: key})
				}
			},
			"hold": func(t *rapid.T) {
				key := keys.Draw(t, "key")
				n++
				if first(key) < 0 {
					require.ErrorIs(t, s.Hold(key, n), sequencer.ErrInactive)
					return
				}
				require.NoError(t, s.Hold(key, n))
				model = append(model, write{key, n})
			},
			"release": func(t *rapid.T) {
				key := keys.Draw(t, "key")
				next, held, err := s.Release(key)
				i := first(key)
				if i < 0 {
					require.ErrorIs(t, err, sequencer.ErrInactive)
					return
				}
				require.NoError(t, err)
				model = slices.Delete(model, i, i+1)
				require.Equal(t, first(key) >= 0, held)
				if held {
					require.Equal(t, model[first(key)].n, next)
				}
			},
			"clear": func(*rapid.T) { s.Clear(); model = nil },
		})
	})
}

func TestKeyThatHoldsNothingAllocatesNothing(t *testing.T) {
	var s sequencer.Sequencer[string, int]
	allocations := testing.AllocsPerRun(100, func() {
		s.TryAdmit("k")
		_, _, _ = s.Release("k")
	})
	require.Zero(t, allocations)
}

func TestErrorsDoNotRenderTheKey(t *testing.T) {
	var s sequencer.Sequencer[string, int]
	require.NotContains(t, s.Hold("alice@example.com", 1).Error(), "alice")
}
