package conformance

import (
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
)

var erasePromises = []promise{
	{"erasing empties masked and excluded columns, in soft-deleted rows alone", onTables, func(f *fixture) {
		f.config.SoftDelete, f.config.Naming = true, tideline.NamingLower
		require.NoError(f, f.replica().EraseDeleted(f.ctx, users, []string{"Name"}), "the table is not there yet")
		f.write(insert(1, 1, user("Ann", "Oslo")), insert(2, 1, user("Bo", "Bern")), remove(1, 2000))
		require.NoError(f, f.replica().EraseDeleted(f.ctx, users, []string{"Name", "Gone"}))
		require.Equal(f, `{"Name":null,"City":"Oslo"}`, f.asStored(1))

		narrow := tableOf("Users", 1, "Id", "INT64", "Name", "STRING")
		f.source.origin.Watched = map[string][]string{"Users": users.ColumnNames()}
		f.env.CutsColumns, f.opened = true, nil
		require.NoError(f, f.replica().EraseDeleted(f.ctx, narrow, nil))
		require.Equal(f, `{"Name":null,"City":null}`, f.asStored(1))
		f.holds(1, "")
		f.holds(2, user("Bo", "Bern"))
		require.Equal(f, at(2000), f.lookup(users, userKey(1)).Version)
	}},
	{"erasing goes past a page of rows", []string{"postgres", "bigtable", "firestore"}, func(f *fixture) {
		f.config.SoftDelete = true
		var changes []tideline.Change
		const last = 999 // as text it sorts last
		for id := -50; id <= last; id++ {
			if !f.on("firestore") || id > 590 { // its pages are shorter, and its emulator slow
				changes = append(changes, insert(id, 1, user("Ann", "Oslo")), remove(id, 2000))
			}
		}
		f.write(changes...)
		require.NoError(f, f.replica().EraseDeleted(f.ctx, users, []string{"Name"}))
		f.keeps(last, `{"Name":null,"City":"Oslo"}`, at(2000))
	}},
}

// asStored returns a user's values, even if the row is marked as deleted.
func (f *fixture) asStored(id int) string {
	plain := *f
	plain.config.SoftDelete, plain.opened = false, nil
	return string(plain.lookup(users, userKey(id)).Values)
}
