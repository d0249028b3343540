package shape

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
)

// reshaped passes a stored change through the shapes of several starts.
func reshaped(t *testing.T, c tideline.Change, shapes ...*Shape) tideline.Change {
	var record Record
	for _, s := range shapes {
		var err error
		c, record, err = s.Reshape(c, record, s.Record(c.Table), false)
		require.NoError(t, err)
	}
	return c
}

func TestAStoredValueIsHashedOnceWhateverItLooksLike(t *testing.T) {
	hashing := shapeOf("", masks{"email": "hash", "Tags": "hash"})
	redacting := shapeOf("", masks{"Email": "redact", "Tags": "redact"})
	lookalike := strings.ReplaceAll(`{"Email":#,"Tags":[#]}`, "#", hashOf42)
	c := change(tideline.Update, lookalike, lookalike)
	once := apply(t, hashing, c, false)[0]
	require.NotContains(t, brief([]tideline.Change{once}), hashOf42)

	require.Equal(t, once, reshaped(t, c, hashing))
	require.Equal(t, once, reshaped(t, c, hashing, hashing, nil, hashing))
	require.Equal(t, apply(t, redacting, c, false)[0], reshaped(t, c, hashing, redacting))
	require.Equal(t, c, reshaped(t, c, shapeOf("", masks{"Email": tideline.MaskPass})))
}

func TestANewFilterJudgesAStoredChangeByPlainValuesOnly(t *testing.T) {
	c := change(tideline.Insert, `{"Email":"42","State":"OPEN"}`, "")
	outside := reshaped(t, c, shapeOf("row.State == 'PAID'", nil))
	require.True(t, IsWithdrawn(&outside))
	require.Nil(t, outside.New)

	mask := masks{"Email": "hash"}
	filtering := shapeOf("row.Email == '42'", mask)
	require.Equal(t, apply(t, filtering, c, false)[0], reshaped(t, c, filtering, filtering))

	stricter := shapeOf("row.Email == '42'", masks{"Email": "hash", "State": "redact"})
	late := reshaped(t, c, shapeOf("", mask), filtering, stricter)
	require.True(t, IsUndecided(&late))
	require.Equal(t, `{"Email":`+hashOf42+`,"State":null}`, string(late.New))
	source := func(context.Context, *tideline.Change, time.Time) (tideline.Change, error) { return c, nil }
	decided, err := stricter.Decide(t.Context(), []tideline.Change{late}, false, oneByOne(source))
	require.NoError(t, err)
	require.Equal(t, apply(t, stricter, c, false), decided)
}

func TestOnlyTheSourceProvesThatAValueWithoutARecordIsAHash(t *testing.T) {
	s := shapeOf("", masks{"Email": "hash", "State": "hash"})
	stored := change(tideline.Insert, `{"Email":`+hashOf42+`,"State":`+hashOf42+`}`, "")
	source := func(_ context.Context, _ *tideline.Change, at time.Time) (tideline.Change, error) {
		if !at.IsZero() {
			return tideline.Change{}, ErrForgotten
		}
		return change(tideline.Insert, `{"Email":"42","State":`+hashOf42+`}`, ""), nil
	}
	proven, err := s.Proven(t.Context(), &stored, []string{"Email", "State"}, oneByOne(source))
	require.NoError(t, err)
	require.Equal(t, []string{"Email"}, proven)
}
