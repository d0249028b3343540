package keeper

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/replica/verify"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// This file is what one keeper leaves to the next, and tells status.

// listedAudits keeps the notes small, which every worker reads each second.
const listedAudits = 20

// A state is stored, so its JSON must stay readable. It holds keys of rows.
type state struct {
	// Identity is the pipeline's. All the rest, and the mark, is about that destination.
	Identity string            `json:"identity"`
	Tables   map[string]*table `json:"tables,omitempty"`
}

type table struct {
	// Since is when the table was first seen. Its first audit is due an interval later.
	Since time.Time `json:"since"`

	// Place says where the target has the table, and by what key. Storage and Witnesses are of that place.
	Place     string    `json:"place,omitempty"`
	Storage   string    `json:"storage,omitempty"`
	Witnesses []witness `json:"witnesses,omitempty"`

	// Last is the result of the last comparison, and Next when another is due after one that left doubt.
	Last     protocol.TableAudit `json:"last,omitzero"`
	Next     time.Time           `json:"next,omitzero"`
	UnderWay *comparison         `json:"underWay,omitempty"`
	// paid is the time of a debt that the last look's baseline may still list.
	paid time.Time
}

// A comparison has got through the source's rows up to After.
type comparison struct {
	BegunAt time.Time      `json:"begunAt"`
	After   tideline.Key   `json:"after,omitempty"`
	Summary verify.Summary `json:"summary"`
}

// keepOnly has an entry for each of the tables, and for no other.
func (s *state) keepOnly(tables []schema.Table) {
	kept := make(map[string]*table, len(tables))
	for _, t := range tables {
		kept[t.Name] = cmp.Or(s.Tables[t.Name], &table{Since: time.Now()})
	}
	s.Tables = kept
}

func (k *keeper) load(ctx context.Context) error {
	_, notes, err := k.Store.PipelineWithNotes(ctx, k.name)
	if err != nil {
		return err
	}
	k.saved, err = k.Store.UpkeepState(ctx, k.name)
	if err != nil {
		return err
	}
	if err := json.Unmarshal([]byte(cmp.Or(k.saved, "{}")), &k.state); err != nil {
		return fmt.Errorf("what is stored of the replica's audits: %w", err)
	}
	if k.state.Identity == k.Pipeline.Identity {
		k.upkeep.Mark, k.upkeep.LookedAt = notes.Upkeep.Mark, notes.Upkeep.LookedAt
	} else {
		k.state = state{Identity: k.Pipeline.Identity}
	}
	return nil
}

// save writes the state only if it has changed.
func (k *keeper) save(ctx context.Context) error {
	k.mu.Lock()
	encoded, err := json.Marshal(k.state)
	upkeep, saved := k.report(), k.saved
	k.mu.Unlock()
	if err != nil {
		return err
	}
	text := string(encoded)
	if text == saved {
		return k.Store.UpdateNotes(ctx, k.Pipeline.Term, func(n *metadata.Notes) { n.Upkeep = upkeep })
	}
	if err := k.Store.SaveUpkeep(ctx, k.Pipeline.Term, text, upkeep); err != nil {
		return err
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.saved = text
	return nil
}

// report needs the lock.
func (k *keeper) report() metadata.Upkeep {
	upkeep := k.upkeep
	upkeep.At = time.Now()
	if k.unmarked != "" {
		upkeep.Notices = append(slices.Clip(upkeep.Notices), "a restore of the replica would go unnoticed: "+k.unmarked)
	}
	if k.unaudited != "" {
		upkeep.Notices = append(slices.Clip(upkeep.Notices), k.unaudited)
	}
	for _, name := range slices.Sorted(maps.Keys(k.state.Tables)) {
		t := k.state.Tables[name]
		audit := t.Last
		audit.Table = name
		if !k.Pipeline.Settings.Audit.Disabled {
			audit.OverdueAt = cmp.Or(audit.EqualAt, t.Since).Add(2 * k.auditInterval())
		}
		if t.UnderWay != nil {
			audit.Comparing = new(t.UnderWay.Summary.Rows)
		}
		upkeep.Audits = append(upkeep.Audits, audit)
	}
	slices.SortStableFunc(upkeep.Audits, mostNewsFirst)
	upkeep.Audits = upkeep.Audits[:min(len(upkeep.Audits), listedAudits)]
	return upkeep
}

func mostNewsFirst(a, b protocol.TableAudit) int {
	underWay := func(audit protocol.TableAudit) int {
		if audit.Comparing != nil {
			return 1
		}
		return 0
	}
	return cmp.Or(cmp.Compare(b.Differing, a.Differing), underWay(b)-underWay(a), a.EqualAt.Compare(b.EqualAt))
}
