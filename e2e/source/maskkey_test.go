package source_test

import (
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/schema"
)

func TestAnotherMaskKeyIsRefusedUntilApplyRotatesIt(t *testing.T) {
	t.Parallel()
	const nextKey, refusal = "the next key", `secret "mask-key" is not the key that`
	withNextKey := []string{"TIDELINE_SECRET_MASK_KEY=" + nextKey}
	mac := hmac.New(sha256.New, []byte(nextKey))
	mac.Write([]byte(plain))
	nextHash := fmt.Sprintf("%x", mac.Sum(nil))

	for _, sequencing := range sequencings {
		t.Run(string(sequencing), func(t *testing.T) {
			t.Parallel()
			testbed.LongIf(t, sequencing != tideline.SequencingWorkflow)
			b := newBed(t, sequencing, schema.GoogleSQL, "FOR ALL", "Orders")
			replica := b.intoSpanner()
			b.Settings.Source.Mask = masks(map[string]tideline.Mask{"Email": tideline.MaskHash})
			hashes := func() [][]string { return b.query(replica, "SELECT Email, COUNT(*) FROM Orders GROUP BY Email") }
			first := b.StartWorker()
			b.Start()
			b.UntilWatermarkPasses(b.apply(put("Orders", 0, "PAID", 1, plain)))

			_, err := b.TidelineWith(withNextKey, "apply", b.File())
			require.ErrorContains(t, err, "is running as before", "the worker has the old key")
			for _, command := range [][]string{{"verify", b.Name, "--repair"}, {"backfill", b.Name, "Orders"}} {
				_, err := b.TidelineWith(withNextKey, command...)
				require.ErrorContains(t, err, refusal)
			}

			require.NoError(t, first.Stop())
			b.StartWorker(withNextKey...)
			b.untilStatusSays("delivers nothing: " + refusal)
			right := b.StartWorker()
			for id := range 10 {
				b.apply(put("Orders", id+1, "PAID", 1, plain))
			}
			b.UntilWatermarkPasses(b.apply(put("Orders", 11, "PAID", 1, plain)))
			require.Equal(t, [][]string{{hashOf(plain), "12"}}, hashes(),
				"the worker with the right key has done it all")

			require.NoError(t, right.Stop())
			out, err := b.TidelineWith(withNextKey, "apply", b.File())
			require.NoError(t, err)
			require.Contains(t, string(out), "~ mask key")
			b.Until("all is hashed anew", func() bool {
				return fmt.Sprint(hashes()) == fmt.Sprint([][]string{{nextHash, "12"}})
			})
			require.NotContains(t, b.says("status", b.Name), refusal)
			require.NotContains(t, b.metadata()+b.WorkerLogs(), nextKey)
		})
	}
}
