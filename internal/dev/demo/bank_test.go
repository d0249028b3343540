package main

import (
	"testing"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/schema"
)

func TestTheAuditorSeesEachPartOfATornTransfer(t *testing.T) {
	ctx := t.Context()
	emulator, err := devstack.StartSpanner(ctx, devstack.SpannerOptions{})
	require.NoError(t, err)
	defer emulator.Stop()
	name, err := emulator.CreateDatabase(ctx, "bank", schema.GoogleSQL, bankTables...)
	require.NoError(t, err)
	db, err := emulator.Client(ctx, name)
	require.NoError(t, err)
	defer db.Close()
	wholeAfter := func(mutation *spanner.Mutation) bool {
		_, err := db.Apply(ctx, []*spanner.Mutation{mutation})
		require.NoError(t, err)
		l, err := lookAt(ctx, db)
		require.NoError(t, err)
		return l.whole()
	}

	for id := range accounts {
		require.Equal(t, id == accounts-1, wholeAfter(balance(id, openingBalance)))
	}
	require.False(t, wholeAfter(balance(0, openingBalance-5)))
	require.False(t, wholeAfter(balance(1, openingBalance+5)), "the total is right, but no transfer explains it")
	require.True(t,
		wholeAfter(spanner.Insert("Transfers", []string{"Id", "Payer", "Payee", "Amount"}, []any{0, 0, 1, 5})))
}
