package metadata

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/store/rowstore"
	"github.com/tideline-cdc/tideline/internal/stream"
)

// ErrNameTaken reports that a name belongs to another stream or sink.
var ErrNameTaken = errors.New("the name belongs to another pipeline")

// CheckIdentity returns [ErrNameTaken] unless the pipeline has this identity.
func (p *Pipeline) CheckIdentity(identity string) error {
	if p.Identity == identity {
		return nil
	}
	return fmt.Errorf("%w: %q delivers %s, not %s; choose another name, or run `tideline delete` first",
		ErrNameTaken, p.Pipeline, p.Identity, identity)
}

// An Origin is where a new pipeline begins.
type Origin struct {
	Start time.Time
	// Snapshot copies the tables as they are at Start. The stream then begins
	// just after it.
	Snapshot bool
	Tasks    []Announcement
}

// Begin gives the pipeline's next epoch to the owner and stores its definition.
// Only a new pipeline uses origin. It may be repeated.
func (s *Store) Begin(
	ctx context.Context, name, owner string, definition Definition, origin Origin,
) (p *Pipeline, err error) {
	if err := s.sweep(ctx, name); err != nil {
		return nil, err
	}
	staged, err := s.stageTasks(ctx, newPipeline(name, definition, origin), origin.Tasks)
	if err != nil {
		return nil, err
	}
	err = s.db.Transact(ctx, func(ctx context.Context, txn rowstore.Txn) error {
		if err := checkStrayRows(ctx, txn, name, staged); err != nil {
			return err
		}
		p, err = readPipeline(ctx, txn, name)
		switch {
		case errors.Is(err, ErrNotFound) && len(origin.Tasks) > 0 && staged == "": // deleted this very moment
			return errStrayRows
		case errors.Is(err, ErrNotFound):
			p = newPipeline(name, definition, origin)
			err = txn.Write(rootOf(p, origin.Tasks), rowstore.Delete(factsTable, rowstore.Key{name, strayRowsFact}))
		case err != nil || p.Owner == owner:
			return err
		default:
			err = p.CheckIdentity(definition.Identity)
			if err == nil && definition.IsTransactional() && !p.IsTransactional() {
				// Until now its partitions have gone each at its own pace.
				err = updateNotes(ctx, txn, name, func(n *Notes) { n.ReadAhead = origin.Start })
			}
		}
		if err != nil {
			return err
		}
		p.Epoch = p.Epoch + 1
		p.Owner = owner
		p.State = Running
		definition.UngatedBefore = p.UngatedBefore
		if p.IsTransactional() && !definition.IsTransactional() {
			definition.UngatedBefore = origin.Start.Add(lastTermsLead)
		}
		p.Definition = definition
		// An end can move earlier at once. A later one waits for the next read span,
		// since partitions may already have finished at the present one.
		if !p.End.IsZero() && !p.ReadSpan.EndsBefore(p.End) {
			p.ReadSpan.End = p.End
		}
		if err := writePipeline(txn, p); err != nil {
			return err
		}
		return txn.Write(updatePipeline(name, cells{"ResumedAt": rowstore.CommitTimestamp}))
	})
	if err != nil {
		return nil, err
	}
	return p, s.dissolveShards(ctx, p)
}

// lastTermsLead is longer than a start's checks, during which the workers of a terminated detector read on.
const lastTermsLead = time.Minute

func newPipeline(name string, definition Definition, origin Origin) *Pipeline {
	p := &Pipeline{
		Term: Term{Pipeline: name}, Definition: definition, Salt: []byte(rand.Text()),
		Watermark: origin.Start, ReadSpan: stream.Span{Start: origin.Start, End: definition.End},
	}
	if origin.Snapshot {
		p.SnapshotAt = origin.Start
		p.ReadSpan.Start = origin.Start.Add(time.Nanosecond)
	}
	return p
}

// rootOf inserts the partition that begins the read span. Its parents are the tasks.
func rootOf(p *Pipeline, tasks []Announcement) rowstore.Mutation {
	root := Announcement{Start: p.ReadSpan.Start}
	for _, task := range tasks {
		root.Parents = append(root.Parents, task.Token)
	}
	return root.insert(p)
}

// reseed begins a read span with a new root. The caller must delete the other
// partitions: the span meets the same tokens again, and must not find them finished.
func reseed(txn rowstore.Txn, old *Survey, start time.Time) error {
	p := old.Pipeline
	p.RemovedChanges = old.Changes()
	p.RemovedPartitions += int64(len(old.Partitions))
	for _, shard := range old.Shards {
		p.RemovedPartitions += shard.Partitions
	}
	old.Partitions, old.Shards = nil, nil
	p.ReadSpan = stream.Span{Start: start, End: p.End}
	oldRoot := rowstore.Delete(partitionsTable, rowstore.Key{p.Pipeline, RootID})
	if err := txn.Write(rowstore.Delete(shardsTable, rowsOf(p.Pipeline)), oldRoot, rootOf(p, nil)); err != nil {
		return err
	}
	return writePipeline(txn, p)
}

// Complete ends a read span whose partitions are all finished and whose queues are
// empty. If the pipeline's end is later it seeds the next read span, and otherwise
// the pipeline is completed. It changes nothing if work is left.
func (s *Store) Complete(ctx context.Context, term Term) (survey *Survey, err error) {
	for more := true; more && err == nil; {
		err = s.fenced(ctx, term, func(ctx context.Context, txn rowstore.Txn) (err error) {
			more = false
			survey, err = readSurvey(ctx, txn, term.Pipeline)
			if err != nil || !survey.Done() {
				return err
			}
			more, err = endSpan(ctx, txn, survey)
			return err
		})
	}
	return survey, err
}

// endSpan reports more if it has only deleted a page of the span's partitions. They
// are all finished, so nothing misses them meanwhile.
func endSpan(ctx context.Context, txn rowstore.Txn, survey *Survey) (more bool, err error) {
	p := survey.Pipeline
	if next := p.ReadSpan.End.Add(time.Nanosecond); next.After(p.Watermark) {
		p.Watermark = next
	}
	if (stream.Span{End: p.End}).EndsBefore(p.Watermark) {
		p.State = Completed
		return false, writePipeline(txn, p)
	}
	dropped, more, err := dropPartitions(ctx, txn, p.Pipeline)
	if err != nil {
		return false, err
	}
	if !more {
		return false, reseed(txn, survey, p.Watermark)
	}
	var partitions, changes int64
	for _, unassigned := range survey.Partitions {
		if _, found := slices.BinarySearch(dropped, unassigned.ID); found {
			partitions++
			changes += unassigned.Changes
		}
	}
	return true, addToTotals(ctx, txn, p.Pipeline, partitions, changes)
}

// Rewind makes the pipeline read again from an earlier time, and ends its
// term. It is the one thing that moves a watermark back. Queues are kept.
func (s *Store) Rewind(ctx context.Context, term Term, to time.Time) error {
	err := s.fenced(ctx, term, func(ctx context.Context, txn rowstore.Txn) error {
		survey, err := readSurvey(ctx, txn, term.Pipeline)
		if err != nil {
			return err
		}
		p := survey.Pipeline
		if slices.ContainsFunc(survey.Partitions, PartitionStatus.IsUnfinishedSnapshot) {
			return errors.New("the snapshot is not finished; let it finish first")
		}
		if watermark := survey.Watermark(); to.After(watermark) {
			return fmt.Errorf("%s is after the watermark %s, so changes would be skipped",
				to.UTC().Format(time.RFC3339Nano), watermark.Format(time.RFC3339Nano))
		}
		p.Epoch = p.Epoch + 1
		p.Owner = ""
		p.State = Stopped
		p.Watermark = to
		p.UngatedBefore = time.Time{}
		skip := Skip{Searched: true}
		if from := survey.Notes.Skip.From; from.Before(to) {
			skip.From = from
		}
		err = updateNotes(ctx, txn, p.Pipeline, func(n *Notes) { n.Ruling, n.Skip = Ruling{}, skip })
		if err != nil {
			return err
		}
		if err := sweepOnce(ctx, txn, p.Pipeline); err != nil {
			return err
		}
		shards := survey.Shards
		if err := reseed(txn, survey, to); err != nil {
			return err
		}
		return keepLeases(txn, p.Pipeline, shards)
	})
	if err != nil {
		return err
	}
	return s.sweep(ctx, term.Pipeline)
}

// Delete removes all that is stored for a pipeline, queues and dead letters too.
func (s *Store) Delete(ctx context.Context, name string) error {
	err := s.db.Transact(ctx, func(ctx context.Context, txn rowstore.Txn) error {
		mutations := []rowstore.Mutation{rowstore.Delete(partitionsTable, rowstore.Key{name, RootID})}
		for _, table := range []string{
			pipelinesTable, shardsTable, keysTable, keyListsTable, queueTable, deadLettersTable, factsTable,
		} {
			mutations = append(mutations, rowstore.Delete(table, rowsOf(name)))
		}
		if err := txn.Write(mutations...); err != nil {
			return err
		}
		return sweepOnce(ctx, txn, name)
	})
	if err != nil {
		return err
	}
	return s.sweep(ctx, name)
}

// Move gives a stopped pipeline another destination.
func (s *Store) Move(ctx context.Context, term Term, sink tideline.SinkConfig, identity string) error {
	return s.fenced(ctx, term, func(ctx context.Context, txn rowstore.Txn) error {
		p, err := readPipeline(ctx, txn, term.Pipeline)
		if err != nil {
			return err
		}
		p.Settings.Sink, p.Identity = sink, identity
		return writePipeline(txn, p)
	})
}

// AddTasks inserts tasks that copy rows beside the stream, and changes the notes
// in the same commit as the last of them. The detector's next pass finds them.
func (s *Store) AddTasks(ctx context.Context, term Term, tasks []Announcement, change func(*Notes)) error {
	if err := s.sweep(ctx, term.Pipeline); err != nil {
		return err
	}
	for {
		page := tasks[:min(len(tasks), PageSize)]
		tasks = tasks[len(page):]
		err := s.fenced(ctx, term, func(ctx context.Context, txn rowstore.Txn) error {
			p, err := readPipeline(ctx, txn, term.Pipeline)
			if err != nil {
				return err
			}
			if p.State == Completed {
				return errors.New("the pipeline has completed")
			}
			if err := insertTasks(txn, p, page); err != nil || len(tasks) > 0 {
				return err
			}
			return updateNotes(ctx, txn, term.Pipeline, change)
		})
		if err != nil || len(tasks) == 0 {
			return err
		}
	}
}
