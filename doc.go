// Package tideline holds the types that users of Tideline program against:
// a [Pipeline] describes what to read and where to send it, a [Change] is one
// row's change, and a [Sink] receives changes in each row's commit order.
//
// To run a pipeline into a sink of your own, register the packages workflows
// and activities on a Temporal worker.
package tideline
