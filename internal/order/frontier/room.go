package frontier

import "iter"

// Pause reports whether the partition's reader must wait before it reads on. If
// so, it waits until [Merge.Resume] yields the partition.
//
// Half of the limit goes to whoever comes first, so that one busy partition among
// thousands of quiet ones is not starved. The rest is shared out evenly, so that
// those far ahead cannot reduce the others to a record at a time. And whatever is
// kept, a partition that stands at the frontier reads on while there is nothing to
// take. So the merge cannot block itself, and it exceeds its limit only by the
// records of one commit time and by what each reader appends between two calls.
func (m *Merge) Pause(p *Partition) bool {
	if p.paused.partition == nil && !m.hasRoom(p, m.limit/2) {
		m.paused.add(&p.paused, p, p.reached)
	}
	return p.paused.partition != nil
}

// Resume yields the paused partitions that may read again, those furthest behind
// first. Call it after Take, Add, Advance, Append or Remove, or a run of them; it
// costs next to nothing when there are none.
func (m *Merge) Resume() iter.Seq[*Partition] {
	return func(yield func(*Partition) bool) {
		// Asking for more room than Pause does lets a reader read many records each time it wakes.
		for len(m.paused) > 0 && m.hasRoom(m.paused[0].partition, m.limit/4) {
			p := m.paused[0].partition
			m.paused.remove(&p.paused)
			if !yield(p) {
				return
			}
		}
	}
}

func (m *Merge) hasRoom(p *Partition, pool int) bool {
	return m.bytes < pool || m.bytes < m.limit && p.bytes*len(m.live) < pool || m.IsLaggard(p) && !m.Ready()
}
