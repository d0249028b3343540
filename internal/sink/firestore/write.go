package firestore

import (
	"context"
	"maps"
	"slices"

	"cloud.google.com/go/firestore/apiv1/firestorepb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
)

const (
	// Firestore's documented limits. Its emulator ignores some of them.
	maxIDBytes       = 1500
	maxDocumentBytes = 1<<20 - 89 // the limit of one value, just under the document's

	// maxCommitBytes leaves room in Firestore's 10 MiB for index entries.
	maxCommitBytes = 3 << 20
	// rowsPerRead bounds memory, since each document read can be 1 MiB.
	rowsPerRead = 100
)

// Write implements [tideline.Sink].
func (s *Sink) Write(ctx context.Context, changes []tideline.Change) error {
	err := replica.Apply(ctx, s.env.Source, s.rename, changes, func(ctx context.Context, rows []*replica.Row) (left []*replica.Row, err error) {
		rows = slices.DeleteFunc(rows, func(row *replica.Row) bool { return row.EndsDeleted() && !fits(row.Target, row.Path) })
		for run := range slices.Chunk(rows, rowsPerRead) {
			unwritten, err := s.writeRows(ctx, run)
			if err != nil {
				return nil, err
			}
			left = append(left, unwritten...)
		}
		return left, nil
	})
	if err == nil && len(changes) > 0 {
		s.sweeper.Start(s.env.Pipeline, s.sweep)
	}
	return s.resource.Classify(err)
}

// A plan is the writes to a row's document and to its version.
type plan struct {
	row               *replica.Row
	document, version *firestorepb.Write
}

// writeRows commits on condition that the versions it read are unchanged. That
// takes no locks, which a frozen worker would keep.
func (s *Sink) writeRows(ctx context.Context, rows []*replica.Row) (left []*replica.Row, err error) {
	var names []string
	for _, row := range rows {
		if !fits(row.Target, row.Path) {
			return nil, sink.BadChange(nil, "a key of table %q, or its name, is over Firestore's 1,500 bytes for an ID", row.Table)
		}
		if names = append(names, s.versionName(row.Target, row.Path)); row.MayPatch() {
			names = append(names, s.documentName(row.Target, row.Path))
		}
	}
	stored, err := s.get(ctx, names)
	if err != nil {
		return nil, err
	}
	var plans []plan
	for _, row := range rows {
		switch p, err := s.plan(row, stored); {
		case err != nil:
			return nil, err
		case row.Missing:
			left = append(left, row)
		case p.document != nil:
			plans = append(plans, p)
		}
	}
	for _, run := range replica.Split(plans, maxCommitBytes, func(p plan) int { return proto.Size(p.document) }) {
		var writes []*firestorepb.Write
		for _, p := range run {
			writes = append(writes, p.version, p.document)
		}
		if err := s.commit(ctx, writes); lostRace(err) {
			for _, p := range run {
				left = append(left, p.row)
			}
		} else if err != nil {
			return nil, err
		}
	}
	return left, nil
}

func fits(target, id string) bool {
	return len(id) <= maxIDBytes && len(replica.Escape(target)) <= maxIDBytes
}

// lostRace reports whether a commit failed on a precondition or on contention.
func lostRace(err error) bool {
	return slices.Contains([]codes.Code{codes.FailedPrecondition, codes.AlreadyExists, codes.NotFound, codes.Aborted}, status.Code(err))
}

// plan returns no writes for a row that is up to date, or that it marks as missing.
func (s *Sink) plan(row *replica.Row, stored map[string]*firestorepb.Document) (plan, error) {
	name, versionName := s.documentName(row.Target, row.Path), s.versionName(row.Target, row.Path)
	version, err := versionIn(stored[versionName])
	if err != nil {
		return plan{}, err
	}
	write := row.Fold(version)
	if row.Missing = write.Lacks(stored[name] != nil); row.Missing || write.Action == replica.Skip {
		return plan{}, nil
	}
	p := plan{row, remove(name), ifUnchanged(put(versionName, versionFields(versionName, write)), stored[versionName])}
	if write.Action == replica.Delete {
		return p, nil
	}
	// A patch is written whole too, so that its size is known.
	values := make(fields)
	if write.Action == replica.Patch {
		maps.Copy(values, stored[name].Fields)
	}
	for _, cell := range slices.Concat(row.Key, write.Cells) {
		if values[cell.Name], err = encode(row.Table, cell); err != nil {
			return plan{}, err
		}
	}
	if documentSize(replica.Escape(row.Target), row.Path, values) > maxDocumentBytes {
		return plan{}, sink.BadChange(nil, "a row of table %q is over Firestore's 1 MiB for a document; exclude its large columns", row.Table)
	}
	if p.document = put(name, values); write.Action == replica.Patch {
		// Or it would undo what someone else wrote to its other fields meanwhile.
		p.document = ifUnchanged(p.document, stored[name])
	}
	return p, nil
}
