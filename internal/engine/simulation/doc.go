// Package simulation runs several workers' real engines in one process, on a fake
// clock, through bad days that a seed chooses. It is all tests; `make sim` runs many.
//
// The engines, the metadata logic and the follower of a partition are the product's.
// Around them stand the store in memory, a model of the change stream, a model
// sink, a model of the source's rows, and a stand-in for Temporal with the loops of the
// workflows. Every call of a worker passes its link, which delays it, and which is how
// a worker is frozen, cut off or killed.
//
// A run has ten minutes of faults and of operators' orders, while the checker judges
// every write and the watermark. Then all heals, and the pipeline must reach its end.
//
// A seed fixes the settings, the changes and the schedule of faults. It does not fix
// which of two ready goroutines runs first, so a failure may need several tries to come
// back. Its trace is saved.
package simulation
