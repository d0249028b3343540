package metadata_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/control/status"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// secondSpan returns a pipeline whose end was moved from at(100) to at(200).
func secondSpan(t *testing.T) *fixture {
	f := begin(t, at(100))
	f.finish("", at(100))
	f.restart("second", at(200))
	f.p = f.complete()
	return f
}

func TestPartitionsThatWereReadToTheirEndsAreNoSkip(t *testing.T) {
	f := secondSpan(t)
	f.finish("", f.p.ReadSpan.Start, "split", "reaches the end")
	f.finish("split", at(150), "child")
	f.finish("child", at(200).Add(1))
	f.finish("reaches the end", at(200).Add(1))
	require.Equal(t, metadata.Skip{Searched: true}, f.survey().Notes.Skip)
}

func TestARootThatAnEarlierReleaseLeftUnreadIsFound(t *testing.T) {
	f := secondSpan(t)
	f.finish("", f.p.ReadSpan.Start)
	require.Equal(t, f.p.ReadSpan.Start, f.survey().Notes.Skip.From)
}

func TestAPartitionThatAnEarlierReleaseLeftUnreadIsAProblemUntilARewindReadsIt(t *testing.T) {
	f := secondSpan(t)
	from := f.p.ReadSpan.Start
	f.finish("", from, "read", "unread")
	f.finish("unread", from)
	f.finish("read", at(200).Add(1))
	require.NoError(t, store.KeepSkip(f.ctx, f.survey()))
	f.p = f.complete()

	verdict := status.Of(f.survey())
	require.Equal(t, protocol.Completed, verdict.State)
	require.Contains(t, strings.Join(verdict.Problems, "\n"), "--to 2020-01-01T00:01:40.12345679Z")

	require.NoError(t, store.Rewind(f.ctx, f.p.Term, at(150)))
	require.Equal(t, from, f.survey().Notes.Skip.From, "its rows are gone, and some changes still missing")
	require.NoError(t, store.Rewind(f.ctx, f.survey().Pipeline.Term, from))
	require.Zero(t, f.survey().Notes.Skip.From)
}
